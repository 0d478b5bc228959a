"""Input that no sound source sends: it is refused by name, and changes no value."""

import json

import pytest

from producers.cdc import BadChangeError, ChangeWriter, SourceError, apply_files
from producers.cdc._events.framing import split_events
from producers.files import FileLoader
from queue_tables import InvalidArgumentError, UnsupportedFeatureError
from tests.producers.cdc.events.messages import apply, canal, debezium, enveloped, maxwell, stored
from tests.producers.cdc.postgres.replication import INSERT, MESSAGES, entries_of


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("DECIMAL(6, 2)", "1e-999999999"),
        ("DECIMAL(6, 2)", "1e-41"),
        ("DECIMAL(38, 1)", "34028236692093.8463463374607431768211456"),
        ("ARRAY<DECIMAL(6, 2)>", "[1e-999999999]"),
        ("ARRAY<INT>", "[1.5]"),
        ("ARRAY<STRING>", '"ab"'),
        ("MAP<STRING, INT>", '{"a": 1.5}'),
        ("ROW<a INT>", '{"b": 1}'),
        ("FLOAT", "1e300"),
    ],
)
def test_a_value_that_arrow_would_change_or_crash_on_is_refused(catalog, kind, text):
    catalog.create_table("items", {"id": int, "x": kind}, primary_key="id")

    with pytest.raises(BadChangeError, match=r"At event 1: Column 'x' .* cannot hold"):
        apply(catalog, "maxwell-json", f'{{"type": "insert", "data": {{"id": 1, "x": {text}}}}}')


def _enveloped(schema, value, name="x"):
    return enveloped(debezium(None, {"id": 2, "x": value}), {"id": {"type": "int32"}, name: schema})


@pytest.mark.parametrize(
    ("format", "event", "said"),
    [
        (
            "canal-json",
            canal(None, {"id": 2, "x": "1e999999999"}, {"id": "int", "x": "decimal(9,2)"}),
            "hold",
        ),
        ("canal-json", canal(None, {"id": 2}) | {"pkNames": [1]}, "must be a list of columns"),
        ("canal-json", canal(None, {"id": 2}) | {"type": "UPDATE", "old": [{}, {}]}, "but 2 in 'old'"),
        ("debezium-json", _enveloped({"type": "int32"}, 1, name=True), "name is not text"),
        ("debezium-json", _enveloped({"type": "array", "items": {"type": "string"}}, "ab"), "cannot hold"),
        (
            "debezium-json",
            _enveloped(
                {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"},
                {"scale": 10**9, "value": "AQ=="},
            ),
            "too many digits",
        ),
        ("maxwell-json", maxwell(None, {"id": 2, "\0": 1}), "cannot name a column"),
        ("maxwell-json", maxwell(None, {"id": 2, "\ud800": 1}), "is not JSON"),
        ("maxwell-json", maxwell(None, {"id": 2, "x": float("nan")}), "is not JSON"),
        ("maxwell-json", maxwell(None, {"id": 2, "ID": 3}), "differ only in case"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_event_is_refused_with_its_place(catalog, format, event, said):
    with pytest.raises(BadChangeError, match=f"At event 1: .*{said}"):
        apply(catalog, format, event, primary_key=() if format == "canal-json" else "id")


def test_a_column_spelled_in_two_cases_is_one_column_within_a_commit_too(catalog):
    rows = apply(catalog, "maxwell-json", maxwell(None, {"id": 1, "n": 1}), maxwell(None, {"ID": 2, "N": 2}))

    assert rows == [{"id": 1, "n": 1}, {"id": 2, "n": 2}]


@pytest.mark.parametrize(
    "text", ['{"a": 1,\n "b": 2}\n{"c": 3}', '[{"a": 1}, 12.5e3, null]', '{"a": 1}\n "b"\n']
)
def test_the_same_events_are_found_when_each_character_comes_alone(text):
    def found(pieces):
        return [one for batch in split_events(iter(pieces), None) for one in zip(*batch, strict=True)]

    assert len(found([text])) > 1
    assert found(text) == found([text])


@pytest.mark.parametrize(
    "damaged", [INSERT[:-1], INSERT[:-4], INSERT[:-1] + b"?", INSERT.replace(b"1.", b"\xff.")]
)
def test_a_damaged_replication_message_gives_no_row(damaged):
    assert sum(len(entry.changes) for entry in entries_of(MESSAGES)) == 3
    with pytest.raises(SourceError, match="cannot be read"):
        entries_of([damaged if message is INSERT else message for message in MESSAGES])


def test_a_position_from_a_newer_version_is_refused_and_its_writer_is_not_fenced(catalog, monkeypatch):
    monkeypatch.setattr("producers.cdc._apply.target_table.MARKER_VERSION", 2)
    newer = ChangeWriter(catalog, "items", "maxwell-json", primary_key="id")
    newer.add(json.dumps(maxwell(None, {"id": 1})))
    newer.commit()

    with monkeypatch.context() as older:
        older.setattr("producers.cdc._apply.target_table.MARKER_VERSION", 1)
        with pytest.raises(UnsupportedFeatureError, match="newer version"):
            ChangeWriter(catalog, "items", "maxwell-json")

    newer.add(json.dumps(maxwell(None, {"id": 2})))
    newer.commit()
    assert stored(catalog) == [{"id": 1}, {"id": 2}]


def test_arguments_that_cannot_work_are_refused(catalog, tmp_path):
    (file := tmp_path / "rows.csv").write_text("id\n1\n")
    catalog.create_table("items", {"id": int}, primary_key="id")
    with file.open("rb") as stream:
        FileLoader(catalog, "items").load(stream, producer_id="loader")

    with pytest.raises(InvalidArgumentError, match="another kind of producer"):
        ChangeWriter(catalog, "items", "maxwell-json", producer_id="loader")
    with pytest.raises(InvalidArgumentError, match="names the table being loaded"):
        ChangeWriter(catalog, "new", "maxwell-json", dead_letter="new")
    with pytest.raises(InvalidArgumentError, match="names the table being loaded"):
        ChangeWriter(catalog, "shop.new.v1", "maxwell-json", dead_letter="shop.new__v1")
    with pytest.raises(InvalidArgumentError, match="not a text encoding"):
        apply_files(ChangeWriter(catalog, "items", "maxwell-json"), file, encoding="utf-9")
