"""The rules of docs/design.md and docs/testing.md that no linter checks."""

import ast
import re
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
STORE_PARTS = {"files", "kind", "latest", "manifests", "schemas", "snapshots", "state", "storage"}


@cache
def nodes_in(*folders):
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return [
        (f"{path.relative_to(ROOT)}:{node.lineno}", node)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef | ast.Attribute | ast.Call)
    ]


def classes():
    return [(place, node) for place, node in nodes_in(*PACKAGES) if isinstance(node, ast.ClassDef)]


def test_every_class_says_what_it_is():
    assert [place for place, node in classes() if not ast.get_docstring(node)] == []


def test_a_name_stands_for_one_class():
    counts = Counter(node.name.lstrip("_") for _, node in classes())

    assert [name for name, count in counts.items() if count > 1] == []


def test_other_packages_do_not_reach_into_a_table_store():
    reaching = [
        place
        for place, node in nodes_in(*PACKAGES)
        if isinstance(node, ast.Attribute)
        and node.attr in STORE_PARTS
        and not place.startswith("queue_tables/")
        and re.search(r"(\b_?store|store_of\(.*\))$", ast.unparse(node.value))
    ]

    assert reaching == []


def test_no_test_patches_a_private_name():
    patching = [
        place
        for place, node in nodes_in("tests", "benchmarks")
        if isinstance(node, ast.Call)
        and re.search(r"\b(setattr|patch|patch\.object)$", ast.unparse(node.func))
        and any(re.search(r"['.]_[A-Za-z]\w*'$", ast.unparse(name)) for name in node.args[:2])
    ]

    assert patching == []


def test_every_module_that_the_design_names_exists():
    modules = [str(path) for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/design.md").read_text())

    assert named
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in modules)] == []
