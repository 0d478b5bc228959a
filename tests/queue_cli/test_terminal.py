import re
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from rich.cells import cell_len

from queue_cli._terminal import progress_bar
from tests.queue_cli.running import objects_in, unstyled, wait_until

HOSTILE = "[red]x[/] :smile: \x1b]0;t\x07\x9b\u202e\n"
SHOWN = r"[red]x[/] :smile: \x1b]0;t\x07\x9b\u202e\n"


def words(screen):
    return [line.split() for line in unstyled(screen).splitlines() if line.strip("─ ")]


def test_rows_are_a_table_unless_json_is_asked_for(qtab, orders):
    table = [["id", "user"], ["0", "user-0"], ["1", "user-1"]]

    assert words(qtab.on_terminal("read", "orders", "-n", 2)) == table
    assert words(qtab.on_terminal("consume", "orders", "-n", 2)) == table
    assert objects_in(qtab.on_terminal("read", "orders", "-n", 1, "--json")) == [{"id": 0, "user": "user-0"}]


def test_a_large_table_is_cut_to_the_screen_and_says_so(qtab, catalog):
    rows = pa.table({f"column_{number}": ["漢" * 50] * 150 for number in range(5)})
    catalog.create_table("t", rows.schema).write(rows)

    lines = unstyled(qtab.on_terminal("read", "t")).splitlines()

    assert max(map(cell_len, lines)) <= 80
    assert "3 more columns" in lines[0]
    assert sum(line.endswith("…") for line in lines) == 100
    assert "first 100 rows" in lines[-1]


def test_stored_text_is_shown_and_never_obeyed(qtab, catalog):
    catalog.create_table("t", {HOSTILE: str}).write({HOSTILE: HOSTILE})

    screens = [
        qtab.on_terminal("read", "t"),
        qtab.on_terminal("describe", "t"),
        qtab.on_terminal("produce", "t", HOSTILE.strip(), status=1),
    ]

    assert [screen.count(SHOWN.removesuffix(r"\n")) for screen in screens] == [2, 1, 1]
    assert not any(code in screen for screen in screens for code in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_lag_is_rounded_for_reading(qtab, orders):
    orders.reset_consumer("billing", "earliest")

    row = words(qtab.on_terminal("lag"))[-1]

    assert row[:3] == ["default.orders", "billing", "10"]
    assert row[-1] in ("B", "KiB")


def test_a_load_shows_its_progress_and_then_a_sentence(qtab, tmp_path):
    (tmp_path / "rows.csv").write_text("id\n1\n2\n")

    screen = unstyled(qtab.on_terminal("produce", "t", tmp_path / "rows.csv"))

    # Which frames of the bar are drawn depends on the machine's speed.
    assert re.search(r"/[?7] bytes.*Created default\.t and stored 2 rows\.\n", screen, re.DOTALL)


def test_the_bar_shows_the_bytes_that_it_was_last_told(monkeypatch, capsys):
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "TTY_COMPATIBLE": "1", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)

    with progress_bar("t") as tell:
        tell(3, None)
        tell(7, 7)

    assert "7/7 bytes" in capsys.readouterr().err


def test_drop_asks_first(qtab, catalog, orders):
    qtab.on_terminal("drop", "orders", typed="n\n", status=1)
    assert catalog.tables() == ["default.orders"]

    qtab.on_terminal("drop", "orders", typed="y\n")
    assert catalog.tables() == []


@pytest.mark.parametrize(
    "arguments",
    [
        ("read", "t", "--format", "csv"),
        ("read", "t", "--format", "csv", "--output", "/dev/stdout"),
        ("read", "t", "--format", "jsonl"),
        ("consume", "t", "--json"),
    ],
    ids=" ".join,
)
def test_no_format_lets_stored_text_control_a_terminal(qtab, catalog, arguments):
    catalog.create_table("t", {HOSTILE: str}).write({HOSTILE: HOSTILE})

    screen = qtab.on_terminal(*arguments)

    assert not any(code in screen for code in ("\x1b", "\x07", "\x9b", "\u202e"))
    if "csv" in arguments:
        assert screen.count(SHOWN.removesuffix(r"\n")) == 2
    else:
        assert objects_in(screen) == [{HOSTILE: HOSTILE}]


def test_csv_in_a_pipe_keeps_its_control_characters(qtab, catalog):
    catalog.create_table("t", {"s": str}).write({"s": HOSTILE})

    assert qtab.run("read", "t", "--format", "csv").stdout_bytes.decode() == f'"s"\n"{HOSTILE}"\n'


def test_parquet_and_a_mistaken_argument_do_not_reach_a_terminal_raw(qtab, orders):
    parquet = "read", "orders", "--format", "parquet", "--output", "/dev/stdout"

    assert "not for a terminal" in qtab.on_terminal(*parquet, status=1)
    assert "\x1b]" not in qtab.on_terminal("describe", "orders", HOSTILE, status=2)


def test_the_heading_of_a_followed_table_changes_with_its_columns(qtab, orders):
    def add_a_column_once_the_rows_are_shown():
        wait_until(lambda: len(orders.consumers()) and not orders.consumers()["rows_behind"][0].as_py())
        orders.write({"id": 10, "note": "new"}, add_columns=True)

    with ThreadPoolExecutor() as pool:
        pool.submit(add_a_column_once_the_rows_are_shown)
        screen = qtab.on_terminal("consume", "orders", "--consumer-id", "me", "--follow", "--limit", 11)

    assert words(screen)[-2:] == [["id", "user", "note"], ["10", "null", "new"]]
