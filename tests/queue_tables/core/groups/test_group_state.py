import random
from collections import Counter
from itertools import combinations

import pytest

from queue_tables.core.groups.group_state import GroupState, Member


def group_histories(seed, *, with_fixed):
    """Pairs of positions, before and after some members have come or gone."""
    chance = random.Random(seed)
    buckets, position = chance.randint(1, 24), GroupState()
    for step in range(40):
        members = {name: one for name, one in position.members.items() if chance.random() > 0.2}
        for index in range(chance.randint(0, 2)):
            is_fixed = with_fixed and chance.random() < 0.3
            fixed = tuple(chance.sample(range(buckets), min(2, buckets))) if is_fixed else None
            members[f"{chance.random()}-{step}-{index}"] = Member(1, 1000, fixed)
        before, position = position, position.regrouped(members, buckets)
        yield buckets, before, position


def most_that_can_stay(before, names, buckets):
    held, (each, extra) = Counter(before.values()), divmod(buckets, len(names))
    return max(
        sum(min(held[name], each + (name in larger)) for name in names)
        for larger in combinations(names, extra)
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_is_even_and_no_even_plan_moves_fewer_buckets(seed):
    for buckets, before, after in group_histories(seed, with_fixed=False):
        if after.members:
            sizes = [list(after.plan.values()).count(name) for name in after.members]
            assert (sum(sizes), sorted(after.plan)) == (buckets, list(range(buckets)))
            assert max(sizes) - min(sizes) <= 1
            stayed = sum(before.plan.get(bucket) == name for bucket, name in after.plan.items())
            assert stayed == most_that_can_stay(before.plan, list(after.members), buckets)


@pytest.mark.parametrize("seed", range(10))
def test_fixed_buckets_go_to_who_asks_and_a_lease_passes_only_from_a_member_that_has_gone(seed):
    for _, before, after in group_histories(seed, with_fixed=True):
        asked = {bucket for member in after.members.values() for bucket in member.fixed_buckets or ()}
        for bucket, name in after.plan.items():
            fixed = after.members[name].fixed_buckets
            assert bucket in fixed if bucket in asked else fixed is None
        assert asked <= after.plan.keys() <= after.leases.keys()
        for bucket, lease in after.leases.items():
            earlier = before.leases.get(bucket)
            assert (
                lease == earlier
                if earlier and earlier.member in after.members
                else lease.epoch > before.epoch
            )
        assert GroupState.decode(after.encode(), "position") == after
