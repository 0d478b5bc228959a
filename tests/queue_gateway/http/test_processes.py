"""`qtab serve` as a real process."""

import asyncio
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import suppress

import aiohttp
import pytest
from typer.testing import CliRunner

from queue_cli._app import app
from tests.producers.faults import until
from tests.queue_gateway.http.client import RECORDS, connected, ids_in, post_head, rows, stored_ids
from tests.support.gateway import Gateway


async def test_killing_one_of_two_servers_loses_and_repeats_nothing(catalog, orders):
    answers = {}

    async def produce(first, servers):
        for number in range(first, first + 15):
            for api in servers:
                with suppress(aiohttp.ClientError):
                    answers[number] = await api.post(RECORDS, rows(number), {"Idempotency-Key": str(number)})
                    break

    with Gateway(catalog.location) as doomed, Gateway(catalog.location) as survivor:
        async with connected(doomed.url) as one, connected(survivor.url) as other:
            producers = asyncio.gather(
                *[produce(15 * n, [one, other] if n % 4 else [other]) for n in range(20)]
            )
            await until(lambda: len(answers) > 60)
            doomed.kill()
            await producers

    assert doomed.url.startswith("http://127.0.0.1:")
    assert stored_ids(orders) == sorted(range(300), key=lambda number: answers[number]["offsets"])
    orders.verify()


async def test_sigterm_finishes_uploads_ends_followers_and_takes_nothing_new(catalog, orders):
    body = b'{"id": 1}'
    with Gateway(catalog.location) as gateway:
        async with connected(gateway.url) as api, api.events() as events:
            await events.next()
            head = post_head(len(body)).replace(b"Host", b"Expect: 100-continue\r\nHost")
            async with api.socket(head) as (reader, writer):
                await reader.readuntil(b"Continue\r\n\r\n")
                poll = asyncio.create_task(api.get(RECORDS, timeout=60, consumer_id="waiting"))
                await until(lambda: len(orders.consumers()))

                gateway.process.send_signal(signal.SIGTERM)

                assert (await events.next(), ids_in(await poll)) == (None, [])
                with suppress(aiohttp.ClientError):
                    assert (await api.post(RECORDS, rows(2))).status == 503
                writer.write(body)
                assert b'"offsets":[0]' in await reader.read()
        assert (await asyncio.to_thread(gateway.wait), stored_ids(orders)) == (0, [1])
        assert len(gateway.log.splitlines()) == 2, gateway.log


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_tls_with_tokens_from_the_environment_and_a_file(catalog, orders, tmp_path):
    certificate, key, tokens = (tmp_path / name for name in ("cert.pem", "key.pem", "tokens"))
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [*request.split(), "-keyout", key, "-out", certificate]
    await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True)
    tokens.write_bytes("# dashboards\r\nreader\r\n\r\n".encode("utf-8-sig"))
    flags = "--tls-cert", certificate, "--tls-key", key, "--read-token-file", tokens
    trusting = ssl.create_default_context(cafile=certificate)

    with Gateway(catalog.location, *flags, environment={"QTAB_TOKEN": "old new"}) as gateway:
        async with connected(gateway.url) as api:
            replies = [
                await api.request(
                    "POST", RECORDS, json=rows(1), headers={"Authorization": f"Bearer {token}"}, ssl=trusting
                )
                for token in ("old", "new", "reader", "dashboards")
            ]

    assert gateway.url.startswith("https://")
    assert [reply.status for reply in replies] == [200, 200, 403, 401]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--token", ""], "printable ASCII"),
        (["--token-file", "empty"], "has no token"),
        (["--token-file", "missing"], "cannot be read"),
        (["--tls-cert", "empty"], "PEM"),
        (["--tls-key", "empty"], "needs --tls-cert"),
        (["--max-body-size", "big"], "such as 16mb"),
        (["--no-create-topics"], "need --kafka-port"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_listens(tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()

    result = CliRunner().invoke(app, ["serve", "--port", "0", *flags])

    assert (result.exit_code, words in result.stderr) == (1, True)


async def test_a_port_that_is_taken_is_named(api, catalog):
    gateway = Gateway(catalog.location)
    gateway.port = api.server.port

    with pytest.raises(ChildProcessError, match="Choose another port"):
        await asyncio.to_thread(gateway.start)


def test_other_commands_do_not_import_the_server():
    program = "import sys, queue_cli._app; print({'aiohttp', 'queue_gateway'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
