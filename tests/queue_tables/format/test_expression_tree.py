"""Filters rest on the way in which pyarrow pickles an expression. These tests fail if an upgrade changes it."""

import pyarrow as pa
import pytest
from pyarrow.compute import field

from queue_tables import UnsupportedFeatureError
from queue_tables.format.expression_tree import (
    FunctionCall,
    Literal,
    Reference,
    parse_expression,
    understands_pyarrow,
)


def test_the_installed_pyarrow_pickles_expressions_as_we_expect():
    tree, columns = parse_expression(
        (field("id") >= 5) & field("s", "a").is_valid() & field("x").is_null(True)
    )

    compared, valid, null = tree.arguments
    assert (tree.function, columns) == ("and_kleene", {"id", "s", "x"})
    assert compared == FunctionCall("greater_equal", [Reference(("id",)), Literal(pa.scalar(5))])
    assert valid == FunctionCall("is_valid", [Reference(("s", "a"))])
    assert (null.function, null.options["nan_is_null"].as_py()) == ("is_null", True)


@pytest.mark.parametrize(
    "pickled", [b"no IPC file", (field("other") > 1).__reduce__()[1][0]], ids=["form", "meaning"]
)
def test_a_pyarrow_that_pickles_them_otherwise_is_named_in_the_error(monkeypatch, request, pickled):
    open_file = pa.ipc.open_file
    monkeypatch.setattr(pa.ipc, "open_file", lambda _: open_file(pickled))
    understands_pyarrow.cache_clear()
    request.addfinalizer(understands_pyarrow.cache_clear)

    with pytest.raises(UnsupportedFeatureError, match=f"cannot be used with pyarrow {pa.__version__}"):
        parse_expression(field("id") > 5)
