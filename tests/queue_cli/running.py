"""Three ways to run `qtab`: in this process, as a process of its own, and on a terminal."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
import time
from contextlib import ExitStack, suppress

from typer.testing import CliRunner

from queue_cli._app import app

PATIENCE_SECONDS = 120
_STYLE = re.compile(r"\x1b\[[0-9;]*m")


def objects_in(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def unstyled(screen):
    return _STYLE.sub("", screen)


class Qtab:
    def __init__(self, warehouse):
        self.environment = {"QTAB_WAREHOUSE": str(warehouse), "TERM": "xterm", "PYTHONUTF8": "1"}
        self.cleanup = ExitStack()

    def run(self, *arguments, input=None):
        arguments = list(map(str, arguments))
        return CliRunner().invoke(app, arguments, input=input, env=self.environment, catch_exceptions=False)

    def __call__(self, *arguments, input=None):
        """The objects printed by a command that must succeed."""
        result = self.run(*arguments, input=input)
        assert result.exit_code == 0, result.stderr
        return objects_in(result.stdout)

    def error(self, *arguments, input=None):
        """The one line printed by a command that must fail."""
        result = self.run(*arguments, input=input)
        assert (result.exit_code, result.stdout) == (1, "")
        (message,) = result.stderr.splitlines()
        return message

    def start(self, *arguments, **streams):
        inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        process = self.cleanup.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", "queue_cli", *map(str, arguments)],
                env=inherited | self.environment,
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams,
                encoding="utf-8",
            )
        )
        self.cleanup.callback(process.kill)
        return process

    def on_terminal(self, *arguments, typed="", status=0, width=80):
        """All that the command sends to a terminal."""
        ours, theirs = pty.openpty()
        self.cleanup.callback(os.close, ours)
        termios.tcsetwinsize(theirs, (24, width))
        process = self.start(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        os.write(ours, typed.encode())
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error
            while chunk := os.read(ours, 65536):
                screen += chunk
        assert process.wait(PATIENCE_SECONDS) == status, screen
        return screen.decode().replace("\r\n", "\n")


def finish(process):
    """The exit status and the rest of stdout and stderr, without closing stdin."""
    output = "" if process.stdout is None or process.stdout.closed else process.stdout.read()
    return process.wait(PATIENCE_SECONDS), output, process.stderr.read()


def feed(process, text):
    process.stdin.write(text)
    process.stdin.flush()
