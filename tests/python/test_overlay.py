"""A call's temporaries share bytes, but only with those that are never live at the same time."""

import itertools
import random

import pytest

from fp8rt._overlay import overlay


@pytest.mark.parametrize("seed", range(4))
def test_no_two_live_temporaries_meet(seed):
    draw = random.Random(seed)
    for _ in range(100):
        sizes = [draw.choice([0, 1, 256, draw.randrange(5000)]) for _ in range(draw.randrange(10))]
        lives = [range(at := draw.randrange(6), at + draw.randint(1, 3)) for _ in sizes]
        offsets, total = overlay(sizes, lives)
        parts = list(zip(offsets, sizes, lives, strict=True))
        assert all(offset % 256 == 0 and offset + size <= total for offset, size, _ in parts)
        for (a, a_size, a_life), (b, b_size, b_life) in itertools.combinations(parts, 2):
            assert set(a_life).isdisjoint(b_life) or max(a, b) >= min(a + a_size, b + b_size)


def test_a_chain_takes_the_room_of_two_links():
    assert overlay([1024] * 6, [range(at, at + 2) for at in range(6)])[1] == 2048
