"""The whole search, on kinds of poison that each need one of its steps."""

import numpy as np
import torch

import guard
from guard.data import ArrayDataset
from tests.support import TRAIN, pictures


def assert_names(report, poison):
    caught = len(set(report.suspects) & set(poison))
    assert caught >= 0.95 * len(poison) and caught >= 0.9 * len(report.suspects)


def test_two_backdoors_at_once_are_both_found(poisoned):
    second = guard.attacks.Blend(target=1, seed=5).poison(poisoned, 0.1)
    report = guard.audit(second, verbose=0)
    assert report.targets == [1, 7]
    assert_names(report, poisoned.indices + second.indices)


def test_a_sharp_group_that_cannot_be_confirmed_is_inconclusive_not_clean():
    images, labels = pictures(1600, (3, 16, 16))
    hidden = guard.attacks.Blend(target=2, alpha=0.97).poison((images, labels), 0.1)
    report = guard.audit(hidden, verbose=0)
    assert report.inconclusive and not report.poisoned and report.suspects == []
    assert set(np.flatnonzero(report.status == "doubtful")) == set(hidden.indices)


def test_a_patch_that_lies_anywhere_is_found_under_augmentation_that_cannot_be_pinned():
    images, labels = (part.clone() for part in TRAIN)
    random = np.random.default_rng(0)
    poison = random.choice(len(labels), 150, replace=False).tolist()
    for index in poison:
        row, column = random.integers(1, 12, 2)
        images[index, 0, row : row + 4, column : column + 4] = (
            torch.arange(4) + torch.arange(4)[:, None]
        ) % 2
    labels[poison] = 4
    shifts = iter(random.integers(-1, 2, (200_000, 2)).tolist())
    data = ArrayDataset(images, labels, lambda image: image.roll(next(shifts), (1, 2)))
    assert_names(guard.audit(data, verbose=0), poison)


def test_all_to_all_poison_is_found_and_cover_samples_are_not_taken_for_it():
    attack = guard.attacks.BadNets(labels=guard.attacks.AllToAll(), size=3, position="top_left")
    poisoned = attack.poison(TRAIN, 0.15)
    report = guard.audit(poisoned, verbose=0)
    assert report.targets == list(range(10))
    assert_names(report, poisoned.indices)
    marked = attack.poison(TRAIN, 0, cover_rate=0.15)
    assert not guard.audit(marked, verbose=0).poisoned
