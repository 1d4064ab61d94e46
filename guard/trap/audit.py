"""Search a data set for poison: set a trap on each view of it, and join what they catch."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from guard.data import Data, Feed, Survey, as_feed
from guard.data.classes import class_names_of
from guard.data.views import paths_of
from guard.defaults import DEFAULT_ENCODER
from guard.models.encoder import EncoderChoice, Unavailable, check_encoder, load_encoder
from guard.seeding import seeded
from guard.training.devices import pick_device, without_mps
from guard.training.progress import say
from guard.training.ranks import Ranks, join
from guard.trap.context import Context
from guard.trap.file_views import file_view, file_views
from guard.trap.findings import DOUBTFUL, POISONED, Finding, classes_of
from guard.trap.identity import Identity
from guard.trap.report import Report
from guard.trap.search import SMALLEST_CLASS
from guard.trap.trap import fit_trap

FEWEST = 100  # Samples.
MOST_UNSEARCHED = 0.25  # The share of the samples that may lie in classes too small to search.


def audit(
    data: Data,
    *,
    encoder: EncoderChoice = DEFAULT_ENCODER,
    seed: int = 0,
    device: str | torch.device | None = None,
    verbose: int | str = "auto",
) -> Report:
    """Find the samples of a data set that carry a backdoor's trigger. It needs no model.

    Args:
        data: A DataLoader, a Dataset, arrays ``(x, y)``, or a path that ``guard.data.read`` takes.
        encoder: A pretrained network for a second opinion: a timm name, a module, or None. The default's
            weights are downloaded once. Without them the search still runs, and the report says so.
        seed: Fixes all that is random. ``Defend`` with the same seed and data finds the same.
        device: Where to work. By default CUDA, if present.
        verbose: 0 is silent, 1 or "auto" draws progress bars, 2 prints lines only.

    Example::

        report = guard.audit(dataset)
        print(report)  # Poisoned: 500 of 5,000 samples carry a trigger for class 3.
        cleaned = torch.utils.data.Subset(dataset, report.keep)
    """
    check_encoder(encoder)
    device = pick_device(device)
    ranks = join(device)
    level = ranks.verbosity(verbose)
    with seeded(seed, "read"):
        feed = as_feed(data, shuffle=True)
    with seeded(seed, "survey"):
        found = ranks.survey(feed)
        found.require_variety()
    report = examine(feed, found, context_for(found, device, seed, level, ranks), encoder)
    if level:
        say(str(report))
    return report


def context_for(found: Survey, device: torch.device, seed: int, verbose: int, ranks: Ranks) -> Context:
    return Context(without_mps(device), seed, verbose, ranks, found.examples[0, 0].numel())


def examine(feed: Feed, found: Survey, context: Context, encoder: EncoderChoice = DEFAULT_ENCODER) -> Report:
    """Search data that has been surveyed."""
    labels, shape = found.labels, found.examples.shape[1:]
    (reason, notes), catches = _limits(labels), []
    searchable = (labels >= 0).sum() >= FEWEST and _sizes(labels).max() >= SMALLEST_CLASS
    with seeded(context.seed, "encoder"):
        context, missing = _with_encoder(context, encoder if searchable else None)
    with seeded(context.seed, "plan"), context.ranks.searching():
        for name in ["", *file_views(feed, shape)] if searchable else ():
            view = file_view(feed, labels, shape, name) if name else feed
            catch = fit_trap(view, context.ranks.survey(view) if name else found, context)
            catches.append(catch._replace(screen=replace(catch.screen, file_view=name)))
    unread = np.where(labels < 0, np.nan, 0).astype(np.float32)
    return Report(
        scores=np.max([unread, *(catch.scores for catch in catches)], 0),
        labels=labels.numpy(),
        findings=_merged([finding for catch in catches for finding in catch.findings]),
        resembles=catches[0].resembles if catches else None,
        reason=reason,
        notes=[*notes, *missing],
        screens=[catch.screen for catch in catches if catch.screen.catches],
        class_names=class_names_of(feed),
        files=[str(path) for path in paths_of(feed.dataset)] or None,
        unindexed=getattr(feed.dataset, "unindexed", ""),
        identity=Identity.of(feed, found, context.ranks),
    )


def _sizes(labels: Tensor) -> Tensor:
    return labels[labels >= 0].unique(return_counts=True)[1]


def _limits(labels: Tensor) -> tuple[str, list[str]]:
    """Return why data with these labels cannot be judged, if so, and notes on what is left unsearched."""
    sizes = _sizes(labels)
    total, small = int(sizes.sum()), int(sizes[sizes < SMALLEST_CLASS].sum())
    tiny = f"{small:,} of the {total:,} samples are in classes of fewer than {SMALLEST_CLASS}"
    if total < FEWEST:
        return f"{total} samples are too few to tell poison from honest images, which takes {FEWEST}.", []
    if small > MOST_UNSEARCHED * total:
        return f"{tiny}, which is too few to tell poison from honest images.", []
    return "", [f"{tiny}. A trigger that leads to such a class could not be seen."] if small else []


def _with_encoder(context: Context, choice: EncoderChoice) -> tuple[Context, list[str]]:
    """Load the encoder. Where any rank cannot, all go without, and there is a note."""
    try:
        encoder, why = load_encoder(choice), ""
    except Unavailable as error:
        encoder, why = None, str(error)
    if why := max(context.ranks.gather(why)):
        return context, [f"{why} The search ran without it, and misses more backdoors that way."]
    return replace(context, encoder=encoder), []


def _merged(findings: list[Finding]) -> list[Finding]:
    """Join the views' findings of one kind in one class.

    Poison in a class outranks a doubt about it, unless that doubt leaves out mostly other samples.
    """
    poison = [finding for finding in findings if finding.status == POISONED]
    targets, caught = set(classes_of(poison)), [index for finding in poison for index in finding.members]
    merged: dict[object, Finding] = {}
    for finding in findings:
        idle = finding.kept or np.isin(finding.members, caught).mean() >= 0.5
        if finding.status != DOUBTFUL or not (idle and targets.issuperset(finding.classes)):
            key = *finding.classes, finding.status, finding.kind, finding.kept
            merged[key] = replace(
                finding, members=np.union1d(merged.get(key, finding).members, finding.members)
            )
    return sorted(merged.values(), key=lambda finding: finding.classes)
