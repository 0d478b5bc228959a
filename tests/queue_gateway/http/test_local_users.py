"""Without a token, a gateway serves only the user who started it."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from queue_gateway import _peers
from queue_gateway.kafka._apis import Api
from tests.queue_gateway.http.client import ORDERS, RECORDS
from tests.queue_gateway.kafka.wire import Wire, request
from tests.support.gateway import Gateway

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")

# Connects to a port as another user, sends its input, and prints the first of what comes back.
STRANGER = """
import contextlib, os, socket, sys
os.setuid(54321)
with socket.socket() as connection, contextlib.suppress(ConnectionResetError):
    connection.connect((b"127.0.0.1", int(sys.argv[1])))
    if data := sys.stdin.buffer.read():
        connection.sendall(data)
        sys.stdout.buffer.write(connection.recv(4096))
"""


def stranger(port):
    command = [sys.executable, "-c", STRANGER, str(port)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def status_for_stranger(gateway, line, header="Accept: */*"):
    answer, _ = stranger(gateway.port).communicate(f"{line} HTTP/1.0\r\n{header}\r\n\r\n".encode())
    return int(answer.split()[1])


def kafka_answers_stranger(gateway):
    frame = request(Api.API_VERSIONS, 0)
    return bool(stranger(gateway.kafka_port).communicate(len(frame).to_bytes(4) + frame)[0])


@pytest.fixture(params=["the system's way", "searching processes"])
def lookup(request, monkeypatch):
    if request.param == "searching processes":
        monkeypatch.setattr(_peers, "has_socket_diagnostics", lambda: False)
    return lambda end: asyncio.run(_peers.is_own_user(end.getsockname(), end.getpeername()))


@needs_root
def test_another_user_gets_only_the_health_check_from_a_gateway_without_tokens(catalog, orders):
    with Gateway(catalog.location, "--kafka-port", "0") as gateway:
        lines = f"GET {RECORDS}", f"DELETE {ORDERS}", "GET /metrics", "GET /healthz"

        assert [status_for_stranger(gateway, line) for line in lines] == [403, 403, 403, 200]
        assert not kafka_answers_stranger(gateway)
        with closing(Wire(gateway.kafka_port)) as wire:
            assert wire.ask(Api.METADATA, topics=None).topics[0].name == "orders"
    assert "only the user who started it" in gateway.log


def test_a_check_of_the_kafka_port_is_not_logged_as_another_user(catalog):
    with Gateway(catalog.location, "--kafka-port", "0") as gateway:
        for _ in range(20):
            socket.create_connection(("127.0.0.1", gateway.kafka_port)).close()
        with closing(Wire(gateway.kafka_port)) as wire:
            wire.ask(Api.METADATA, topics=None)
    assert "only the user who started it" not in gateway.log


@needs_root
def test_another_user_with_a_token_is_served(catalog, orders):
    with Gateway(catalog.location, "--kafka-port", "0", "--token", "secret") as gateway:
        assert status_for_stranger(gateway, f"GET {RECORDS}", "Authorization: Bearer secret") == 200
        assert kafka_answers_stranger(gateway)


@needs_root
def test_another_users_connection_is_not_ours_even_once_it_is_closed(lookup):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        child = stranger(listener.getsockname()[1])
        with listener.accept()[0] as end:
            assert not lookup(end)
            child.communicate()
            assert not lookup(end)


@pytest.mark.parametrize(
    ("host", "reached_as"), [("127.0.0.1",) * 2, ("127.0.0.1", "::ffff:127.0.0.1"), ("::1",) * 2]
)
def test_our_own_connection_is_ours_over_either_version_of_ip(lookup, host, reached_as):
    try:
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        client = socket.create_connection((reached_as, listener.getsockname()[1]))
    except OSError:
        if ":" not in reached_as:
            raise
        pytest.skip("this machine has no IPv6")
    with listener, client, listener.accept()[0] as end:
        assert lookup(end)
