"""One browser and two servers for all these tests. Each test fails on an error or a foreign request.

Playwright keeps an event loop running in this thread, so it must stop before another package's tests begin.
"""

import itertools
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from queue_tables import Catalog
from tests.queue_gateway.console.browser import watched
from tests.support.gateway import Gateway

PATIENCE_MS = 60_000
NO_OTHER_HOSTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]

_numbers = itertools.count()


@pytest.fixture(scope="package")
def chromium():
    program = shutil.which("chromium")
    if program is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("Chromium is not on PATH. On Debian, `sh scripts/install_debian_packages.sh` installs it.")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", *NO_OTHER_HOSTS])
        context = browser.new_context(timezone_id="Asia/Kolkata")  # far from UTC, which the console uses
        context.set_default_timeout(PATIENCE_MS)
        yield context
        browser.close()


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    return Catalog(tmp_path_factory.mktemp("console"))


@pytest.fixture(scope="package")
def gateway(chromium, served):
    with Gateway(served.location) as running:
        yield running


@pytest.fixture(scope="package")
def guarded_catalog(tmp_path_factory):
    return Catalog(tmp_path_factory.mktemp("guarded"))


@pytest.fixture(scope="package")
def guarded_gateway(chromium, guarded_catalog):
    tokens = ["--token", "the-token-that-writes", "--read-token", "the-token-that-reads"]
    with Gateway(guarded_catalog.location, *tokens) as running:
        yield running


@pytest.fixture
def new_table(served):
    """Creates tables that are this test's alone."""
    return lambda columns, **layout: served.create_table(f"own.t{next(_numbers)}", columns, **layout)


@pytest.fixture(scope="package")
def tab(chromium):
    """Shared, because a new tab is a new process."""
    return chromium.new_page()


@pytest.fixture
def console(tab, gateway):
    with watched(tab, gateway.url) as opened:
        yield opened


@pytest.fixture
def guarded_console(tab, guarded_gateway):
    with watched(tab, guarded_gateway.url) as opened:
        opened.expected_failures.add(401)
        yield opened
