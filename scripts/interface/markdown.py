"""Pieces of a page."""

import re


def code(text):
    return f"`{text}`"


def codes(texts):
    return ", ".join(map(code, texts))


def prose(text):
    """Outside code, Markdown would take `<name>` for a tag and `*` for emphasis."""
    parts = (text or "").split("`")
    parts[::2] = [re.sub(r"[<*]", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def one_line(text):
    return " ".join(text.split())


def table(headings, rows):
    """Nothing, if there are no rows."""
    lines = ["| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(headings)} |", "|---" * len(headings) + "|", *lines]) if lines else ""
