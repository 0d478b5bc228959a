"""Disks whose syncs fail, that remember what is absent, or that have no hard links."""

import errno
import fcntl
import io
import os
from pathlib import Path

import pytest

from queue_tables import CommitUnknownError, StorageError, UnsupportedFeatureError
from queue_tables.runtime import Runtime
from queue_tables.storage import open_storage
from tests.queue_tables.harness import numbers


def error_of(code):
    return OSError(code, os.strerror(code))


@pytest.fixture
def storage(tmp_path):
    return open_storage(tmp_path, {}, Runtime())


@pytest.fixture
def fail_sync(monkeypatch):
    """Fail one fsync of a folder: the first after a name has appeared in it. Later ones succeed, as on Linux."""

    def arrange(path, code=errno.EIO):
        fsync, seen = os.fsync, []

        def failing(descriptor):
            if not seen and path.exists() and os.path.samestat(os.fstat(descriptor), path.parent.stat()):
                seen.append(path)
                raise error_of(code)
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)

    return arrange


@pytest.mark.parametrize("code", [errno.EIO, errno.EROFS, errno.ENOSPC])
def test_a_commit_whose_snapshot_could_not_be_synced_is_not_acknowledged(catalog, fail_sync, code):
    table = catalog.create_table("t", {"n": int})
    fail_sync(Path(table.location, "snapshot/snapshot-1"), code)
    with pytest.raises(CommitUnknownError, match="Cannot sync"):
        table.write({"n": 1})
    table.write({"n": 2})
    assert numbers(table) == [1, 2]


def test_a_position_that_could_not_be_synced_is_not_reported_as_stored(catalog, fail_sync):
    table = catalog.create_table("t", {"n": int})
    fail_sync(Path(table.location, "queue/consumers/reader/1"))
    with pytest.raises(StorageError, match="Cannot sync"):
        table.reset_consumer("reader", "earliest")


@pytest.mark.parametrize("name", ["a", "a/f"], ids=["folder", "file"])
def test_a_new_name_that_could_not_be_synced_is_removed_so_that_a_retry_makes_it_anew(
    storage, tmp_path, fail_sync, name
):
    fail_sync(tmp_path / name)
    with pytest.raises(StorageError) as raised:
        storage.write_all({"a/f": b"1"})
    assert raised.value.retriable
    assert not (tmp_path / name).exists()
    storage.write_all({"a/f": b"1"})
    assert storage.read("a/f") == b"1"


def test_a_file_system_whose_folders_have_no_sync_is_written_to(storage, tmp_path, fail_sync):
    fail_sync(tmp_path / "a/f", errno.EINVAL)
    assert storage.create("a/f", b"1")


@pytest.fixture
def fail_full_sync(monkeypatch):
    def arrange(code):
        def failing(descriptor, command):
            raise error_of(code)

        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", failing)

    return arrange


def test_a_failed_full_sync_on_macos_is_not_replaced_by_a_weaker_one(storage, fail_full_sync):
    fail_full_sync(errno.EIO)
    with pytest.raises(StorageError, match="Input/output"):
        storage.write_all({"f": b"1"})


def test_a_file_system_without_full_sync_gets_an_ordinary_one(storage, fail_full_sync, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    fail_full_sync(errno.ENOTSUP)
    storage.write_all({"f": b"1"})
    assert len(synced) == 2


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP])
def test_a_disk_without_hard_links_is_refused_with_the_reason(catalog, monkeypatch, code):
    def refuse(source, target):
        raise error_of(code)

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(UnsupportedFeatureError, match="makes no hard links"):
        catalog.create_table("t", {"n": int})
    assert catalog.tables() == []


class NfsClient:
    """Remembers each name that it did not find, until that name's folder is opened. See nfs(5), `lookupcache`."""

    def __init__(self, monkeypatch):
        self.absent = set()
        for module, name in [(io, "FileIO"), (os, "open"), (os, "listdir"), (os, "scandir")]:
            monkeypatch.setattr(module, name, self._caching(getattr(module, name), opens=True))
        for name in ("stat", "unlink"):
            monkeypatch.setattr(os, name, self._caching(getattr(os, name), opens=False))

    def _caching(self, call, *, opens):
        def cached(path, *arguments, **keywords):
            for part in [*reversed(Path(path).parents), Path(path)]:
                if part in self.absent or not os.access(part, os.F_OK):
                    self.absent.add(part)
                    raise error_of(errno.ENOENT)
            if opens:
                self.absent -= {other for other in self.absent if other.parent == Path(path)}
            return call(path, *arguments, **keywords)

        return cached


LOOKS = {
    "read": lambda storage: storage.read("a/b/c/f"),
    "names": lambda storage: storage.names("a/b/c"),
    "folders": lambda storage: storage.folders("a/b"),
    "walk": lambda storage: storage.walk("a/b"),
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("existing", ["", "a/b"])
def test_what_another_nfs_client_has_made_is_seen_at_once(storage, tmp_path, monkeypatch, look, existing):
    (tmp_path / existing).mkdir(parents=True, exist_ok=True)
    with monkeypatch.context() as patches:
        absent = NfsClient(patches).absent
        assert not LOOKS[look](storage)
    storage.write_all({"a/b/c/f": b"1"})
    with monkeypatch.context() as patches:
        NfsClient(patches).absent |= absent
        assert LOOKS[look](storage)
