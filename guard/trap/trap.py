"""The trap on one view of the data: let the decoy go first, and confirm what it catches."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from guard.data import Feed, Survey
from guard.models.decoy import LARGEST_SIDE, ConvDecoy
from guard.training import classification_step
from guard.training.progress import progress_bar
from guard.trap.all_to_all import search_all_to_all
from guard.trap.confirm import GroupEvidence
from guard.trap.context import BATCH_SIZE, Context
from guard.trap.leads import follow_up
from guard.trap.report import ALL_TO_ALL, CLEAN_LABEL, DOUBTFUL, MISLABELLED, POISONED, UNCONFIRMED, Finding
from guard.trap.screen import Screen
from guard.trap.search import Candidate, search
from guard.trap.self_training import RANDOM_VIEWS, draw, learn_triggers
from guard.trap.views import shrunk_copy, steady_view

SCOUTING_STEPS = (100, 2000)  # One epoch, within these limits.
MOST_FOLLOWED = 2
MOST_TURNS = 3
DECOY_MARGIN = 2.0  # The log-odds that the network needs in order to add to what probes caught.
DOUBT = 0.4  # The most that a doubtful sample scores.


class Catch(NamedTuple):
    """What one trap found, and the screen that finds it again."""

    scores: np.ndarray
    findings: list[Finding]
    screen: Screen


def new_decoy(found: Survey, widths: Sequence[int] | None = None) -> ConvDecoy:
    """Return an untrained decoy for the data. It has at least two blocks, and ends near an 8×8 map."""
    channels, *size = found.examples.shape[1:]
    blocks = max(2, round(math.log2(min(*size, LARGEST_SIDE) / 8)))
    decoy = ConvDecoy(channels, widths or [32] + [64] * (blocks - 1), int(found.labels.max()) + 1)
    decoy.adapt(found.examples)
    return decoy


def fit_trap(feed: Feed, found: Survey, scout: ConvDecoy, context: Context) -> Catch:
    """Train ``scout``, an untrained decoy on the context's device, and search the data with it."""
    labels, feed = found.labels, feed.on(context.device).select(feed.ids, batch_size=BATCH_SIZE)
    view, small = steady_view(feed), shrunk_copy(feed, labels, context)
    feed = small or feed
    steps = min(max(len(feed), SCOUTING_STEPS[0]), SCOUTING_STEPS[1])
    lesson = (small or view).select(draw(feed.ids, steps * BATCH_SIZE))
    context.train(scout, classification_step(scout), lesson, context.seed, "Decoy")
    screen = Screen(tuple(found.examples.shape[1:]), max(float(found.examples.std()), 1e-12), scout, scout)

    def odds_of(groups: list[Candidate]) -> Tensor:
        return screen.probe_odds([group.probe for group in groups], view, labels, context)

    with progress_bar("Trap", len(labels[feed.ids].unique()) + 2, context.verbose == 1) as advance:
        groups = list(search(view, labels, screen.features, context, advance))
        confirmed = sorted((g for g in groups if g.evidence.confirmed), key=lambda g: g.evidence.size)
        evidence = {group.label: group.evidence for group in confirmed}  # Of each class's largest group.
        odds = odds_of(confirmed)
        unconfirmed = [group for group in groups if group.label not in evidence]
        followed = _follow_leads(unconfirmed, scout, feed, view, labels, context)
        screen = replace(screen, margins=dict.fromkeys(evidence, DECOY_MARGIN) | dict.fromkeys(followed, 0.0))
        evidence |= {label: each for label, (each, _) in followed.items()}
        advance()
        caught = torch.cat([(odds > 0).nonzero()[:, 0], *(members for _, members in followed.values())])
        screen, odds = _self_train(screen, caught, odds, feed, view, labels, context)
        elsewhere = view.select(view.ids[~torch.isin(labels[view.ids], torch.tensor([*evidence]))])
        across = search_all_to_all(elsewhere, labels, screen.features, context)
        odds = odds.maximum(odds_of(across))

    targets = sorted({*evidence, *labels[odds > 0].tolist()})
    doubts = _doubtful([group for group in groups if group.label not in targets])
    doubt = odds_of(doubts)

    def members(label: int, odds: Tensor) -> np.ndarray:
        return np.flatnonzero((odds > 0) & (labels == label))

    findings = [Finding([c], members(c, odds), POISONED, _kind(evidence.get(c))) for c in targets]
    for label in sorted({group.label for group in doubts}):
        findings.append(Finding([label], members(label, doubt), DOUBTFUL, UNCONFIRMED, kept=True))
    scores = odds.sigmoid().maximum(DOUBT * doubt.sigmoid()).masked_fill(labels < 0, torch.nan)
    screen = replace(screen, probes=[group.probe for group in [*confirmed, *across]])
    return Catch(scores.numpy(), findings, screen.to(torch.device("cpu")))


def _kind(evidence: GroupEvidence | None) -> str:
    return ALL_TO_ALL if evidence is None else CLEAN_LABEL if evidence.rightly_labelled else MISLABELLED


def _follow_leads(
    groups: list[Candidate], scout: ConvDecoy, feed: Feed, view: Feed, labels: Tensor, context: Context
) -> dict[int, tuple[GroupEvidence, Tensor]]:
    """Confirm what the network can of the most promising classes. Returns what ``follow_up`` does."""
    leads = [group for group in groups if group.evidence.promising]
    promise: Counter[int] = Counter()
    for lead in leads:
        promise[lead.label] += lead.evidence.size
    followed = [label for label, _ in promise.most_common(MOST_FOLLOWED)]
    if not followed:
        return {}
    ids = torch.cat([lead.members for lead in leads if lead.label in followed]).unique()
    return follow_up(scout, feed, view, labels, ids, context)


def _self_train(
    screen: Screen, caught: Tensor, odds: Tensor, feed: Feed, view: Feed, labels: Tensor, context: Context
) -> tuple[Screen, Tensor]:
    """Let the network learn what was caught, while that finds more. Returns the final log-odds too."""
    final = odds
    for turn in range(MOST_TURNS if len(caught) else 0):
        decoy = learn_triggers(screen.decoy, feed, labels, caught, context.seed + turn, context)
        screen = replace(screen, decoy=decoy)
        final = odds.maximum(screen.decoy_odds([view] + [feed] * RANDOM_VIEWS, labels, context))
        caught, before = torch.cat([caught, (final > 0).nonzero()[:, 0]]).unique(), len(caught)
        if len(caught) < 1.03 * before:
            break
    return screen, final


def _doubtful(groups: list[Candidate]) -> list[Candidate]:
    """Return the borderline groups, and those that stand far more sharply apart than is usual here."""
    sharp = [g for g in groups if g.evidence.enrichment >= 10 and g.evidence.has_gap(0, 0.35)]
    ranked = sorted(sharp, key=lambda group: group.evidence.significance)
    by_class = sorted({group.label: group.evidence.significance for group in ranked}.values())
    usual = by_class[-3] if len(by_class) >= 3 else 0  # Two classes may be targets.
    return [g for g in sharp if g.evidence.borderline or g.evidence.significance >= max(6, 2 * usual)]
