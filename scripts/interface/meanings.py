"""What each option means, which is the one thing about it that the code does not say."""

import tomllib
from pathlib import Path

_PATH = Path(__file__).with_name("meanings.toml")


def meanings(face, keys):
    """By section and option. Raises unless exactly these options are described."""
    sections = tomllib.loads(_PATH.read_text("utf-8"))[face]
    if odd := set(keys) ^ {key for section in sections.values() for key in section}:
        raise LookupError(f"These are in only one of the code and {_PATH.name}: {', '.join(sorted(odd))}")
    return sections
