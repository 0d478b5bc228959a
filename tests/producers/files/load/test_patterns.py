"""Which files a pattern takes, and in what order."""

import os
from contextlib import closing

import pytest

from tests.producers.files.reading import stored


@pytest.mark.parametrize(
    "names",
    [
        ["part-0", "part-2", "part-10", "part-100"],
        ["2025/9/30/z", "2025/10/1/a", "2025/10/2/a"],
        ["day-08", "day-09", "day-10", "day-21"],
        ["00000A09", "00000A10", "00000A9F", "00000AA0"],
        [
            "67e100a1b2c3d4e5f6a7b8c9",
            "67e9f0a1b2c3d4e5f6a7b8c9",
            "67ea00a1b2c3d4e5f6a7b8c9",
            "680000a1b2c3d4e5f6a7b8c9",
        ],
        ["0195e8a0-10ff-7000-8000-000000000000", "0195e8a0-9aff-7000-8000-000000000000"],
    ],
    ids=["parts", "folders", "padded", "hexadecimal", "IDs", "UUIDs"],
)
def test_files_are_stored_in_the_order_in_which_their_names_count(catalog, loader, inbox, save, names):
    for number, name in enumerate(names):
        save(f"{name}.csv", f"id\n{number}\n")

    loader.load(inbox / "**/*.csv")

    assert stored(catalog) == list(range(len(names)))


def test_a_watcher_takes_files_of_one_age_in_that_order(loader, inbox, save):
    paths = [save(f"part-{number}.csv", f"id\n{number}\n") for number in (9, 10)]
    for path in paths:
        os.utime(path, (1, 1))

    with closing(loader.watch(inbox, settle=0)) as results:
        assert [next(results).files[0] for _ in paths] == paths


@pytest.mark.parametrize(
    "name", ["_temporary/0/part-0.csv", "_SUCCESS", "_committed_17", "_metadata", "_spark_metadata/0"]
)
def test_what_an_export_keeps_beside_its_parts_is_taken_only_by_name(catalog, loader, inbox, save, name):
    save("_part-0.csv", "id\n1\n")
    save(name, "id\n2\n")

    loader.load(inbox / "**/*")
    assert stored(catalog) == [1]

    loader.load(inbox / "**" / name)
    assert stored(catalog) == [1, 2]
