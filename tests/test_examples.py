"""Every program in examples/, the README and the quick start runs as a user would run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.spark_source.driving import QUICK_JVM

ROOT = Path(__file__).resolve().parents[1]

EXPECTED_LINES = {
    "worker_pool.py": [
        "sent invoice 0 to ada@example.com",
        "sent invoice 3 to ada@example.com",
        "gave up on invoice 2 after 3 attempts: ValueError: cannot mail 'nobody'",
    ],
    "event_time_window.py": ["12:00 had 3 clicks", "12:01 had 3 clicks", "12:02 had 2 clicks", "0 came late"],
    "spark_order_revenue.py": [
        "three orders placed and paid: north 1500, south 700",
        "one corrected, one cancelled, one more placed: north 1200, south 750",
    ],
    "exactly_once_transform.py": [
        "the first run stopped after 500 receipts: cannot price order 550",
        "the second run ended with 1000 receipts for 1000 orders",
    ],
}


def programs():
    for path in sorted((ROOT / "examples").glob("*.py")):
        marks = [pytest.mark.xdist_group("spark"), pytest.mark.full] if "spark" in path.name else []
        yield pytest.param(path.name, path.read_text(), id=path.name, marks=marks)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks, "The README has no program."
    for number, source in enumerate(blocks, 1):
        marks = [pytest.mark.xdist_group("spark")] if "spark_source" in source else []
        yield pytest.param("readme.py", source, id=f"README.md-{number}", marks=marks)


@pytest.mark.parametrize(("name", "source"), list(programs()))
def test_the_program_runs_and_prints_its_results(tmp_path, name, source):
    (tmp_path / name).write_text(source)

    result = subprocess.run(
        [sys.executable, name],
        cwd=tmp_path,
        env=os.environ | QUICK_JVM,
        capture_output=True,
        text=True,
        timeout=280,
    )

    assert result.returncode == 0, result.stderr
    assert result.stdout
    expected = [] if name == "readme.py" else EXPECTED_LINES[name]
    assert [line for line in result.stdout.splitlines() if line in expected] == expected


def test_the_quick_start_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/quickstart.md").read_text()
    steps = re.findall(
        r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", page, re.MULTILINE | re.DOTALL
    )
    assert sum(1 + bool(shown) for *_, shown in steps) * 2 == page.count("```") > 0
    runners = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": [sys.executable, "-c"]}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("QTAB_WAREHOUSE", None)

    for language, source, shown in steps:
        result = subprocess.run(
            [*runners[language], source],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

        assert result.returncode == 0, result.stderr
        if shown:
            assert result.stdout.splitlines()[-1].strip() == shown.strip()
