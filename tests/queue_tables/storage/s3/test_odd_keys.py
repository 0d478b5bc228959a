"""Keys that XML cannot carry or that the S3 client refuses, made by other tools or by an earlier version."""

import re
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from producers import Producer
from queue_tables import AccessDeniedError, InvalidArgumentError, InvalidRecordError
from queue_tables.core.write import routing
from queue_tables.table import store_of
from tests.support.minio import HOST


@pytest.fixture
def request_to(minio):
    """Ask the store about an s3:// URL, without the client that the product uses."""

    def send(method, url, body=b""):
        target = quote(url.removeprefix("s3:/"))
        with closing(HTTPConnection(HOST, minio.port)) as connection:
            connection.request(
                method, target, body, minio.signed(method, target, {"host": f"{HOST}:{minio.port}"})
            )
            assert connection.getresponse().status < 300

    return send


async def test_a_partition_value_that_xml_cannot_carry_fails_alone(direct):
    table = direct.create_table("t", {"city": str}, partition_by="city")
    with pytest.raises(InvalidRecordError, match=r"Field 'city'.*U\+FFFE"):
        table.write({"city": "\ufffeBern"})
    async with Producer(table) as producer:
        with pytest.raises(InvalidRecordError, match="U\\+FFFF"):
            await producer.send({"city": "Bern\uffff"})
        await producer.send({"city": "Oslo"})
    assert table.read().to_pylist() == [{"city": "Oslo"}]


def test_a_table_that_already_has_such_partitions_is_maintained_and_dropped(direct, storage, monkeypatch):
    monkeypatch.setattr(routing, "NOT_IN_XML", frozenset())
    cities = ["\ufffeBern", "\uffffBern", "\ufffdBern", "Oslo"]
    table = direct.create_table("t", {"city": str}, partition_by="city")
    for _ in range(2):
        table.write([{"city": city} for city in cities])
    files = store_of(table).storage
    files.write_all({"city=\ufffeBern/bucket-0/data-left-behind.parquet": b"1"})
    table.compact(full=True)
    table.verify()

    table.expire_snapshots(retain=1)
    assert (table.remove_orphans(0), table.remove_orphans(0)) == (1, 0)

    assert sorted(file.path for file in files.walk("") if "/data-" in file.path) == sorted(
        table.files()["path"].to_pylist()
    )
    assert sorted(table.read()["city"].to_pylist()) == sorted(cities * 2)
    direct.drop_table("t")
    assert files.walk("") == []


@pytest.mark.parametrize("name", ["Icon\r", "bucket-0/\x01"])
def test_a_key_that_the_client_refuses_is_named_and_nothing_is_deleted(direct, table, request_to, name):
    table.write({"n": 1})
    request_to("PUT", f"{table.location}/{name}")
    for call in (lambda: table.remove_orphans(0), lambda: direct.drop_table("t")):
        with pytest.raises(AccessDeniedError, match=re.escape(f"/t/{name!r}".replace("'", "") + "'")):
            call()
    table.write({"n": 2})
    assert table.expire_snapshots(retain=1) == 1
    assert table.read()["n"].to_pylist() == [1, 2]

    request_to("DELETE", f"{table.location}/{name}")
    direct.drop_table("t")
    assert store_of(table).storage.walk("") == []


def test_a_drop_that_leaves_an_object_behind_names_it(direct, table, request_to):
    request_to("PUT", f"{table.location}/notes\ufffe\uffff", b"secret")
    with pytest.raises(AccessDeniedError, match=r"Cannot finish removing .*/t/notes"):
        direct.drop_table("t")


def test_objects_that_stand_for_folders_do_not_keep_a_table_alive(direct, table, request_to):
    table.write({"n": 1})
    for folder in ("", "snapshot/", "bucket-0/"):
        request_to("PUT", f"{table.location}/{folder}")
    assert table.remove_orphans(0) == 0
    direct.drop_table("t")
    assert direct.tables() == []
    assert direct.create_table("t", {"n": int}).write({"n": 2}) == 1


def test_a_database_that_such_an_object_keeps_alive_is_not_reported_as_dropped(direct, request_to):
    direct.create_database("shop")
    request_to("PUT", f"{direct.location}/shop.db/")
    with pytest.raises(InvalidArgumentError, match=r"shop\.db/ for its folder"):
        direct.drop_database("shop")
