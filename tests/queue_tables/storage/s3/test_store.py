"""The S3 storage against a store that refuses, fails and cheats."""

import pickle
import random
import subprocess
import sys
import traceback

import pytest

from queue_tables import Catalog
from queue_tables.errors import AccessDeniedError, StorageError, UnsupportedFeatureError
from queue_tables.runtime import Runtime
from queue_tables.storage import open_storage
from tests.support.slow_proxy import Fault

MEBIBYTE = 2**20
CALLS = {
    "read": lambda storage: storage.read("a/f"),
    "range": lambda storage: storage.open("a/f", 10).read(1),
    "write": lambda storage: storage.write_all({"a/f": b""}),
    "create": lambda storage: storage.create("a/f", b""),
    "delete": lambda storage: storage.delete(["a/f"]),
    "names": lambda storage: storage.names("a"),
    "folders": lambda storage: storage.folders(""),
    "walk": lambda storage: storage.walk(""),
    "probe": lambda storage: storage.check_exclusive_create(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_is_named_and_never_taken_for_a_missing_file(options, call):
    with pytest.raises(AccessDeniedError, match="has no bucket 'absent'"):
        CALLS[call](open_storage("s3://absent/prefix", options, Runtime()))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("key", ["access_key_id", "secret_access_key"])
def test_wrong_keys_are_reported_without_being_shown(s3_warehouse, options, key, call):
    wrong = "hunter2".upper()
    with pytest.raises(AccessDeniedError, match="Check `access_key_id` and `secret_access_key`") as raised:
        CALLS[call](open_storage(s3_warehouse.url, {**options, key: wrong}, Runtime()))
    shown = "".join(traceback.format_exception(raised.value))
    assert wrong not in shown
    assert s3_warehouse.secret_access_key not in shown


@pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.DROP_REQUEST])
@pytest.mark.parametrize("call", ["read", "range", "delete", "names", "folders", "walk"])
def test_a_request_that_is_safe_to_repeat_outlasts_an_outage(storage, proxy, fault, call):
    storage.write_all({"a/f": bytes(10)})
    outage = proxy.inject(fault, times=7)
    CALLS[call](storage)
    assert outage.hits == 7


@pytest.mark.usefixtures("brief_retries")
@pytest.mark.parametrize("fault", [Fault.REFUSE, Fault.DROP_REQUEST])
def test_a_store_that_goes_on_failing_gives_a_retriable_error(storage, proxy, fault):
    storage.read("a/f")
    proxy.inject(fault, times=None)
    with pytest.raises(StorageError, match=storage.describe("a/f")) as raised:
        storage.read("a/f")
    assert raised.value.retriable


def test_an_endpoint_that_has_never_answered_gets_only_three_tries(storage, proxy):
    proxy.inject(Fault.DROP_REQUEST, times=None)
    with pytest.raises(StorageError, match="Check the endpoint"):
        storage.read("a/f")
    assert len(proxy.requests) <= 3


def test_a_store_without_bulk_delete_is_asked_for_it_once_and_then_gets_single_deletes(storage, proxy):
    storage.write_all({"a/1": b"", "a/2": b"", "a/3": b"", "a/4": b""})
    proxy.inject(Fault.NOT_IMPLEMENTED, "POST", "?delete", times=None)
    storage.delete(["a/1", "a/2"])
    proxy.requests.clear()
    storage.delete(["a/3", "a/absent"])
    assert [request.method for request in proxy.requests] == ["DELETE", "DELETE"]
    assert storage.names("a") == ["4"]


def test_options_win_over_an_endpoint_and_a_token_in_the_variables(s3_warehouse, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", proxy.endpoint)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-key")
    options = {**s3_warehouse.storage_options, "user_agent": s3_warehouse.url}
    assert open_storage(s3_warehouse.url, options, Runtime()).create("f", b"1")
    assert proxy.requests == []


def test_keys_reach_the_store_exactly_as_given(storage, proxy):
    storage.write_all({"k=a%2Fb c+é/f": b""})
    assert [request.path for request in proxy.requests] == [storage.describe("k=a%2Fb c+é/f")[len("s3:/") :]]


def test_a_listing_and_a_delete_go_on_past_a_thousand_keys(s3_warehouse):
    storage = open_storage(s3_warehouse.url, s3_warehouse.storage_options, Runtime())
    storage.write_all({f"t/a/{number}": b"" for number in range(1001)})
    assert len(storage.names("t/a")) == len(storage.walk("t")) == 1001
    storage.remove_tree("t", last="schema")
    assert storage.walk("") == []


def test_a_removal_that_is_cut_short_keeps_the_folder_that_goes_last(storage, proxy):
    storage.write_all({"t/schema/0": b"", "t/schema-notes": b"", "t/z/1": b""})
    held = proxy.inject(Fault.HOLD_REPLY, "POST", "?delete")
    removal = storage.runtime.submit(lambda: storage.remove_tree("t", last="schema"))
    held.wait_until_struck()
    assert [file.path for file in storage.walk("")] == ["t/schema/0"]
    held.release()
    removal.result()


def test_the_store_is_probed_once_for_a_storage_its_children_and_its_copies(storage, proxy):
    storage.check_exclusive_create()
    assert [request.status for request in proxy.requests if request.method == "PUT"] == [200, 412]
    proxy.requests.clear()
    for other in (storage, storage.child("t"), pickle.loads(pickle.dumps(storage))):
        other.check_exclusive_create()
    assert proxy.requests == []


def test_a_store_that_ignores_the_condition_is_refused_before_anything_is_written(catalog, storage, proxy):
    proxy.inject(Fault.IGNORE_CONDITION, "PUT", times=None)
    with pytest.raises(UnsupportedFeatureError, match="ignores conditional puts"):
        catalog.create_table("t", {"n": "BIGINT"})
    assert storage.walk("") == []


def test_a_store_that_ignores_the_condition_can_be_read_but_not_written(direct, catalog, proxy):
    direct.create_table("t", {"n": "BIGINT"}).write({"n": 1})
    proxy.inject(Fault.IGNORE_CONDITION, "PUT", times=None)
    with pytest.raises(UnsupportedFeatureError):
        catalog.table("t").write({"n": 2})
    assert catalog.table("t").read().to_pylist() == [{"n": 1}]


def test_the_probe_is_not_misled_by_the_clients_own_retry(storage, proxy):
    proxy.inject(Fault.ERROR_REPLY, "PUT")
    storage.check_exclusive_create()
    assert [request.status for request in proxy.requests if request.method == "PUT"] == [500, 412]


def stream(storage, mebibytes, then=lambda: None):
    with storage.write_stream("f") as write:
        for number in range(mebibytes):
            write(bytes([number]) * MEBIBYTE)
        then()


def aborted_uploads(proxy):
    return [request.status for request in proxy.requests if request.method == "DELETE"]


@pytest.mark.parametrize(
    ("method", "path", "mebibytes"),
    [("PUT", "partNumber=1", 40), ("PUT", "partNumber=2", 9), ("POST", "uploadId", 9)],
)
def test_an_upload_that_the_store_fails_is_aborted(storage, proxy, method, path, mebibytes):
    proxy.inject(Fault.REFUSE, method, path, times=None)
    with pytest.raises(StorageError, match="503"):
        stream(storage, mebibytes)
    assert (aborted_uploads(proxy), storage.walk("")) == ([204], [])


def test_an_upload_that_its_writer_gives_up_is_aborted(storage, proxy):
    with pytest.raises(ZeroDivisionError):
        stream(storage, 9, then=lambda: 1 / 0)
    assert (aborted_uploads(proxy), storage.walk("")) == ([204], [])


def test_an_opened_file_gives_the_right_bytes_across_the_pieces_it_fetches(storage):
    chance = random.Random(1)
    data = chance.randbytes(9 * MEBIBYTE)
    storage.write_all({"f": data})
    with storage.open("f", len(data)) as file:
        for start in (0, 8 * MEBIBYTE - 5, len(data) - 300_000, len(data) - 1, len(data) + 1):
            for size in (0, 1, 10, 400_000):
                file.seek(start)
                assert file.read(size) == data[start : start + size]


FORKING = """
import os, sys, warnings
from queue_tables import Catalog
from queue_tables.errors import UnsupportedFeatureError

warnings.simplefilter("ignore", DeprecationWarning)
url, *values = sys.argv[1:]
catalog = Catalog(url, storage_options=dict(zip(values[::2], values[1::2])))
for _ in range(2):
    if not os.fork():
        try:
            print(catalog.tables(), flush=True)
        except UnsupportedFeatureError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
    catalog.tables()
"""


def test_a_child_forked_before_the_first_request_works_and_a_later_one_is_told_to_spawn(s3_warehouse):
    Catalog(s3_warehouse.url, storage_options=s3_warehouse.storage_options).create_table("t", {"n": "INT"})
    values = [text for pair in s3_warehouse.storage_options.items() for text in pair]
    command = [sys.executable, "-c", FORKING, s3_warehouse.url, *values]
    early, late = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert early == "['default.t']"
    assert 'get_context("spawn")' in late
