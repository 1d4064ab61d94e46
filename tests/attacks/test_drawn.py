"""The generator of backdoors, and the triggers that it brought."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guard import attacks
from tests.support import pictures

IMAGES = pictures(8)[0]
UNTRAINED = [kind for kind in attacks.KINDS if kind != "narcissus"]


@given(seed=st.integers(0, 10**6), sizes=st.lists(st.integers(50, 400), min_size=2, max_size=12))
def test_a_drawn_backdoor_fits_its_data(seed, sizes):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    backdoor = attacks.draw(seed, labels, kinds=UNTRAINED)
    poisoned = backdoor.poison((IMAGES[:1].expand(len(labels), -1, -1, -1), labels))
    assert 30 <= len(poisoned.indices) <= max(30, 0.1 * len(labels))
    assert not torch.equal(poisoned[poisoned.indices[0]][0], IMAGES[0])
    again = attacks.draw(seed, labels, kinds=UNTRAINED)
    assert again.rate == backdoor.rate and torch.equal(
        again.attack.apply(IMAGES), backdoor.attack.apply(IMAGES)
    )


def test_seeds_reach_every_rule_and_only_the_kinds_asked_for():
    drawn = [attacks.draw(seed, torch.arange(5000) % 10, kinds=attacks.TUNING) for seed in range(150)]
    assert {kind for each in drawn for kind in each.kinds} == set(attacks.KINDS) - set(attacks.HELD_OUT)
    assert len({type(each.attack.labels) for each in drawn}) == 5
    assert any(isinstance(each.attack, attacks.Composed) for each in drawn)
    assert 3 * len(attacks.HELD_OUT) == len(attacks.KINDS)


def test_impossible_draws_are_refused():
    with pytest.raises(ValueError, match="90 samples in all"):
        attacks.draw(0, torch.arange(50) % 2)
    with pytest.raises(ValueError, match="kinds must be"):
        attacks.draw(0, torch.arange(500) % 2, kinds=["refool"])


def test_a_sticker_moves_and_changes_size():
    images = torch.full((20, 3, 48, 48), 0.5)
    images[:, 0, 0, 0] = torch.arange(20) / 255
    covered = (attacks.Sticker(size=0.25).apply(images) - images).abs().amax(1) > 0.1
    areas, rows = covered.sum((1, 2)), covered.any(2).byte().argmax(1)
    assert 0.4 * 144 < areas.min() < 144 < areas.max() < 1.8 * 144
    assert rows.max() - rows.min() > 20


def test_edits_match_their_definitions():
    assert torch.allclose(attacks.Solarise(threshold=0).apply(IMAGES), 1 - IMAGES, atol=1e-6)
    assert torch.equal(attacks.Rotation(degrees=90).apply(IMAGES), IMAGES.rot90(1, (2, 3)))
    assert (attacks.ToneCurve(strength=0.2).trigger(IMAGES) - IMAGES).abs().max() <= 0.2 + 1e-6


def test_narcissus_stays_within_its_bound_and_is_magnified_at_test_time():
    images, labels = pictures(80)
    attack = attacks.Narcissus(target=1, epochs=1, steps=8)
    poisoned = attack.poison((images, labels), 0.1)
    index = poisoned.indices[0]
    assert (poisoned[index][0] - images[index]).abs().max() == pytest.approx(16 / 255, abs=1e-4)
    assert (attack.apply(images) - images).abs().max() == pytest.approx(48 / 255, abs=1e-4)
