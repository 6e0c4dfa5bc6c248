"""The order of groups under merges, against a search of the whole graph."""

import random

import pytest

from opweld.schedule.fuse import ordering


def descendants(member):
    found, pending = set(), list(member.children)
    while pending:
        if (child := pending.pop()) not in found:
            found.add(child)
            pending += child.children
    return found


@pytest.mark.parametrize("spacing", [2, 1 << 256])
@pytest.mark.parametrize("seed", range(5))
def test_random_merges_and_links_keep_a_valid_order(seed, spacing, monkeypatch):
    monkeypatch.setattr(ordering, "_SPACING", spacing)
    draw, members = random.Random(seed), [ordering.Ranked() for _ in range(60)]
    for _ in range(70):
        parent, child = (members[at] for at in sorted(draw.sample(range(60), 2)))
        parent.children[child] = child.parents[parent] = None
    order = ordering.Ordering(members)
    order.renumber()
    while len(members) > 3:
        a, b = draw.sample(members, 2)
        assert order.follows(b, a) == (b in descendants(a))
        is_apart = any(y in descendants(z) for x, y in ((a, b), (b, a)) for z in x.children)
        assert order.has_between(a, b) == is_apart
        if draw.random() < 0.3 and not order.follows(a, b):
            order.link(a, b)
        elif not is_apart:
            members.remove(b)
            order.merge(a, b)
        assert all(parent.rank < x.rank for x in members for parent in x.parents)
