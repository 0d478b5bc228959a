import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.queue_gateway.console.browser import VIEWS

pytestmark = pytest.mark.xdist_group("console")

MARKUP = "<img class=planted src=x onerror=alert(1)>"


@pytest.fixture
def other_origin(tmp_path):
    (tmp_path / "index.html").write_text("<!doctype html><title>Another site</title><body>")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_markup_in_records_columns_and_partitions_stays_text(console, new_table):
    table = new_table({"part": str, MARKUP: str, "raw": bytes, "__proto__": list[str]}, partition_by="part")
    console.tail(table.name)

    table.write([{"part": MARKUP, MARKUP: MARKUP, "raw": MARKUP.encode(), "__proto__": [MARKUP]}])

    expect(console.rows("Live tail").locator(".value")).to_have_text([MARKUP] * 3 + [f'["{MARKUP}"]'])
    expect(console.card("Live tail").locator("th.value")).to_have_text(["part", MARKUP, "raw", "__proto__"])
    console.button("0").click()
    expect(console.page.get_by_role("dialog").locator("pre")).to_contain_text([MARKUP, MARKUP])
    for view in VIEWS:
        assert console.page.locator(".planted").count() == 0
        console.open(table.name, view)
        console.has_loaded()
    expect(console.cells("Columns", 0).nth(1)).to_have_text(MARKUP)


def test_markup_in_names_stays_text_whether_it_comes_from_the_address_or_the_server(console, new_table):
    table = new_table({"id": int})
    table.write([{"id": 1}])
    table.reset_consumer("stand-in", "earliest")
    table.create_tag("stand-in")
    console.expected_failures |= {400, 404}

    def with_markup(route):  # our engine refuses such names, but another may have written the warehouse
        route.fulfill(body=route.fetch().text().replace("stand-in", MARKUP), content_type="application/json")

    console.page.route(re.compile(r"/(consumers|tags)$"), with_markup)
    for name, view in [
        (table.name, "overview"),
        (table.name, "snapshots"),
        (table.name, f"consumers?id={quote(MARKUP)}"),
        (MARKUP, "overview"),
    ]:
        console.open(name, view)
        console.shows(MARKUP)
        assert console.page.locator(".planted").count() == 0


def test_no_file_of_the_console_parses_markup_or_names_another_host():
    static = Path(str(files("queue_gateway"))) / "console" / "static"
    texts = {file.name: file.read_text() for file in static.rglob("*.*")}
    forbidden = re.compile(
        r"(inner|outer|Adjacent|set)HTML|DOMParser|document\.write|https?://(?!www\.w3\.org/2000)"
    )

    assert "main.js" in texts
    assert [name for name, text in texts.items() if forbidden.search(text)] == []


def test_a_page_of_another_origin_can_neither_read_nor_write(chromium, gateway, new_table, other_origin):
    table = new_table({"secret": str})
    table.write([{"secret": "ours"}])
    address = f"{gateway.url}/v1/tables/{table.name}"

    with chromium.new_page() as page:
        page.goto(other_origin)
        outcomes = page.evaluate(
            """(address) => {
                const post = { method: "POST", body: '{"secret": "theirs"}' };
                const read = (url, options) => fetch(url, options).then((answer) => answer.text(), () => "");
                return Promise.all([
                    read(`${address}/records`),
                    read(`${address}/records?consumer_id=planted`, { mode: "no-cors" }),
                    read(`${address}/records`, { ...post, headers: { "Content-Type": "application/json" } }),
                    read(`${address}/records`, { ...post, mode: "no-cors" }),
                    read(address, { method: "DELETE" }),
                    new Promise((done) => {
                        const events = new EventSource(`${address}/events`);
                        events.onmessage = events.onerror = (event) => done(event.data ?? "");
                    }),
                ]);
            }""",
            address,
        )
        page.set_content(f'<form method="post" action="{address}/records"><button>Go</button></form>')
        page.get_by_role("button").click()
        page.wait_for_url(f"{address}/records")
        expect(page.locator("body")).to_contain_text("A web page of another origin may not use this server")

    assert outcomes == [""] * 6
    assert table.read().to_pylist() == [{"secret": "ours"}]
    assert len(table.consumers()) == 0
