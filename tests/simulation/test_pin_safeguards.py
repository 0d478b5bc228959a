"""With a safeguard of bounded pins or kept changes taken out, the checker finds a broken promise."""

from functools import partial

from queue_tables.core.groups import lapsing
from queue_tables.keyed import keeping
from tests.simulation.kinds import KeyedKind
from tests.simulation.searching import (
    EVERYWHERE,
    EXPIRER,
    MEMBER,
    PRODUCER,
    assert_some_seed_breaks,
    table_with,
)
from tests.simulation.worlds.one_table import OneTable

ROLES = [PRODUCER, PRODUCER, EXPIRER, MEMBER]


def test_without_the_bound_a_pin_lapses_too_soon(monkeypatch):
    monkeypatch.setattr(lapsing, "is_past_bound", lambda store, pinned_id: True)
    world = table_with({"queue.max-pinned-snapshots": 10_000})

    assert_some_seed_breaks("A pin lapses only past its bound", EVERYWHERE, roles=ROLES, world=world)


def test_when_kept_changes_go_by_their_age_alone_a_lapsed_id_loses_some(monkeypatch):
    monkeypatch.setattr(keeping, "read_consumer_pins", lambda store: [])
    kind = KeyedKind({"queue.change-retention-time": "0 ms"}, ["+I"])
    world = partial(OneTable, kinds=[kind], options={"queue.max-pinned-snapshots": 1}, is_old=False)

    assert_some_seed_breaks("An ID's rows are never gone", EVERYWHERE, roles=ROLES, world=world)
