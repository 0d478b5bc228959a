import json
from pathlib import Path

from tests.queue_cli.running import finish, objects_in, wait_until


def neglected_table(catalog, name, commits=40):
    table = catalog.create_table(name, {"id": int}, options={"write-only": "true"})
    for number in range(commits):
        table.write({"id": number})
    return table


def data_file(table, index):
    return Path(table.location, table.files()["path"][index].as_py())


def test_maintain_merges_the_named_tables_or_all(qtab, catalog):
    first, second = neglected_table(catalog, "first"), neglected_table(catalog, "second")

    (report,) = qtab("maintain", "first")
    assert report["merged_files"] > 0
    assert len(first.files()) < len(second.files()) == 40

    assert [one["table"] for one in qtab("maintain")] == ["default.first", "default.second"]
    assert len(second.files()) < 40


def test_a_full_compaction_leaves_one_file_with_the_rows_in_order(qtab, orders):
    assert qtab("compact", "orders", "--full") == [{"table": "default.orders", "merged_files": 2, "files": 1}]
    assert orders.read()["id"].to_pylist() == list(range(10))


def test_verify_names_each_fault_and_goes_on_to_the_next_table(qtab, catalog, orders):
    broken = neglected_table(catalog, "broken", commits=3)
    missing, damaged = data_file(broken, 0), data_file(broken, 2)
    assert len(qtab("verify")) == 2
    missing.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-9])

    result = qtab.run("verify")

    assert (result.exit_code, objects_in(result.stdout)) == (1, [{"table": "default.orders", "faults": 0}])
    assert missing.name in result.stderr
    assert damaged.name in result.stderr


def test_following_survives_a_broken_table_finds_new_ones_and_stops_on_sigterm(qtab, catalog):
    broken = catalog.create_table("broken", {"id": int})
    Path(broken.location, "schema", "schema-0").write_text("{")
    process = qtab.start("maintain", "--follow")
    assert "Maintenance of default.broken failed" in process.stderr.readline()

    late = neglected_table(catalog, "late")
    assert json.loads(process.stdout.readline())["table"] == "default.late"
    assert late.read()["id"].to_pylist() == list(range(40))

    catalog.drop_table("late")
    again = neglected_table(catalog, "late")
    wait_until(lambda: len(again.files()) < 40)
    process.terminate()

    status, _, errors = finish(process)
    assert status == 0
    assert "Traceback" not in errors
