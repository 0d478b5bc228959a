"""Someone who keeps moving a consumer ID back to the start, so that its claim races with clean-up."""

from contextlib import suppress

from queue_tables.core.groups.member import GroupMember
from queue_tables.errors import NotFoundError
from queue_tables.table import store_of

_CONSUMER_ID = "rewound"


def rewind(world, process):
    """It retires after a whole round, as one that is cut short may leave the ID on rows that are gone."""
    table, check = world.open(process, world.source), world.source.group(_CONSUMER_ID)
    while True:
        check.release()
        if process.random.random() < 0.5:
            table.reset_consumer(_CONSUMER_ID, "latest", force=True)
            world.think(process)
            table.reset_consumer(_CONSUMER_ID, "earliest", force=True)
        else:
            with suppress(NotFoundError):
                table.delete_consumer(_CONSUMER_ID, force=True)
            process.sleep(process.random.uniform(0, 1))
            GroupMember(store_of(table), _CONSUMER_ID, 1, None, 30).join("earliest", "snapshot")
        check.joined()
        world.note("consumer ID rewound")
        process.sleep(process.random.uniform(0, 1))
        if world.is_calm:
            world.retire(process)
            return
