"""`python -m scripts.interface docs` writes docs/reference/. `record` adds what is new to the record."""

import argparse
import sys

from scripts.interface import record
from scripts.interface.pages import REFERENCE, pages

parser = argparse.ArgumentParser(prog="python -m scripts.interface", description=__doc__)
parser.add_argument("what", choices=["docs", "record"])
if parser.parse_args().what == "docs":
    REFERENCE.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, "utf-8")
else:
    try:
        record.update(record.RECORD, record.current_facts())
    except record.IncompatibleError as error:
        sys.exit(str(error))
