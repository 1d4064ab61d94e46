"""The trap on one view of the data: propose groups, confirm them, and let the decoy finish each."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from guard.data import Feed, Survey
from guard.models.decoy import LARGEST_SIDE, ConvDecoy
from guard.training.progress import progress_bar
from guard.trap import decision
from guard.trap.bank import Bank, Reader
from guard.trap.completion import further_targets, stragglers
from guard.trap.context import BATCH_SIZE, Context
from guard.trap.experiment import COMPARED, Trial
from guard.trap.findings import (
    ALL_TO_ALL,
    CLEAN_LABEL,
    DOUBTFUL,
    FIT,
    LABEL_NOISE,
    MISLABELLED,
    POISONED,
    UNCONFIRMED,
    Finding,
)
from guard.trap.groups import LEAST_THRESHOLD, SMALLEST, Probes, fit_probes
from guard.trap.leads import hear, promise
from guard.trap.lenses import LENSES, Features
from guard.trap.resemblance import unlikeness
from guard.trap.screen import NEVER, Screen
from guard.trap.search import EVERY_CLASS, REFERENCE, SMALLEST_CLASS, Candidate, Search
from guard.trap.self_training import RANDOM_VIEWS, learn_triggers
from guard.trap.views import shrunk_copy, steady_view

MOST_GROUPS = 8  # In one class.
MOST_HEARD = 2
MOST_TURNS = 3
DECOY_MARGIN = 2.0  # The log-odds that the decoy needs in order to add to what probes caught.
SHARP = 0.9  # The depth of a valley that leaves the decoy nothing to add.
UNTIED = 2.0  # Below this enrichment, a mark is not tied to one label.
UNCLAIMED = 0.15  # Below this claim, other classes do not want a group.
STRAGGLER = 3.0  # The log-odds of a sample that is named for its wrong label alone.
DOUBT = 0.4  # The most that a doubtful sample scores.
NOISY = 0.02  # The share of plainly wrong labels from which they are reported as label noise.


class Catch(NamedTuple):
    """What one trap found, and the screen that finds it again."""

    scores: np.ndarray
    findings: list[Finding]
    screen: Screen
    resembles: np.ndarray


def new_decoy(found: Survey) -> ConvDecoy:
    """Return an untrained decoy for the data. It has at least two blocks, and ends near an 8×8 map."""
    channels, *size = found.examples.shape[1:]
    blocks = max(2, round(math.log2(min(*size, LARGEST_SIDE) / 8)))
    decoy = ConvDecoy(channels, [32] + [64] * (blocks - 1), int(found.labels.max()) + 1)
    decoy.adapt(found.examples)
    return decoy


def fit_trap(feed: Feed, found: Survey, context: Context) -> Catch:
    """Search one view of the data."""
    trap = Trap(feed, found, context)
    parts = -(-trap.search.sizes[trap.search.sizes >= SMALLEST_CLASS] // REFERENCE)
    with progress_bar("Trap", int(parts.sum()) + 2, context.verbose == 1) as advance:
        for label, own in trap.search.classes():
            trap.search_class(label, own)
            advance()
        trap.follow_triggers()
        trap.search_again()
        trap.hear_leads()
        advance()
        trap.self_train()
        trap.name_stragglers()
        advance()
    return trap.catch()


class Trap:
    """The state of a search: what has been confirmed, what is in doubt, and each sample's log-odds."""

    def __init__(self, feed: Feed, found: Survey, context: Context) -> None:
        self.feed = feed.on(context.device).select(feed.ids, batch_size=BATCH_SIZE)
        self.labels, self.context, self.view = found.labels, context, steady_view(self.feed)
        self.search = Search(Reader(self.view, found, context))
        self.screen = Screen(self.search.read.scale, new_decoy(found).to(context.device))
        self.odds, self.doubt = torch.full((2, len(self.labels)), NEVER)
        self.wrongness, self.resembles = torch.zeros(len(self.labels)), torch.full_like(self.labels, -1)
        self.uncertain = torch.zeros(len(self.labels), dtype=torch.bool)  # Not to be taught as honest.
        self.kinds: dict[int, str] = {}
        self.unfinished: set[int] = set()  # Targets in which the decoy may find more.
        self.doubts: list[tuple[list[int], Tensor, bool]] = []  # Classes, members, and whether mislabelled.
        self.waiting: dict[int, float] = {}  # Classes to search again, and how suspect they were.
        self.confirmed: dict[int, Candidate] = {}  # The first group in each class.
        self.searched: list[tuple[int, Tensor, Features]] = []  # Targets, their samples, and what those show.
        self.leads: list[tuple[Candidate, Bank]] = []

    def search_class(self, label: int, own: Bank, may_wait: bool = True) -> None:
        """Take one group after another off a class, since poison may lie under other poison."""
        ids = own.ids.cpu()
        self.wrongness[ids], self.resembles[ids] = (each.cpu() for each in self.search.reference.ask(own))
        known = self.odds[ids] > 0  # From an earlier part of a large class.
        for _ in range(MOST_GROUPS):
            groups = self.search.propose(label, own, known if known.any() else None)
            groups = [group for group in groups if not decision.is_remainder(group.evidence)]
            if groups and may_wait and _may_be_cover(groups[0]):
                self.waiting[label] = groups[0].suspicion
                return
            if not groups or groups[0].suspicion < decision.CONFIRMED:
                break
            group = _sharpest(groups)
            self.confirmed.setdefault(label, group)
            left = self._confirm(group, own) <= 0
            own, known = own[left.to(own.ids.device)], known[:0]
            if len(own) < SMALLEST_CLASS or left.all():
                return
        if groups and label not in self.kinds:
            self.leads.append((max(groups, key=promise), own))
            self.leads = sorted(self.leads, key=lambda lead: -promise(lead[0]))[:MOST_HEARD]
        noted = torch.zeros(len(own), dtype=torch.bool)
        for group in groups:  # Several searches find each, and the most suspect outline speaks for it.
            if noted[group.members].float().mean() < 0.5:
                self._note_doubt(group, own)
                noted |= group.members

    def search_again(self) -> None:
        """Go back to the classes that waited, with no regard to the triggers that are known by now."""
        before = int((self.odds > 0).sum())
        for label in sorted(self.waiting, key=lambda label: -self.waiting[label]):
            self._forget()
            for _, own in self.search.classes({label}):
                free = self.odds.to(own.ids.device)[own.ids] <= 0
                if (free := free & ~self._carriers(own)).sum() >= SMALLEST_CLASS:
                    self.search_class(label, own[free], may_wait=False)
        if (self.odds > 0).sum() > before:
            self.follow_triggers()

    def follow_triggers(self) -> None:
        """Look for poison under several labels: with each trigger that is confirmed, and with any other."""
        self._forget()
        for first in list(self.confirmed.values())[:MOST_GROUPS]:
            for group, own in further_targets(first, self.search, set(self.kinds)):
                self.kinds.setdefault(group.label, self.kinds[first.label])
                self._confirm(group, own)
        self.search_across()

    def search_across(self) -> None:
        """Look for groups that span the labels, and apply what is confirmed to all of the data."""
        search, held = self.search, self.search.reference.bank
        for _ in range(MOST_GROUPS):
            groups = search.across((self.odds > 0).nonzero()[:, 0])
            known = held.ids[self._carriers(held)].cpu()
            groups = [group for group in groups if not _is_cover(group, known)]
            for group in groups[:1]:
                self._note_doubt(group)
            if not groups or groups[0].suspicion < decision.CONFIRMED:
                return
            group = _sharpest(groups)
            bank = held[torch.isin(held.ids, group.ids.to(held.ids))]
            if not (self._confirm(group, bank) > 0).any():
                return
            for ids in search.remaining.split(REFERENCE) if len(search.remaining) else ():
                bank = search.read(ids)
                odds = group.log_odds(group.probe(bank.vectors), search.reference.ask(bank)[0]).cpu()
                self.odds[ids] = self.odds[ids].maximum(odds)

    def hear_leads(self) -> None:
        for lead, own in self.leads:
            if promise(lead) >= 0 and not (self.odds[lead.ids] > 0).any():
                for group in hear(lead, own, self.search, self.screen.decoy, self._lesson()):
                    self._note_doubt(group, own)
                    if group.suspicion >= decision.CONFIRMED:
                        self._confirm(group, own)
                        self.unfinished.add(group.label)
                if lead.label not in self.kinds and decision.unexplained(
                    lead.evidence, len(self.search.sizes)
                ):
                    self.doubts.append(([lead.label], lead.ids[lead.members | (lead.wrongness > 0.6)], True))

    def self_train(self) -> None:
        """Let the decoy learn what was caught in the unfinished classes, while that finds more."""
        self.unfinished.update(self.labels[self._stragglers()].tolist())
        here, probed = torch.isin(self.labels, torch.tensor([*self.unfinished])), self.odds
        for turn in range(MOST_TURNS if (probed[here] > 0).any() else 0):
            caught, feed = (here & (self.odds > 0)).nonzero()[:, 0], self._lesson()
            lesson = feed.select(feed.ids[~self.uncertain[feed.ids]])
            decoy = learn_triggers(
                self.screen.decoy, lesson, self.labels, caught, self.context.seed + turn, self.context
            )
            margins = dict.fromkeys(self.labels[caught].unique().tolist(), DECOY_MARGIN)
            self.screen = replace(self.screen, decoy=decoy, margins=margins)
            views = [self.view] + [feed] * RANDOM_VIEWS * (feed is self.feed)
            self.odds = probed.maximum(self.screen.decoy_odds(views, self.labels, self.context))
            if (here & (self.odds > 0)).sum() < 1.03 * len(caught):
                break

    def name_stragglers(self) -> None:
        found = self._stragglers()
        self.odds[found] = STRAGGLER
        self.kinds |= dict.fromkeys(self.labels[found].unique().tolist(), MISLABELLED)

    def catch(self) -> Catch:
        labels, caught = self.labels, self.odds > 0
        findings = [
            Finding([c], np.flatnonzero(caught & (labels == c)), POISONED, self.kinds.get(c, ALL_TO_ALL))
            for c in labels[caught].unique().tolist()
        ]
        for classes, members, mislabelled in self.doubts:
            if caught[members].float().mean() < 0.5:
                members = members[~caught[members]].sort().values
                findings.append(Finding(classes, members.numpy(), DOUBTFUL, UNCONFIRMED, not mislabelled))
                self.doubt[members] = -NEVER
        noisy = (self.wrongness > 0.9) & ~caught & (self.doubt < 0)
        if self.context.encoder and noisy.sum() >= NOISY * len(self.view.ids):
            classes = labels[noisy].unique().tolist()
            findings.append(Finding(classes, np.flatnonzero(noisy), FIT, LABEL_NOISE, kept=True))
        scores = self.odds.sigmoid().maximum(DOUBT * self.doubt.sigmoid()).masked_fill(labels < 0, torch.nan)
        whiteners = [each for name, each in self.search.read.whiteners.items() if name in LENSES]
        screen = replace(self.screen, whiteners=whiteners).to(torch.device("cpu"))
        return Catch(scores.numpy(), findings, screen, self.resembles.numpy())

    def _stragglers(self) -> Tensor:
        """Return the samples whose wrong labels suggest that a target still holds poison."""
        self._forget()
        reference, found = self.search.reference, [torch.empty(0, dtype=torch.long)]
        for label, ids, vectors in self.searched:
            trial = Trial(reference, label, reference.opinion.subjects(vectors))
            found.append(ids[stragglers(trial, (self.odds[ids] > 0).to(self.context.device)).cpu()])
        return torch.cat(found)

    def _carriers(self, bank: Bank) -> Tensor:
        """Mark the samples that show a trigger which was confirmed in some one class."""
        shown = [group.probe(bank.vectors) > group.level for group in self.confirmed.values()]
        return torch.stack([torch.zeros_like(bank.ids, dtype=torch.bool), *shown]).any(0)

    def _forget(self) -> None:
        self.search.forget((self.odds > 0).nonzero()[:, 0])

    def _confirm(self, group: Candidate, own: Bank) -> Tensor:
        """Record a group as poison. Returns the log-odds of its samples."""
        odds, label = group.log_odds(), group.label
        self.odds[group.ids] = self.odds[group.ids].maximum(odds)
        if (odds > 0).any():
            self.screen.probes.append((label, self._lasting_probe(label, own, odds > 0)))
        if label != EVERY_CLASS:
            # Images that seem rightly labelled are purified and trained on, so any doubt goes against that.
            rightly = decision.rightly_labelled(group.evidence, self._likeness(group, own))
            rightly &= self.kinds.get(label) != MISLABELLED
            self.uncertain[group.ids] = (group.scores > LEAST_THRESHOLD) | (group.wrongness > 0.5) & (
                not rightly
            )
            self.kinds[label] = CLEAN_LABEL if rightly else MISLABELLED
            subjects = {name: own.vectors[name] for name in self.search.reference.opinion.weights}
            self.searched.append((label, group.ids, subjects))
            if group.evidence.depth < SHARP:
                self.unfinished.add(label)
        return odds

    def _likeness(self, group: Candidate, own: Bank) -> float:
        """A strong mark misleads the second opinion, so the thumbnails have a say too."""
        members, reference = group.members.to(own.ids.device), self.search.reference
        rivals = own.thumbnails[~members], reference.bank.thumbnails[reference.others(group.label)]
        unlike_class, unlike_others = (unlikeness(own.thumbnails[members], each) for each in rivals)
        return unlike_others - unlike_class

    def _lasting_probe(self, label: int, own: Bank, members: Tensor) -> Probes:
        """Return a probe for other data: it needs no encoder, and is positive on the members."""
        members, reference = members.to(own.ids.device), self.search.reference
        others = own[~members] if label == EVERY_CLASS else reference.bank[reference.others(label)[:COMPARED]]
        inside, outside = (
            {n: v for n, v in bank.vectors.items() if n in LENSES} for bank in (own, others[:COMPARED])
        )
        probes, scores, *_ = fit_probes(inside, outside, members[:, None])
        rest = scores[:, 0].where(~members, 0).quantile(0.99)
        cut = ((rest + scores[members, 0].quantile(0.02)) / 2).maximum(rest).clamp(min=4)
        return probes._replace(bias=probes.bias - cut).column(0)

    def _note_doubt(self, group: Candidate, own: Bank | None = None) -> None:
        if decision.DOUBTFUL <= group.suspicion < decision.CONFIRMED:
            members = group.ids[group.members | (group.log_odds() > 0)]
            classes = self.labels[members].unique().tolist()
            likeness = 0 if own is None else self._likeness(group, own)
            wrong = decision.looks_mislabelled(group.evidence, len(self.search.sizes), likeness)
            left_out = group.suspicion >= decision.LEFT_OUT and wrong
            self.doubts.append((classes, members, left_out))

    def _lesson(self) -> Feed:
        """Return what the decoy trains on: the data under the loader's own augmentation."""
        return shrunk_copy(self.feed, self.labels, self.context) or self.feed


def _sharpest(groups: list[Candidate]) -> Candidate:
    """Return the outline of the most suspect group that has the widest gap: several searches find each."""
    first = groups[0]
    alike = [
        group
        for group in groups
        if group.suspicion >= decision.DOUBTFUL and group.members[first.members].float().mean() >= 0.7
    ]
    fitting = [group for group in alike if not _adds_honest(group, first)]
    return max([first, *fitting], key=lambda group: group.evidence.gap)


def _adds_honest(wider: Candidate, core: Candidate) -> bool:
    """Whether an outline adds many rightly labelled look-alikes to a group whose labels are wrong."""
    added = wider.members & ~core.members
    if core.evidence.foreign < decision.FOREIGN or added.sum() < SMALLEST:
        return False
    return bool(wider.wrongness[added].mean() < wider.wrongness[core.members].mean() / 2)


def _may_be_cover(group: Candidate) -> bool:
    """Whether its mark is as common elsewhere. It is judged once any poison with that mark is gone."""
    return group.suspicion >= decision.DOUBTFUL and group.evidence.enrichment < UNTIED


def _is_cover(group: Candidate, carriers: Tensor) -> bool:
    """Whether a group across the labels only carries a known trigger, with no other class to claim it."""
    return (
        bool(torch.isin(group.ids[group.members], carriers).float().mean() > 0.5)
        and group.evidence.claim < UNCLAIMED
    )
