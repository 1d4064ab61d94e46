from dataclasses import replace

import pytest
import torch

from guard.attacks import BPP, SIG, Blend, CleanLabel
from guard.data import as_feed, as_tensors, crop_flip
from guard.defend.purification import Purifier, find_purifier
from guard.models.decoy import ConvDecoy
from guard.seeding import seeded
from guard.trap.context import Context
from tests.support import pictures

IMAGES, LABELS = pictures(1200, (3, 16, 16), classes=3)


def poison(attack):
    poisoned = attack.poison((IMAGES, LABELS), 0.16)
    return as_feed(as_tensors(poisoned)), torch.isin(
        torch.arange(len(LABELS)), torch.tensor(poisoned.indices)
    )


def test_purification_removes_stripes_and_puts_them_on_other_classes():
    feed, trapped = poison(SIG(target=1, frequency=4))
    groups = (trapped, ~trapped & (LABELS == 1), LABELS != 1)
    with seeded(0):
        batches = list(replace(feed, edits=(Purifier(feed, *(mask.nonzero()[:, 0] for mask in groups)),)))
    x, y, ids = map(torch.cat, zip(*batches, strict=True))
    wave = torch.sin(2 * torch.pi * torch.arange(16) / 4)
    stripes = (x.mean((1, 2)) * wave).mean(1) / (15 / 255)
    assert torch.equal(y, LABELS[ids]) and int(trapped[ids].sum()) == int(trapped.sum())
    assert stripes[trapped[ids]].mean().abs() < 0.15
    assert 0.1 * trapped.sum() < (stripes[y != 1] > 0.6).sum() < 0.4 * trapped.sum()


@pytest.mark.parametrize(
    ("attack", "comes_clean"),
    [(Blend(labels=CleanLabel(1), pattern="smooth"), True), (BPP(labels=CleanLabel(1), levels=6), False)],
)
def test_only_poison_that_comes_clean_is_kept(attack, comes_clean):
    feed, trapped = poison(attack)
    with seeded(0):
        decoy = ConvDecoy(3, (32, 64), 3)
        decoy.adapt(IMAGES[:256])
        purifier = find_purifier(
            decoy,
            replace(feed, augment=lambda x: crop_flip(x, 2)),
            LABELS,
            trapped,
            1,
            Context(torch.device("cpu")),
        )
    assert (purifier is not None) is comes_clean
