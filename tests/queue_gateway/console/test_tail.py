import pyarrow as pa
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.xdist_group("console")

SET_HIDDEN = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def held_bytes(page):
    session = page.context.new_cdp_session(page)
    session.send("HeapProfiler.collectGarbage")
    usage = session.send("Runtime.getHeapUsage")
    session.detach()
    return usage["usedSize"]


def test_the_tail_shows_new_matching_records_first_and_holds_still_while_paused(console, new_table):
    table = new_table({"word": str}, buckets=1)
    table.write([{"word": "old tea"}])
    console.tail(table.name, "?text=TEA")

    table.write([{"word": "green tea"}, {"word": "coffee"}, {"word": "Teapot"}])
    expect(console.cells("Live tail", 2)).to_have_text(["Teapot", "green tea"])
    console.button("Pause").click()
    table.write([{"word": "more tea"}])
    console.shows("4 records received · 3 matching")
    expect(console.rows("Live tail")).to_have_count(2)

    console.button("Resume").click()
    expect(console.cells("Live tail", 2)).to_have_text(["more tea", "Teapot", "green tea"])


def test_the_tail_shows_a_new_column_and_says_when_its_table_is_dropped(console, served, new_table):
    table = new_table({"id": int}, buckets=1)
    console.expected_failures.add(404)
    console.tail(table.name)

    table.add_column("note", str)
    table.write([{"id": 1, "note": "new"}])
    expect(console.cells("Live tail", 3)).to_have_text(["new"])

    assert console.page.request.delete(f"{console.url}/v1/tables/{table.name}").ok
    console.is_tailing("Stopped")


def test_a_fast_tail_holds_bounded_memory_whether_records_are_many_or_large(console, new_table):
    table = new_table({"id": int, "text": str}, buckets=1)
    console.tail(table.name)
    before = held_bytes(console.page)

    table.write(pa.table({"id": range(100_000), "text": [f"{n:0100}" for n in range(100_000)]}))
    console.shows("100,000 records received")
    expect(console.rows("Live tail")).to_have_count(200)
    expect(console.cells("Live tail", 2).first).to_have_text("99999")
    assert held_bytes(console.page) - before < 3 * 2**20

    table.write([{"id": n, "text": f"{n:0500000}"} for n in range(40)])
    console.shows("100,040 records received")
    expect(console.rows("Live tail")).to_have_count(8)
    assert held_bytes(console.page) - before < 10 * 2**20


def test_a_hidden_tab_gives_up_its_connection_and_misses_nothing(console, new_table):
    table = new_table({"id": int}, buckets=1)
    console.tail(table.name)

    with console.page.expect_event("requestfailed", lambda request: "/events" in request.url):
        console.page.evaluate(SET_HIDDEN, True)
    table.write([{"id": 7}])
    console.page.evaluate(SET_HIDDEN, False)

    expect(console.cells("Live tail", 2)).to_have_text(["7"])


def test_the_tail_goes_on_where_it_was_when_a_killed_server_returns(
    guarded_console, guarded_gateway, guarded_catalog
):
    console, table = guarded_console, guarded_catalog.create_table("restarted", {"id": int}, buckets=1)
    console.expected_failures.add(0)
    console.open(table.name, "tail")
    console.sign_in("the-token-that-reads")
    console.is_tailing("Live")
    table.write([{"id": 1}])
    console.shows("1 record received")

    guarded_gateway.kill()
    try:
        console.is_tailing("Reconnecting")
        console.shows("The server does not answer")
        table.write([{"id": 2}])
    finally:
        guarded_gateway.start()

    expect(console.cells("Live tail", 2)).to_have_text(["2", "1"])
    expect(console.page.get_by_role("alert")).to_have_count(0)
