"""An HTTP position in a primary-key table outlives its snapshot."""

from tests.queue_gateway.http.client import RECORDS, ids_in


async def test_a_position_goes_on_through_changes_whose_snapshots_have_expired(api, catalog):
    table = catalog.create_table("orders", {"id": int}, primary_key="id")
    table.write({"id": 0})
    page, ids = await api.get(RECORDS, start="latest"), []
    for number in range(1, 5):
        table.write({"id": number})
    table.expire_snapshots(retain=1)

    while len(ids) < 4:
        page = await api.get(RECORDS, position=page["position"])
        ids += ids_in(page)

    assert ids == [1, 2, 3, 4]
