"""The pages of docs/reference/."""

from pathlib import Path

from scripts.interface import FACES

REFERENCE = Path(__file__).parents[2] / "docs/reference"
_NOTICE = "<!-- Written by `make docs` from the code and scripts/interface/. Edit those. -->"


def pages():
    return {
        REFERENCE / f"{name}.md": "\n\n".join(filter(None, [_NOTICE, *face.page()])) + "\n"
        for name, face in FACES.items()
    }
