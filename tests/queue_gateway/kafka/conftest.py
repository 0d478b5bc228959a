import logging
import ssl
import subprocess
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from queue_gateway._appender import Appender
from queue_gateway.kafka import _group
from tests.producers.faults import FaultyDisk, catalog_with
from tests.queue_gateway.kafka.clients import CLIENTS
from tests.queue_gateway.kafka.serving import Gateway
from tests.queue_gateway.kafka.wire import Wire


@pytest.fixture(autouse=True)
def no_gathering(monkeypatch):
    """A new group's pause would only make tests wait. `monkeypatch.undo()` brings it back."""
    monkeypatch.setattr(_group, "GATHERING_SECONDS", 0)


@pytest.fixture
def disk():
    return FaultyDisk()


@pytest.fixture
def catalog(tmp_path, disk):
    return catalog_with(tmp_path, disk)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(catalog, cleanup, caplog):
    """Starts gateways. An error that nothing handled in one of them fails the test."""
    yield lambda on=catalog, **settings: cleanup.enter_context(closing(Gateway(on, **settings)))
    ours = [record for record in caplog.get_records("call") if record.name.startswith("queue_tables")]
    assert [record for record in ours if record.levelno >= logging.ERROR] == []


@pytest.fixture
def gateway(serve):
    return serve()


@pytest.fixture
def connect(cleanup):
    return lambda gateway: cleanup.enter_context(closing(Wire(gateway.port)))


@pytest.fixture
def wire(connect, gateway):
    return connect(gateway)


@pytest.fixture(params=CLIENTS, ids=lambda client: client.__name__)
def client(request):
    return request.param


@pytest.fixture
def topic(catalog):
    return catalog.create_topic("t", 2)


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    path, key = (str(tmp_path_factory.mktemp("tls") / name) for name in ("certificate.pem", "key.pem"))
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", path, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key)
    return SimpleNamespace(path=path, server_context=context)


@pytest.fixture
def held_commits(disk, topic, monkeypatch):
    """Commits of rows wait until `released` is set. `submitted` counts the batches that were offered meanwhile."""
    submit = Appender.submit

    def counted_submit(*arguments):
        held.submitted += 1
        return submit(*arguments)

    with disk.hanging("create", "/journal/") as fault:
        held = SimpleNamespace(released=fault.lifted, submitted=0)
        monkeypatch.setattr(Appender, "submit", counted_submit)
        yield held
