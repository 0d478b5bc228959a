import gzip
import json
import signal
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.queue_cli.running import feed, finish, objects_in, wait_until

ROWS = [{"id": 1, "user": "ada"}, {"id": 2, "user": "bob"}]
CSV = b"id,user\n1,ada\n2,bob\n"
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def parquet_of(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def stored_ids(catalog):
    return catalog.table("t").read()["id"].to_pylist() if catalog.tables() else []


@pytest.mark.parametrize(
    "data", [CSV, JSON_LINES, gzip.compress(CSV), parquet_of(ROWS)], ids=["csv", "jsonl", "gzip", "parquet"]
)
def test_a_file_creates_the_table_and_a_pipe_adds_to_it(qtab, catalog, tmp_path, data):
    (tmp_path / "data").write_bytes(data)

    (result,) = qtab("produce", "t", tmp_path / "data", "--buckets", 2, "--bucket-key", "user")
    piped = qtab.start("produce", "t")
    piped.stdin.buffer.write(data)
    output, errors = piped.communicate()

    assert result == {
        "table": "default.t",
        "rows": 2,
        "snapshot_id": 1,
        "created": True,
        "bad_rows": 0,
        "skipped_files": 0,
    }
    assert (objects_in(output)[0]["rows"], errors) == (2, "")
    table = catalog.table("t")
    assert (table.buckets, table.bucket_key) == (2, ("user",))
    assert table.read().sort_by("id").to_pylist() == [ROWS[0], ROWS[0], ROWS[1], ROWS[1]]


def test_every_reading_flag_reaches_the_reader(qtab, catalog):
    text = "a!b!c\nname!price!at\nЖ!1,234!03/04/2025 12:00\n-!?!?\n"

    qtab(
        *("produce", "t", "--format", "csv", "--delimiter", "!", "--encoding", "cp1251", "--skip-rows", 1),
        *(
            "--date-order",
            "dmy",
            "--decimal-comma",
            "--timezone",
            "Europe/Oslo",
            "--null",
            "-",
            "--null",
            "?",
        ),
        input=text.encode("cp1251"),
    )
    qtab("produce", "t", "--no-decimal-comma", input='name,price\nx,"1,234"\n')

    assert catalog.table("t").read().to_pylist() == [
        {"name": "Ж", "price": 1.234, "at": datetime(2025, 4, 3, 10, tzinfo=UTC)},
        {"name": None, "price": None, "at": None},
        {"name": "x", "price": 1234.0, "at": None},
    ]


def test_a_file_of_many_batches_is_one_commit_or_none(qtab, catalog):
    table = catalog.create_table("t", {"id": int})
    lines = "".join(f'{{"id":{number}}}\n' for number in range(20_000))

    message = qtab.error("produce", "t", input=lines + '{"id":"x"}\n')
    assert "line 20001" in message
    assert message.endswith("Nothing was stored.")
    assert len(table.snapshots()) == 0

    qtab("produce", "t", input=lines)
    assert table.snapshots()["added_rows"].to_pylist() == [20_000]


@pytest.mark.parametrize(
    ("flags", "text", "cause"),
    [
        ([], "id,user\n1,ada\n2,bob,extra\n", "line 3"),
        ([], "", "empty"),
        (["--bucket-key", "name"], "id\n1\n", "'name'"),
        (["-o", "queue.max-record-size=1kb"], f"id,user\n1,ada\n2,{'x' * 5000}\n", "Row 2"),
        (["--topic"], "id\n1\n", "'id'"),
    ],
    ids=["ragged", "empty", "no such key", "oversized", "not a topic's"],
)
def test_a_failed_load_leaves_no_table(qtab, catalog, flags, text, cause):
    assert cause in qtab.error("produce", "t", *flags, input=text)
    assert catalog.tables() == []
    assert qtab("produce", "t", input=CSV)[0]["created"]


def test_layout_flags_must_agree_with_a_table_that_exists(qtab, catalog):
    flags = "--buckets", 2, "--bucket-key", "user", "-o", "write-only=true"
    qtab("produce", "t", *flags, input=CSV)
    qtab("produce", "t", *flags, input=CSV)

    assert "buckets is 2, not 3" in qtab.error("produce", "t", "--buckets", 3, input=CSV)
    assert "write-only is 'true'" in qtab.error("produce", "t", "-o", "write-only=false", input=CSV)
    assert len(stored_ids(catalog)) == 4


def test_a_slow_pipe_is_stored_as_it_arrives_and_an_error_counts_what_was_stored(qtab, catalog):
    catalog.create_table("t", {"id": int})
    process = qtab.start("produce", "t")

    feed(process, "id\n1\n")
    wait_until(lambda: stored_ids(catalog) == [1])
    feed(process, "2\n")
    wait_until(lambda: stored_ids(catalog) == [1, 2])
    feed(process, "three\n")

    status, output, errors = finish(process)
    assert (status, output, stored_ids(catalog)) == (1, "", [1, 2])
    assert "line 4" in errors
    assert errors.endswith("The input's first 2 rows were stored.\n")


def test_a_slow_pipe_creates_its_table_from_the_first_rows_and_sigterm_counts_them(qtab, catalog):
    process = qtab.start("produce", "t")

    feed(process, '{"id":1}\n{"id":2')
    wait_until(lambda: stored_ids(catalog) == [1])
    feed(process, "2}\n")
    wait_until(lambda: stored_ids(catalog) == [1, 22])
    process.terminate()

    status, _, errors = finish(process)
    assert status == 128 + signal.SIGTERM
    assert errors.endswith("Interrupted. The input's first 2 rows were stored.\n")


def test_loads_that_race_to_create_a_table_all_store_their_rows(qtab, catalog):
    processes = [qtab.start("produce", "t") for _ in range(3)]
    for number, process in enumerate(processes):
        feed(process, f"id\n{number}\n")
    for process in processes:
        process.stdin.close()

    assert [finish(process)[0] for process in processes] == [0, 0, 0]
    assert sorted(stored_ids(catalog)) == [0, 1, 2]


def test_a_primary_key_keeps_the_last_row_of_each_key(qtab):
    qtab("produce", "t", "--primary-key", "id", input=CSV)
    qtab("produce", "t", "--primary-key", "id", input="id,user\n1,eve\n")

    assert qtab("describe", "t")[0]["primary_key"] == ["id"]
    assert qtab("read", "t") == [{"id": 1, "user": "eve"}, {"id": 2, "user": "bob"}]


def test_the_flags_for_loading_reach_the_loader(qtab, catalog, tmp_path):
    catalog.create_table("t", {"id": int})
    (tmp_path / "a.csv").write_text("id,user\n1,ada\nx,bob\n")
    command = "produce", "t", tmp_path / "*.csv", "--dead-letter", "bad", "--add-columns"

    results = [qtab(*command, *more)[0] for more in ([], [], ["--again"])]
    replays = [qtab("produce", "t", "--producer-id", "export", input=CSV)[0]["rows"] for _ in range(2)]

    counts = [(one["rows"], one["bad_rows"], one["skipped_files"]) for one in results]
    assert (counts, replays) == ([(1, 1, 0), (0, 0, 1), (1, 1, 0)], [2, 0])
    assert qtab("read", "t") == [ROWS[0], ROWS[0], *ROWS]
    assert "Leave out FILE" in qtab.error("produce", "t", "a.csv", "--watch", tmp_path)


def test_a_slow_pipe_of_json_adds_columns_as_they_come(qtab, catalog):
    process = qtab.start("produce", "t", "--add-columns")

    feed(process, '{"id":1}\n')
    wait_until(lambda: stored_ids(catalog) == [1])
    process.communicate('{"id":2,"user":"bob"}\n')

    assert qtab("read", "t") == [{"id": 1, "user": None}, ROWS[1]]


@pytest.mark.parametrize("is_watching", [False, True], ids=["pattern", "watch"])
def test_a_load_that_is_killed_again_and_again_stores_each_row_once(qtab, catalog, tmp_path, is_watching):
    table = catalog.create_table("t", {"id": int})
    (inbox := tmp_path / "inbox").mkdir()
    source = ["--watch", inbox, "--settle", 0] if is_watching else [inbox / "*.csv"]
    command = "produce", "t", *source, "--dead-letter", "bad"

    for start in (0, 10, 20):
        for number in range(start, start + 10):
            (inbox / f"{number:02}.csv").write_text(f"id\n{number}\nx{number}\n")
        process = qtab.start(*command)
        wanted = start + (10 if start == 20 else 3)
        wait_until(lambda: len(table.read()) >= wanted)  # noqa: B023
        if start < 20:
            process.kill()
        elif is_watching:
            process.terminate()
        status = process.wait()

    assert (status, stored_ids(catalog)) == (0, list(range(30)))
    assert catalog.table("bad").read()["_text"].to_pylist() == [f"x{number}" for number in range(30)]


def test_a_named_pipe_that_is_killed_midway_is_replayed_without_loss_or_repeats(qtab, catalog):
    catalog.create_table("t", {"id": int})
    command = "produce", "t", "--producer-id", "export", "--dead-letter", "bad"
    process = qtab.start(*command)

    feed(process, "id\n1\nx\n2\ny\n")
    wait_until(lambda: stored_ids(catalog) == [1, 2])
    feed(process, "3\nz\n4")
    process.kill()
    assert process.wait() == -signal.SIGKILL
    qtab(*command, input="id\n1\nx\n2\ny\n3\nz\n44\n")

    assert stored_ids(catalog) == [1, 2, 3, 44]
    assert catalog.table("bad").read()["_text"].to_pylist() == ["x", "y", "z"]


@pytest.mark.parametrize("key", [None, ["day", "id"]], ids=["append", "keyed"])
def test_overwrite_replaces_a_partition_or_all_rows_or_nothing(qtab, catalog, tmp_path, key):
    catalog.create_table("t", {"day": int, "id": int}, partition_by="day", primary_key=key)
    (tmp_path / "a.csv").write_text("day,id\n1,1\n2,2\n")
    qtab("produce", "t", tmp_path / "a.csv")
    one_day = "produce", "t", "--overwrite", "--partition", "day=2"

    qtab(*one_day, input="day,id\n2,3\n")
    assert "outside the partition" in qtab.error(*one_day, input="day,id\n1,4\n")
    assert "no rows" in qtab.error(*one_day, input="day,id\n")
    assert sorted(stored_ids(catalog)) == [1, 3]

    qtab("produce", "t", tmp_path / "a.csv", "--overwrite")
    assert sorted(stored_ids(catalog)) == [1, 2]


def test_overwriting_unconsumed_rows_needs_force(qtab, orders):
    orders.reset_consumer("billing", "earliest")

    assert "billing" in qtab.error("produce", "orders", "--overwrite", input=CSV)
    qtab("produce", "orders", "--overwrite", "--force", input=CSV)

    assert qtab("read", "orders") == ROWS
