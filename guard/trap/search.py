"""Go through the data class by class, and look for groups through every lens."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from guard.data import Batch, Feed
from guard.trap.confirm import GroupEvidence, weigh
from guard.trap.context import Context
from guard.trap.groups import LinearGroup, find_group
from guard.trap.lenses import CONTENT, Features, Whitener, fit_whiteners, join
from guard.trap.screen import LinearProbe

REFERENCE = 2048
COMPARED = 1024
MOST_PER_CLASS = 4096  # Bounds memory. A probe found on these is then applied to the whole class.
MOST_GROUPS = 8


@dataclass(frozen=True)
class Candidate:
    """A group that may be poison, in one class or in ``EVERY_CLASS``. ``members`` index the data set."""

    label: int
    whitener: Whitener
    group: LinearGroup
    evidence: GroupEvidence
    members: Tensor

    @property
    def probe(self) -> LinearProbe:
        bounds = self.evidence.cut, self.evidence.top
        return LinearProbe(self.label, self.whitener, self.group.direction, self.group.bias, *bounds)


def search(
    view: Feed,
    labels: Tensor,
    extract: Callable[[Batch], Features],
    context: Context,
    advance: Callable[[], None],
) -> Iterator[Candidate]:
    """Yield every group found, poison or not, calling ``advance`` after each class."""
    ids = view.ids[torch.randperm(len(view.ids))]
    classes = ids[labels[ids].argsort(stable=True)].split(labels[ids].unique(return_counts=True)[1].tolist())
    # Equal shares keep a class that is swollen with poison from passing for normal.
    reference_ids = torch.cat([members[: -(-REFERENCE // len(classes))] for members in classes])
    reference_ids = reference_ids[torch.randperm(len(reference_ids))]
    reference = join(context.map(view.select(reference_ids), extract), len(reference_ids))
    whiteners = fit_whiteners(reference)
    compared = [whitener(reference[whitener.lens][:COMPARED]) for whitener in whiteners]
    thumbnails = reference[CONTENT]
    del reference

    classes = tuple(members[:MOST_PER_CLASS] for members in classes)
    stream = context.map(view.select(torch.cat(classes)), extract)
    waiting: list[Features] = []
    for members in classes:
        own = join(_take(stream, waiting, len(members)), len(members))
        label = int(labels[members[0]])
        other = labels[reference_ids] != label
        for whitener, vectors in zip(whiteners, compared, strict=True):
            views = whitener(own.pop(whitener.lens), in_place=True), vectors[other[:COMPARED]]
            for group, evidence in groups_in_turn(*views, own[CONTENT], thumbnails[other], whitener.is_map):
                yield Candidate(label, whitener, group, evidence, members[group.members])
            del views
        advance()


def _take(stream: Iterator[Features], waiting: list[Features], count: int) -> Iterator[Features]:
    """Yield the features of the next ``count`` images. The rest of the last batch is left ``waiting``."""
    while count:
        part = waiting.pop() if waiting else next(stream)
        taken = min(count, len(part[CONTENT]))
        if taken < len(part[CONTENT]):
            waiting.append({name: value[taken:] for name, value in part.items()})
        count -= taken
        yield {name: value[:taken] for name, value in part.items()}


def groups_in_turn(
    own: Tensor, others: Tensor, own_content: Tensor, other_content: Tensor, is_map: bool
) -> Iterator[tuple[LinearGroup, GroupEvidence]]:
    """Take one group after another off a class: poison may lie under an honest group, or other poison."""
    if len(others) < 2:
        return
    free = torch.ones(len(own), dtype=torch.bool)
    # A start is used again for as long as it finds poison.
    for sparse in (True, False, False) if is_map else (False, False, False):
        for _ in range(MOST_GROUPS):
            if (group := find_group(own, others, free, sparse)) is None:
                break
            evidence = weigh(group, free, own_content, other_content)
            yield group, evidence
            if evidence.confirmed or not sparse:
                free = free & ~group.members
            if not evidence.confirmed:
                break
