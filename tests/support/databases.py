"""The `mysql`, `postgres` and `mongodb` fixtures: real servers on loopback that call nobody."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pymongo
import pymysql
import pytest

from tests.support import TOOLS

HOST = "127.0.0.1"
USER = "mirror"
PASSWORD = "s3cret/p@ss:word"
_NOBODY = 65534
_START_SECONDS = 120


class Server:
    """`options` are added to the server's command line."""

    package = scheme = ""
    stop_signal = signal.SIGKILL
    not_ready = ()

    def __init__(self, folder, options):
        self._options, self.environment = options, {}
        self.folder, self.programs = folder, TOOLS / "databases" / self.package / "bin"
        with socket.create_server((HOST, 0)) as listener:
            self.port = listener.getsockname()[1]
        self._process = None

    def url(self, database, user=USER):
        return f"{self.scheme}://{user}@{HOST}:{self.port}/{database}"

    def start(self):
        self._process = self._spawn(*self._command(), *self._options)
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with suppress(*self.not_ready):
                return self._probe()
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"{self.package} did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.05)

    def stop(self):
        if self._process is not None:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    def signal(self, number):
        self._process.send_signal(number)

    def restart(self, *options):
        self.stop()
        self._options = options
        self.start()

    def _spawn(self, program, *arguments):
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                [self.programs / program, *map(str, arguments)],
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={"HOME": str(self.folder), "PATH": os.defpath, **self.environment},
                **self._identity(),
            )

    def _run(self, *command):
        if self._spawn(*command).wait():
            raise ChildProcessError(f"{command[0]} failed:\n{(self.folder / 'log').read_text()}")

    def _identity(self):
        return {}


class MySql(Server):
    package, scheme = "mysql-server", "mysql"
    not_ready = (pymysql.OperationalError,)

    def set_up(self):
        self._run(*self._command(), "--initialize-insecure")
        self.start()
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE USER {USER} IDENTIFIED BY %s", [PASSWORD])
            cursor.execute(f"GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {USER}")

    def connect(self, database=None):
        return pymysql.connect(
            unix_socket=str(self.folder / "socket"),
            user="root",
            database=database,
            autocommit=True,
            local_infile=True,
        )

    def _probe(self):
        self.connect().close()

    def _command(self):
        return [
            *(
                "mysqld",
                "--no-defaults",
                f"--datadir={self.folder / 'data'}",
                f"--socket={self.folder / 'socket'}",
            ),
            *(f"--bind-address={HOST}", f"--port={self.port}", "--loose-mysqlx=OFF", "--skip-name-resolve"),
            *("--binlog-row-metadata=FULL", "--performance-schema=OFF", "--innodb-buffer-pool-size=32M"),
            *("--innodb-redo-log-capacity=8M", "--innodb-doublewrite=OFF", "--innodb-flush-method=nosync"),
            *("--sync-binlog=0", "--innodb-use-native-aio=OFF", "--secure-file-priv=NULL"),
            *(["--user=root"] if os.geteuid() == 0 else []),
        ]


class Postgres(Server):
    package = scheme = "postgresql"
    stop_signal = signal.SIGQUIT
    not_ready = (psycopg.OperationalError,)

    def set_up(self):
        if os.geteuid() == 0:
            self._lend_programs()
        data = self.folder / "data"
        self._run(
            "initdb", "-D", data, "-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync", "-A", "trust"
        )
        (data / "pg_hba.conf").write_text(
            f"host all admin {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        )
        self.start()
        with self.connect() as connection:
            connection.execute(f"CREATE ROLE {USER} LOGIN REPLICATION PASSWORD '{PASSWORD}'")

    def connect(self, database="postgres"):
        return psycopg.connect(host=HOST, port=self.port, user="admin", dbname=database, autocommit=True)

    def _probe(self):
        self.connect().close()

    def _command(self):
        return [
            *("postgres", "-D", self.folder / "data", "-h", HOST, "-p", self.port, "-k", "", "--fsync=off"),
            *("--wal_level=logical", "--shared_buffers=16MB", "--max_replication_slots=64", "--jit=off"),
        ]

    def _identity(self):
        """PostgreSQL refuses to run as root."""
        return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}

    def _lend_programs(self):
        os.chown(self.folder, _NOBODY, _NOBODY)
        if not all(parent.stat().st_mode & 0o001 for parent in self.programs.parents):  # as under /root
            self.programs = (
                shutil.copytree(self.programs.parent, self.folder / "programs", symlinks=True) / "bin"
            )


class MongoDb(Server):
    package = scheme = "mongodb"
    not_ready = (ConnectionError,)
    replica_set = ("--replSet", "rs0")

    def set_up(self):
        (self.folder / "data").mkdir()
        self.start()
        with self.connect() as client:
            client.admin.command(
                "replSetInitiate", {"_id": "rs0", "members": [{"_id": 0, "host": f"{HOST}:{self.port}"}]}
            )
            deadline = time.monotonic() + _START_SECONDS
            while not client.admin.command("hello")["isWritablePrimary"]:
                assert time.monotonic() < deadline, "MongoDB did not elect itself"
                time.sleep(0.05)
            client.admin.command("createUser", USER, pwd=PASSWORD, roles=["readAnyDatabase"])

    def url(self, database, user=USER):
        return f"{super().url(database, user)}?authSource=admin"

    def connect(self):
        return pymongo.MongoClient(
            HOST, self.port, directConnection=True, tz_aware=True, serverSelectionTimeoutMS=5000
        )

    def _probe(self):
        socket.create_connection((HOST, self.port)).close()

    def _command(self):
        return [
            *(
                "mongod",
                "--dbpath",
                self.folder / "data",
                "--bind_ip",
                HOST,
                "--port",
                self.port,
                "--nounixsocket",
            ),
            *(*self.replica_set, "--wiredTigerCacheSizeGB", "0.25", "--oplogSize", "64", "--quiet"),
            *(
                "--setParameter",
                "diagnosticDataCollectionEnabled=false",
                "--setParameter",
                "enableTestCommands=1",
            ),
        ]


@contextmanager
def running(kind, *options):
    if not (TOOLS / "databases" / kind.package / "bin").exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(
            f"{kind.package} is not installed. Put micromamba on PATH, and `make test-full` will install it."
        )
    # Not under pytest's folder, which only its owner may enter and whose paths are too long for a socket.
    with tempfile.TemporaryDirectory(prefix=f"{kind.package}-", dir=_memory_folder()) as folder:
        server = kind(Path(folder), options)
        try:
            server.set_up()
            yield server
        finally:
            server.stop()


def _memory_folder():
    """The servers set aside hundreds of megabytes, which a disk takes seconds to write and to delete."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**31 else None


def new_name():
    return f"db_{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def mysql():
    with running(MySql) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with running(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def mongodb():
    with running(MongoDb) as server:
        yield server
