"""A long-lived Paimon implementation that answers each line of JSON with one line of JSON.

A reply holds either `result` or `error`. An interrupted call ends the process, so that a later call
can never be handed the reply to an earlier one.
"""

import json
import subprocess
import tempfile
from pathlib import Path


class PaimonError(Exception):
    """The reference refused a command. The message is its own stack trace."""


class ReferenceProcess:
    def __init__(self, command, environment=None, object_hook=None):
        self._command, self._environment, self._object_hook = command, environment, object_hook
        self._process = self._log = None

    def call(self, command, location, **arguments):
        """Run a command on the table in the folder `location`."""
        folder = Path(location).resolve()
        database = folder.parent.name.removesuffix(".db")
        return self.request(
            command, warehouse=str(folder.parents[1]), database=database, table=folder.name, **arguments
        )

    def request(self, command, **arguments):
        """Run a command, starting the process if need be."""
        try:
            line = self._exchange(json.dumps({"command": command, **arguments}))
        except BaseException:
            self.close()
            raise
        reply = json.loads(line, object_hook=self._object_hook)
        if "error" in reply:
            raise PaimonError(reply["error"])
        return reply["result"]

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._log.close()
            self._process = self._log = None

    def _exchange(self, request):
        if self._process is None:
            self._start()
        print(request, file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return line
        self._log.seek(0)
        raise ChildProcessError(f"{self._command[0]} ended:\n{self._log.read().decode(errors='replace')}")

    def _start(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            encoding="utf-8",
        )
