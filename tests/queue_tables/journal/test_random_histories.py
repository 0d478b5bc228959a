"""Random entries, cuts and barriers by several processes, against a list of what each commit left."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from queue_tables.core.commit import cuts
from queue_tables.times import to_datetime
from tests.queue_tables.harness import consumed, numbers
from tests.queue_tables.journal.helpers import NEVER_DUE, Appender, RefusingDisk, reopened

START = datetime(2020, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.full) for n in range(3, 30))])
async def test_the_present_and_every_past_commit_match_the_model(catalog, clock, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(cuts, "MAX_ENTRIES", rng.choice([2, 5, 1000]))
    columns = {"n": int, "p": int, "at": datetime}
    table = catalog.create_table(
        "t", columns, partition_by="p", buckets=2, bucket_key="n", event_time="at", options=NEVER_DUE
    )
    writers = [Appender(table), Appender(table)]
    handles = [table, *(one.table for one in writers)]
    readers = [*handles, reopened(table, RefusingDisk())]
    model, past, places, count = [], {}, {}, 0

    def new_rows():
        nonlocal count
        first, count = count, count + rng.randint(1, 4)
        model.extend(range(first, count))
        return [{"n": n, "p": n % 2, "at": START + timedelta(hours=n)} for n in range(first, count)]

    for step in range(40):
        one, action = rng.choice(handles), rng.choice("aaaaaaaawtcmrrsjo") if step else "a"
        if action == "a":
            rng.choice(writers).append(new_rows())
        elif action == "w":
            one.write(new_rows())
        elif action == "o":
            model.clear()
            one.write(new_rows(), overwrite=True)
        elif action == "t":
            one.create_tag(f"t{step}")
        elif action == "c":
            one.add_column(f"c{step}", str)
        elif action == "m":
            one.compact(full=True)
        elif action == "r":
            one.rollback(time := rng.choice(list(past)))
            model[:] = past[time]
        elif action == "s":
            one.rescale(rng.randint(1, 3))
        else:
            one.set_options({"queue.journal": rng.random() < 0.7})
        clock.advance(seconds=5)
        past[to_datetime(clock.now_ms())] = list(model)
        clock.advance(seconds=5)

        time = rng.choice(list(past))
        assert sorted(numbers(rng.choice(readers))) == model, (step, action)
        assert sorted(numbers(rng.choice(readers), timestamp=time)) == past[time], (step, action)
        if rng.random() < 0.2:
            records = await consumed(rng.choice([table, readers[-1]]))
            assert sorted(n for *_, n in records) == model
            assert all(places.setdefault((n % 2, bucket, offset), n) == n for bucket, offset, n in records)

    table.verify()
    table.compact(full=True)
    assert {time: sorted(numbers(readers[-1], timestamp=time)) for time in past} == past
    table.expire_snapshots(retain=1)
    assert (table.remove_orphans(0), sorted(numbers(reopened(table)))) == (0, model)
    table.verify()
