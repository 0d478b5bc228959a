"""HTTP positions in a table that forgets its empty partitions."""

import pytest

from tests.queue_gateway.http.client import ORDERS, RECORDS, ids_in

OLD, OTHER, FUTURE = "2001-01-01", "2001-01-02", "2999-01-01"
GONE = "OffsetGoneError"


@pytest.fixture(params=[None, ["day", "id"]], ids=["append", "keyed"])
def orders(catalog, request):
    kept = {"queue.change-retention-time": "0 ms"} if request.param else {}
    options = {"write-only": True, "partition.expiration-time": "1 d", **kept}
    return catalog.create_table(
        "orders", {"day": str, "id": int}, partition_by="day", primary_key=request.param, options=options
    )


def write(table, day, *ids):
    table.write([{"day": day, "id": one} for one in ids])


def expire(table):
    table.maintain()
    table.expire_snapshots(retain=1)
    assert set(table.offsets()["partition"].to_pylist()) <= {f"day={FUTURE}"}


async def test_a_position_stays_short_and_gets_a_late_row_once(api, orders):
    orders.write([{"day": f"{1800 + n}-01-01", "id": n} for n in range(150)])
    long = (await api.get(RECORDS))["position"]
    expire(orders)

    short = (await api.get(RECORDS, position=long))["position"]

    assert len(short) < 120 < len(long) / 4
    write(orders, "1800-01-01", 500)
    for position in (long, short):
        page = await api.get(RECORDS, position=position)
        assert [(record["offset"], record["value"]["id"]) for record in page["records"]] == [(1, 500)]
        assert ids_in(await api.get(RECORDS, position=page["position"])) == []


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("day", [OLD, OTHER], ids=["named", "unnamed"])
async def test_a_position_that_missed_rows_is_told(api, orders, day, returns):
    write(orders, OLD, 1)
    position = (await api.get(RECORDS))["position"]
    write(orders, day, 2)
    expire(orders)
    write(orders, day if returns else FUTURE, 3)

    refused = await api.get(RECORDS, position=position)

    assert (refused["error"], day in refused["message"]) == (GONE, True)
    assert ids_in(await api.get(RECORDS)) == [3]


async def test_a_position_in_one_partition_minds_only_that_one(api, orders):
    write(orders, OLD, 1)
    mine, other = [(await api.get(RECORDS, partition=f"day={day}"))["position"] for day in (OLD, OTHER)]
    write(orders, OTHER, 2)
    expire(orders)

    mine = (await api.get(RECORDS, position=mine))["position"]
    write(orders, OLD, 3)

    assert ids_in(await api.get(RECORDS, position=mine)) == [3]
    assert (await api.get(RECORDS, position=other))["error"] == GONE


async def test_an_offset_in_a_forgotten_partition_means_what_it_did(api, orders):
    write(orders, OLD, 1, 2)
    expire(orders)

    replies = [await api.get(RECORDS, partition=f"day={OLD}", offset=offset) for offset in (1, 2, 3)]

    assert [reply.body.get("error") for reply in replies] == [GONE, None, "InvalidArgumentError"]
    write(orders, OLD, 3)
    assert ids_in(await api.get(RECORDS, position=replies[1]["position"])) == [3]


async def test_old_positions_can_be_committed_and_move_nothing_back(api, orders):
    commit = f"{ORDERS}/consumers/billing/commit"
    positions = []
    for one in (1, 2):
        write(orders, OLD, one)
        positions.append((await api.get(RECORDS))["position"])
    await api.post(commit, {"position": positions[1]})
    orders.maintain()
    await api.post(commit, {"position": positions[1]})
    expire(orders)

    for position in positions:
        assert (await api.post(commit, {"position": position}))["offsets"] == []

    write(orders, OLD, 3)
    page = await api.get(RECORDS, consumer_id="billing")
    assert ids_in(page) == [3]
    assert (await api.post(commit, {"position": page["position"]}))["offsets"] == [
        {"partition": f"day={OLD}", "bucket": 0, "offset": 3}
    ]
