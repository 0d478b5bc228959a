"""The `moto_warehouse` fixture: an S3 server in Python, for the suite that runs without MinIO."""

import os
import secrets
import sys

import pytest

from tests.support.minio import HOST, S3Server, free_port, serving


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    server = S3Server(free_port(), "queue-tables", secrets.token_hex(16))
    command = [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(server.port)]
    with serving(server, command, {"PATH": os.defpath}, tmp_path_factory.mktemp("moto")):
        yield server


@pytest.fixture
def moto_warehouse(moto):
    return moto.new_warehouse()
