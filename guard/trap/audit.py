"""Search a data set for poison: set a trap on each view of it, and join what they catch."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from guard.data import Data, Feed, Survey, as_feed
from guard.data.classes import class_names_of
from guard.data.views import paths_of
from guard.seeding import seeded
from guard.training.devices import pick_device, without_mps
from guard.training.progress import say
from guard.training.ranks import Ranks, join
from guard.trap.context import Context
from guard.trap.file_views import file_view, file_views
from guard.trap.identity import Identity
from guard.trap.report import POISONED, Finding, Report
from guard.trap.trap import fit_trap, new_decoy


def audit(
    data: Data, *, seed: int = 0, device: str | torch.device | None = None, verbose: int | str = "auto"
) -> Report:
    """Find the samples of a data set that carry a backdoor's trigger. It needs no model.

    Args:
        data: A DataLoader, a Dataset, arrays ``(x, y)``, or a path that ``guard.data.read`` takes.
        seed: Fixes all that is random. ``Defend`` with the same seed and data finds the same.
        device: Where to work. By default CUDA, if present.
        verbose: 0 is silent, 1 or "auto" draws progress bars, 2 prints lines only.

    Example::

        report = guard.audit(dataset)
        print(report)  # Poisoned: 500 of 5,000 samples carry a trigger for class 3.
        cleaned = torch.utils.data.Subset(dataset, report.keep)
    """
    device = pick_device(device)
    ranks = join(device)
    level = ranks.verbosity(verbose)
    with seeded(seed, "read"):
        feed = as_feed(data, shuffle=True)
    with seeded(seed, "survey"):
        found = ranks.survey(feed)
        found.require_variety()
    report = examine(feed, found, context_for(found, device, seed, level, ranks))
    if level:
        say(str(report))
    return report


def context_for(found: Survey, device: torch.device, seed: int, verbose: int, ranks: Ranks) -> Context:
    return Context(without_mps(device), seed, verbose, ranks, found.examples[0, 0].numel())


def examine(feed: Feed, found: Survey, context: Context, widths: Sequence[int] | None = None) -> Report:
    """Search data that has been surveyed. ``widths`` are those of the decoy's blocks, if not the usual."""
    labels, shape = found.labels, found.examples.shape[1:]
    with seeded(context.seed, "plan"), context.ranks.searching():
        untrained = new_decoy(found, widths).to(context.device)
        catches = [fit_trap(feed, found, copy.deepcopy(untrained), context)]
        for name in file_views(feed, shape):
            view, decoy = file_view(feed, labels, shape, name), copy.deepcopy(untrained)
            seen = context.ranks.survey(view)
            decoy.adapt(seen.examples)
            catch = fit_trap(view, seen, decoy, context)
            catches.append(catch._replace(screen=replace(catch.screen, file_view=name)))
    return Report(
        scores=np.max([catch.scores for catch in catches], 0),
        labels=labels.numpy(),
        findings=_merged([finding for catch in catches for finding in catch.findings]),
        screens=[catch.screen for catch in catches if catch.screen.catches],
        class_names=class_names_of(feed),
        files=[str(path) for path in paths_of(feed.dataset)] or None,
        unindexed=getattr(feed.dataset, "unindexed", ""),
        identity=Identity.of(feed, found, context.ranks),
    )


def _merged(findings: list[Finding]) -> list[Finding]:
    """Join the views' findings of one kind in one class. Poison in a class outranks a doubt about it."""
    targets = {label for finding in findings if finding.status == POISONED for label in finding.classes}
    merged: dict[object, Finding] = {}
    for finding in findings:
        if finding.status == POISONED or not targets.issuperset(finding.classes):
            key = *finding.classes, finding.status, finding.kind, finding.kept
            merged[key] = replace(
                finding, members=np.union1d(merged.get(key, finding).members, finding.members)
            )
    return sorted(merged.values(), key=lambda finding: finding.classes)
