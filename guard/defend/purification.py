"""Take the trigger off rightly labelled poison, so that its images can stay in training.

Under one augmentation, a fixed overlay is the difference between the mean of the poisoned images and
that of the rest of their class. So images are purified in loads, each read under one seed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch, Feed
from guard.data.pinning import Pin, private_generators
from guard.models.decoy import ConvDecoy
from guard.training.ranks import ALONE
from guard.trap.context import Context
from guard.trap.self_training import draw, learn_triggers, trigger_odds

LOAD = 128
COVERS = 32
FEWEST = 40
MOST_TESTED = 512
MOST_DETECTABLE = 0.85


@dataclass(frozen=True, eq=False)
class Purifier:
    """Replaces one class's trapped samples, in a stream of batches, by purified ones.

    Purification leaves traces, such as where the trigger was clipped at white. So the trigger is also
    put on a few images of other classes, which keep their labels.

    Attributes:
        feed: The training data.
        trapped: The indices of the class's poison.
        honest: Those of the rest of the class.
        others: Those of honest samples of other classes. With none, there are no such cover images.
    """

    feed: Feed
    trapped: Tensor
    honest: Tensor
    others: Tensor

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        supply = self._supply()
        is_trapped, is_other = torch.zeros(2, len(self.feed.dataset), dtype=torch.bool)
        is_trapped[self.trapped] = is_other[self.others] = True
        for batch in batches:
            x, y, ids = (part.clone() for part in batch)
            spare = is_other[batch.ids].nonzero()[:, 0].tolist()
            for slot in is_trapped[batch.ids].nonzero()[:, 0].tolist():
                purified, cover = next(supply)
                x[slot] = purified.resized(x.shape[2:]).x[0]
                if len(cover.x) and spare:
                    place = spare.pop()
                    x[place], y[place], ids[place] = (part[0] for part in cover.resized(x.shape[2:]))
            yield Batch(x, y, ids)

    def _supply(self) -> Iterator[tuple[Batch, Batch]]:
        """Yield purified images one by one, each with one cover image or none."""
        private = private_generators(self.feed.dataset, self.feed.collate, self.feed.augment)
        while True:
            view = replace(self.feed, pin=Pin(int(torch.randint(2**31, ())), private), workers={})
            others = draw(self.others, COVERS) if len(self.others) else self.others[:0]
            ids = torch.cat([draw(self.trapped, LOAD), draw(self.honest, LOAD), others])
            x, y, _ = next(iter(view.select(ids, batch_size=len(ids))))
            poison, clean, rest = x.split([LOAD, LOAD, len(others)])
            # A blend also fades the image beneath it.
            variances = [part.var(0).mean((1, 2), keepdim=True) + 1e-12 for part in (poison, clean)]
            fade = (variances[0] / variances[1]).sqrt().clamp(0.5, 1)
            trigger = poison.mean(0) - fade * clean.mean(0)
            low, high = x.amin((0, 2, 3), keepdim=True), x.amax((0, 2, 3), keepdim=True)
            purified = _unclip((poison - trigger) / fade, poison == low, poison == high)
            loads = (
                Batch(purified.clamp(low, high), y[:LOAD], ids[:LOAD]),
                Batch((fade * rest + trigger).clamp(low, high), y[2 * LOAD :], others),
            )
            for index, chance in enumerate(torch.randperm(LOAD).tolist()):
                yield _one(loads[0], index), _one(loads[1], chance)


def _one(batch: Batch, index: int) -> Batch:
    return Batch(*(part[index : index + 1] for part in batch))


def _unclip(purified: Tensor, too_dark: Tensor, too_bright: Tensor) -> Tensor:
    """Where the trigger ran out of range, subtraction gives only a bound. Use nearby pixels instead."""
    known, side = ~(too_dark | too_bright), 2 * max(1, max(purified.shape[2:]) // 16) + 1
    total, count = (F.avg_pool2d(part, side, 1, side // 2) for part in (purified * known, known.float()))
    nearby = torch.where(count > 0, total / count, purified)
    return torch.where(
        too_bright, purified.maximum(nearby), torch.where(too_dark, purified.minimum(nearby), purified)
    )


def detectability(decoy: ConvDecoy, purifier: Purifier, labels: Tensor, context: Context) -> float:
    """Let the decoy learn purified images. Returns its AUROC at telling unseen ones from honest ones."""
    (taught, tested), (honest_taught, honest_tested) = (
        ids[torch.randperm(len(ids))].chunk(2) for ids in (purifier.trapped, purifier.honest)
    )

    def purifying(trapped: Tensor, honest: Tensor) -> Feed:
        return replace(purifier.feed, edits=(Purifier(purifier.feed, trapped, honest, purifier.others[:0]),))

    lesson = purifying(taught, honest_taught).select(
        torch.cat([taught, draw(honest_taught, 10 * len(taught))])
    )
    decoy = learn_triggers(decoy, lesson, labels, taught, context.seed, context)
    exam, label = [purifying(tested, honest_tested)], [int(labels[taught[0]])]
    purified, honest = (
        trigger_odds(decoy, exam, draw(ids, MOST_TESTED), label, context) for ids in (tested, honest_tested)
    )
    return float((purified > honest.T).float().mean())


def find_purifier(
    decoy: ConvDecoy,
    feed: Feed,
    labels: Tensor,
    trapped: Tensor,
    target: int,
    context: Context,
) -> Purifier | None:
    """Return a purifier for a class's poison, if it comes clean. ``trapped`` is a mask over the data set."""
    masks = trapped & (labels == target), ~trapped & (labels == target), ~trapped & (labels != target)
    purifier = Purifier(feed, *((mask & (labels >= 0)).nonzero()[:, 0] for mask in masks))
    if min(len(purifier.trapped), len(purifier.honest)) < FEWEST:
        return None
    # A purifier reads loads of its own, which ranks cannot share.
    alone = replace(context, ranks=ALONE)
    detectable = context.ranks.share(lambda: detectability(decoy, purifier, labels, alone))
    return purifier if detectable <= MOST_DETECTABLE else None
