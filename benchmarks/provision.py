"""Find or install what a system runs on. What cannot be had is reported, and stops nothing else."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from zipfile import ZipFile

from benchmarks.systems import DELTA, JAVA_PAIMON, KAFKA, KAFKA_SYNCING, NATS, PAIMON_RUST, PYPAIMON, REDIS
from benchmarks.systems.kafka_broker import start_warm_broker
from benchmarks.workloads import MINIO, SPARK
from tests.support import TOOLS
from tests.support.minio import MINIO_PROGRAM

_REFERENCES = TOOLS / "references"
_INSTALL_SECONDS = 300
_VERSION_FILES = {
    "kafka": "kafka/kafka-version.properties",
    "paimon": "META-INF/maven/org.apache.paimon/paimon-core/pom.properties",
}


class UnavailableError(Exception):
    """The message says how to get what is missing."""


@dataclass(frozen=True)
class Tool:
    versions: str
    python: str = sys.executable
    program: str = ""
    port: int = 0  # of a server that is already running


def provide(name: str, *, quick: bool) -> Tool:
    if name in (KAFKA, KAFKA_SYNCING):
        return _kafka(quick)
    if name == REDIS:
        return _broker("Redis", "redis-server", "redis", "hiredis")
    if name == NATS:
        return _broker("NATS", "nats-server", "nats-py")
    if name in (PAIMON_RUST, PYPAIMON):
        folders = [str(folder) for folder in _REFERENCES.glob("lib/*/site-packages")]
        versions = _package_versions(folders, "pypaimon", "pypaimon-rust", "pyarrow")
        return Tool(versions, python=str(_REFERENCES / "bin" / "python"))
    if name == MINIO:
        if not MINIO_PROGRAM.exists():
            raise UnavailableError("MinIO is not installed. Put micromamba on PATH, and run `make bench`")
        return Tool(f"MinIO {_program_version(MINIO_PROGRAM)}")
    if name == SPARK:
        return Tool(f"{_package_versions(sys.path, 'pyspark')}, {_java_version(name)}")
    if name == JAVA_PAIMON:
        return Tool(f"Java Paimon {_jar_version('paimon', 'paimon-bundle.jar')} on {_java_version(name)}")
    if name == DELTA:
        return Tool(_package_versions(sys.path, "deltalake"))
    return Tool(_package_versions(sys.path, "queue-tables", "pyarrow", "numpy"))


@cache
def _kafka(quick: bool) -> Tool:
    broker = f"Kafka {_jar_version('kafka', 'kafka-clients-*.jar')} on {_java_version('Kafka')}"
    clients = _package_versions(sys.path, "confluent-kafka", "msgspec")
    return Tool(f"{broker}, {clients}", port=start_warm_broker(quick=quick))


def _jar_version(folder: str, pattern: str) -> str:
    if not (TOOLS / folder / "ready.stamp").exists():
        raise UnavailableError(f"{TOOLS / folder} is not installed. Put mvn on PATH, and run `make bench`")
    with ZipFile(next((TOOLS / folder).glob(pattern))) as jar:
        return re.search(r"^version=(\S+)", jar.read(_VERSION_FILES[folder]).decode(), re.MULTILINE)[1]


def _java_version(needed_by: str) -> str:
    java = shutil.which("java", path=f"{home}/bin" if (home := os.environ.get("JAVA_HOME")) else None)
    if java is None:
        raise UnavailableError(f"{needed_by} needs Java. Install a JDK, and put it on PATH")
    return f"Java {_program_version(java)}"


def _broker(title: str, name: str, *clients: str) -> Tool:
    client_versions = _package_versions(sys.path, *clients)
    # Debian puts servers in /usr/sbin, which is not on a user's PATH.
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin") or _install(name)
    if program is None:
        raise UnavailableError(f"{name} could not be installed. Put it on PATH, or {_INSTALLERS[name][1]}")
    return Tool(f"{title} server {_program_version(program)}, {client_versions}", program=program)


@cache
def _install(name: str) -> str | None:
    """Installs into a folder of our own, which needs no root and starts no service."""
    prefix = TOOLS / name
    stamp = prefix / "ready.stamp"
    if not stamp.exists():
        print(f"Installing {name} into {prefix}", file=sys.stderr)
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            _INSTALLERS[name][0](prefix)
        except (OSError, subprocess.SubprocessError):
            return None
        stamp.touch()
    return str(next(prefix.glob(f"**/*bin/{name}")))


def _install_redis(prefix: Path) -> None:
    command = [
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        "--root-prefix",
        TOOLS / "mamba",
        "--prefix",
        prefix,
    ]
    _run([*command, "--override-channels", "--channel", "conda-forge", "redis-server=7"], TOOLS)


def _install_nats(prefix: Path) -> None:
    """conda-forge has no NATS. Debian's package is one program, which runs wherever it is unpacked."""
    prefix.mkdir(parents=True)
    _run(["apt-get", "download", "-qq", "nats-server"], prefix)
    _run(["dpkg-deb", "--extract", *prefix.glob("*.deb"), prefix], prefix)


_INSTALLERS = {
    "redis-server": (_install_redis, "put micromamba on PATH"),
    "nats-server": (_install_nats, "on Debian or Ubuntu, run `apt-get update`"),
}


def _run(command: list[str | Path], folder: Path) -> None:
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True, timeout=_INSTALL_SECONDS)


def _package_versions(folders: list[str], *names: str) -> str:
    found = {name: next(iter(distributions(name=name, path=folders)), None) for name in names}
    if absent := [name for name, package in found.items() if package is None]:
        raise UnavailableError(f"{absent[0]} is not installed. Run `make bench`")
    return ", ".join(f"{name} {package.version}" for name, package in found.items())


def _program_version(program: str | Path) -> str:
    reply = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"\d{4}-\d\d-\d\d(?=T)|\d+(\.\d+)+", reply.stdout)
    return version[0] if version else "of unknown version"
