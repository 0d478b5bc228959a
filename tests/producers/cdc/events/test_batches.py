"""However events fall into batches, the same commits are made, and the same events are refused."""

import json
from random import Random

import pytest

from producers.cdc import BadChangeError, ChangeWriter, apply_files
from queue_tables import Catalog, InvalidArgumentError
from tests.producers.cdc.events.messages import DIALECTS, debezium, stored

_BAD_TEXTS = ['{"op": "c", ', "7", '{"op": "x", "type": "x", "data": 1}']
_TRUNCATIONS = {"debezium-json": '{"op": "t"}', "canal-json": '{"type": "TRUNCATE"}', "maxwell-json": "null"}


def random_lines(chance, format, spell):
    """With message keys, tombstones, changed keys, gaps, new columns, a wider type, and bad events."""
    lines, source, name = [], {}, "pk.id" if format == "maxwell-json" else "id"
    for version in range(120):
        key, other, roll = chance.randrange(12), chance.randrange(12), chance.random()
        before, message_key = source.pop(key, None), json.dumps({name: key})
        note = chance.choice(["é", "", "__debezium_unavailable_value"])
        after = {
            "id": other if roll < 0.2 else key,
            "n": version + 0.5 if version > 80 else version,
            "note": note,
        }
        after |= {"late": version} if version > 40 else {}
        after = None if before and roll > 0.7 else after
        source |= {key: after} if after else {}
        lines.append(f"{message_key}\t{json.dumps(spell(before, after))}")
        others = [f"{message_key}\tnull", f'{{"{name}": {other}}}\tnull', "null", ""] * 3
        others += [*_BAD_TEXTS, json.dumps(spell(None, {"id": None})), _TRUNCATIONS[format]]
        lines += chance.sample(others, chance.choice([0, 0, 1]))
    return lines


@pytest.fixture
def outcome(tmp_path_factory, monkeypatch):
    """All that shows of applying a file, first when it is half written and then whole."""
    file = tmp_path_factory.mktemp("input") / "events.jsonl"
    monkeypatch.setattr("producers.cdc._events.buffer.MAX_PENDING_ROWS", 30)
    monkeypatch.setattr("producers.cdc._events.buffer.MAX_PENDING_BYTES", 9000)

    def outcome(lines, format, dead_letter, batch_messages, chunk_bytes):
        monkeypatch.setattr("producers.cdc._events.buffer.BATCH_MESSAGES", batch_messages)
        monkeypatch.setattr("producers.cdc._events.files.FILE_CHUNK_BYTES", chunk_bytes)
        catalog, said = Catalog(tmp_path_factory.mktemp("warehouse")), []
        options = {"changelog-producer": "input"}
        table = catalog.create_table("items", {"id": int}, primary_key="id", options=options)
        for count in (len(lines) // 2, len(lines)):
            file.write_text("\n".join(lines[:count]), encoding="utf-8")
            writer = ChangeWriter(catalog, "items", format, dead_letter=dead_letter, on_notice=said.append)
            try:
                apply_files(writer, file)
            except BadChangeError as error:
                said.append(str(error))
            said.append((writer.position, writer.applied.changes, writer.applied.bad_events))
        letters = catalog.table("bad").read(["_line", "_error", "_text"]).to_pylist() if dead_letter else None
        return said, table.changes(0).to_pylist(), letters

    return outcome


@pytest.mark.parametrize("dead_letter", [None, "bad"])
@pytest.mark.parametrize(("format", "spell"), DIALECTS.values(), ids=DIALECTS)
def test_batches_give_what_single_events_give(outcome, format, spell, dead_letter):
    chance = Random(f"{format}{dead_letter}")
    lines = random_lines(chance, format, spell)
    if dead_letter is None:  # the first bad event ends it, so let that come after the restart
        lines = [line for line in lines[:120] if line not in _BAD_TEXTS and '"id": null' not in line]
        lines += [*lines[:30], _BAD_TEXTS[0], *lines[:3]]

    one_by_one = outcome(lines, format, dead_letter, 1, 2**18)

    assert len(one_by_one[1]) > 20
    assert outcome(lines, format, dead_letter, 512, 2**18) == one_by_one
    assert outcome(lines, format, dead_letter, chance.randint(2, 20), chance.randint(7, 4000)) == one_by_one


def test_a_bad_message_in_a_batch_is_named_by_its_number_among_all(catalog):
    writer = ChangeWriter(catalog, "items", "debezium-json", primary_key="id", dead_letter="bad")
    texts = [json.dumps(debezium(None, {"id": key})) for key in range(4)]

    writer.add(texts[0])
    writer.add_batch([texts[1], "oops", texts[2].encode(), None], [None, None, None, b'{"id": 0}'])
    writer.commit()

    assert stored(catalog) == [{"id": 1}, {"id": 2}]
    assert catalog.table("bad").read()["_line"].to_pylist() == [3]
    with pytest.raises(InvalidArgumentError, match="as many `keys`"):
        writer.add_batch(texts, [None])
