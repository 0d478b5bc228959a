"""Writes that Paimon's releases merge in different ways, with the rows that we make of them."""

from typing import NamedTuple


class Case(NamedTuple):
    columns: dict
    options: dict
    commits: list
    rows: list


def create(catalog, case, **options):
    options = case.options | {"write-only": True} | options
    return catalog.create_table("t", {"id": int} | case.columns, primary_key="id", options=options)


LISTAGG = Case(
    {"text": str},
    {"merge-engine": "aggregation", "fields.text.aggregate-function": "listagg"},
    [
        [{"id": 1, "text": ""}, {"id": 2, "text": " "}, {"id": 3, "text": " "}, {"id": 4, "text": "a"}],
        [{"id": 1, "text": "a"}, {"id": 2, "text": "\t\u3000"}, {"id": 4, "text": "\xa0"}],
        [{"id": 1, "text": " "}, {"id": 1, "text": " b"}],
    ],
    [{"id": 1, "text": "a, b"}, {"id": 2, "text": None}, {"id": 3, "text": " "}, {"id": 4, "text": "a,\xa0"}],
)

_TAKEN_BACK = {"at": 1, "plain": 5, "total": 5, "most": 50, "note": "back", "_kind": "-D"}
_ADDED = {"at": 2, "plain": 10, "total": 10, "most": 10}
GROUPED = Case(
    {"at": int, "plain": int, "total": int, "most": int, "note": str},
    {
        "merge-engine": "partial-update",
        "fields.at.sequence-group": "plain,total,most",
        "fields.total.aggregate-function": "sum",
        "fields.most.aggregate-function": "max",
        "fields.most.ignore-retract": "true",
    },
    [
        [
            {"id": 1} | _TAKEN_BACK,
            {"id": 2} | _TAKEN_BACK,
            {"id": 3} | _ADDED,
            {"id": 5} | _TAKEN_BACK | {"at": None},
        ],
        [{"id": 1} | _ADDED, {"id": 2} | _TAKEN_BACK, {"id": 3} | _TAKEN_BACK, {"id": 5, "note": "new"}],
        [{"id": 2} | _ADDED, {"id": 4} | _TAKEN_BACK, {"id": 4} | _ADDED, {"id": 6} | _TAKEN_BACK],
    ],
    [
        *({"id": key, "note": None} | _ADDED | {"total": 5 if key == 3 else 10} for key in (1, 2, 3, 4)),
        dict.fromkeys(_ADDED) | {"id": 5, "note": "new"},
    ],
)

REMOVING = Case(
    {"needed": "BIGINT NOT NULL", "other": int},
    {"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"},
    [
        [{"id": key, "needed": 1, "other": 1} for key in (1, 2, 3)],
        [{"id": 1, "_kind": "-D"}, {"id": 2, "other": 1, "_kind": "-D"}],
        [{"id": 2, "needed": 2}],
    ],
    [{"id": 2, "needed": 2, "other": None}, {"id": 3, "needed": 1, "other": 1}],
)
