from pathlib import Path

import queue_tables


def test_the_command_the_package_and_the_changelog_have_one_version(qtab):
    result = qtab.run("--version")

    assert (result.exit_code, result.stdout) == (0, f"qtab {queue_tables.__version__}\n")
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert changelog.split("\n## ")[1].startswith(queue_tables.__version__ + "\n")
