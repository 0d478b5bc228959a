import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from queue_tables.storage import inotify, watching
from queue_tables.storage.watching import SharedObserver, is_dependable, watch
from tests.queue_tables.harness import wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="inotify")


@pytest.fixture
def watched():
    with ExitStack() as stack:
        yield lambda folder, on_file: stack.callback(watch(str(folder), on_file))


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Makes a folder that seems to be a file system of some type."""

    def mounted(kind):
        (tmp_path / "a b").mkdir()
        (tmp_path / "mounts").write_text(f"x / ext4 rw 0 0\nx {tmp_path}/a\\040b {kind} rw 0 0\n")
        monkeypatch.setattr(inotify, "MOUNTS", tmp_path / "mounts")
        return tmp_path / "a b"

    return mounted


def test_watchdog_reports_new_files_to_the_listeners_that_remain(tmp_path):
    shared, stopped, seen = SharedObserver(), [], []
    stop_first, stop_second = (shared.watch(str(tmp_path), one.append) for one in (stopped, seen))
    try:
        stop_first()
        (tmp_path / "new").touch()
        wait_until(lambda: "new" in seen)
        stop_second()
    finally:
        shared.observer.stop()
        shared.observer.join()

    assert not stopped


@on_linux
def test_all_folders_share_one_thread_which_outlives_a_listeners_error(tmp_path, watched):
    seen, before = {}, threading.active_count()
    for number in range(50):
        (folder := tmp_path / str(number)).mkdir()
        watched(folder, lambda name: 1 / 0)
        watched(folder, lambda name: seen.update({name: threading.current_thread()}))
        (tmp_path / "new").touch()
        (tmp_path / "new").rename(folder / f"é{number}")
    wait_until(lambda: seen.keys() == {f"é{number}" for number in range(50)})

    assert len(set(seen.values())) == 1
    assert threading.active_count() <= before + 1


@on_linux
def test_every_listener_is_told_when_the_kernel_drops_events(tmp_path, watched):
    released, seen = threading.Event(), []
    (tmp_path / "quiet").mkdir()
    (tmp_path / "0").touch()
    watched(tmp_path, lambda name: released.wait())
    watched(tmp_path / "quiet", seen.append)
    try:
        for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 3000):
            (tmp_path / str(number)).rename(tmp_path / str(number + 1))
    finally:
        released.set()

    wait_until(lambda: seen == [""])


@on_linux
def test_file_events_come_back_after_their_thread_could_not_start(mount, monkeypatch, watched):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    folder, seen = mount("ext4"), []
    monkeypatch.setattr(watching, "watcher", inotify.Inotify())
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert not is_dependable(watched(folder, seen.append))
    watched(folder, seen.append)
    (folder / "new").touch()

    wait_until(lambda: seen == ["new"])


@on_linux
@pytest.mark.parametrize(("kind", "expected"), [("xfs", True), ("nfs4", False), ("fuse.sshfs", False)])
def test_events_are_dependable_only_on_a_local_file_system(mount, watched, kind, expected):
    assert is_dependable(watched(mount(kind), print)) == expected


@on_linux
@pytest.mark.parametrize("remove", [Path.rmdir, lambda folder: folder.rename(folder.with_name("old"))])
def test_the_watch_of_a_folder_that_was_replaced_is_not_dependable(mount, watched, remove):
    unwatch = watched(folder := mount("ext4"), print)
    remove(folder)
    folder.mkdir()

    wait_until(lambda: not is_dependable(unwatch))


@on_linux
def test_listeners_are_told_when_their_folder_is_removed(tmp_path, watched):
    seen = []
    (folder := tmp_path / "dropped").mkdir()
    watched(folder, seen.append)

    folder.rmdir()

    wait_until(lambda: seen == [""])
