"""`old` is a user of release 0.1.0, from git, and `new` is one of today's code. They share a warehouse."""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from queue_tables import Catalog
from tests.compatibility import user

RELEASE = "36091d8"
ROOT = Path(__file__).parents[2]


class ReleasedUser:
    """A `User` in a process that has the released code."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *arguments, **keywords):
        pickle.dump((method, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()
        reply = pickle.load(self._process.stdout)
        if isinstance(reply, Exception):
            raise reply
        return reply


@pytest.fixture(scope="module")
def release_folder(tmp_path_factory):
    """The package is pure Python, so its files are its installation."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"This needs a clone with commit {RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture(scope="module")
def released(release_folder):
    with subprocess.Popen(
        [sys.executable, "-P", user.__file__],
        env=os.environ | {"PYTHONPATH": str(release_folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        released = ReleasedUser(process)
        assert released.code_folder() == str(release_folder / "queue_tables")
        yield released


@pytest.fixture
def old(released, tmp_path):
    released.open(tmp_path)
    return released


@pytest.fixture
def new(tmp_path):
    new = user.User()
    new.open(tmp_path)
    yield new
    for name in Catalog(tmp_path).tables():
        new.call(name, "verify")
