"""Go through the data class by class, propose groups, and gather the evidence on each."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from guard.trap.bank import Bank, Reader
from guard.trap.decision import rightly_labelled, suspicion
from guard.trap.evidence import GroupEvidence, carriers, concentration, valleys, weigh
from guard.trap.experiment import COMPARED, Experiment, Reference, Trial
from guard.trap.groups import (
    LEAST_THRESHOLD,
    SMALLEST,
    Groups,
    Probes,
    find_groups,
    fit_probes,
    regroup,
    regrow,
)

EVERY_CLASS = -1
REFERENCE = 4096  # These samples stay in memory. The others are read as many at a time.
SMALLEST_CLASS = 2 * SMALLEST
CLEAR = 0.7  # The depth from which a valley is trusted to part a group from its class.


@dataclass(frozen=True, eq=False)
class Candidate:
    """A group that may be poison, among N samples of one class or of ``EVERY_CLASS``. It is on the CPU.

    Attributes:
        label: Their class.
        ids: Their indices in the data set.
        scores: How strongly each shows what the group shares, in deviations of other samples' scores.
        members: A mask.
        wrongness: How wrong each label looks to a classifier that never saw the group.
        cut: The score that parts the group from the rest.
        evidence: What is known of it.
        suspicion: The decision's score.
        probe: What picks it out in other samples.
    """

    label: int
    ids: Tensor
    scores: Tensor
    members: Tensor
    wrongness: Tensor
    cut: float
    evidence: GroupEvidence
    suspicion: float
    probe: Probes

    @property
    def level(self) -> float:
        """The score from which a sample of another class plainly shows the same."""
        return max(self.cut, self.evidence.separation / 2)

    def log_odds(self, scores: Tensor | None = None, wrong: Tensor | None = None) -> Tensor:
        """Return the log-odds that each sample belongs. Near the cut, a wrong label tips the balance."""
        scores, wrong = (self.scores, self.wrongness) if scores is None or wrong is None else (scores, wrong)
        tip = 0 if rightly_labelled(self.evidence) else (6 * (wrong - 0.4)).clamp(-1.5, 2)
        lead = 2 * (scores - self.cut)
        return lead.minimum(lead * 6 / max(self.evidence.separation, 6)) + tip


class Search:
    """Reads the classes in turn, and compares each with a reference sample of the others."""

    def __init__(self, read: Reader) -> None:
        self.read, labels = read, read.labels
        ids = read.view.ids[torch.randperm(len(read.view.ids))]
        ids = ids[labels[ids].argsort(stable=True)]
        self.sizes = labels[ids].bincount()
        # Equal shares keep a class that is swollen with poison from passing for normal.
        turns = torch.arange(len(ids)) - (self.sizes.cumsum(0) - self.sizes)[labels[ids]]
        order = turns.argsort(stable=True)
        chosen = order[:REFERENCE]
        self.remaining = ids[order[REFERENCE:].sort().values]
        self.reference = Reference(read(ids[chosen[torch.randperm(len(chosen))]]), self.sizes)
        self.maps = [name for name, whitener in read.whiteners.items() if whitener.is_map]

    def classes(self, only: Container[int] | None = None) -> Iterator[tuple[int, Bank]]:
        """Yield the samples of each class that is large enough. A very large one comes in several parts."""
        labels = self.read.labels[self.remaining]
        extras = self.remaining.split(labels.bincount(minlength=len(self.sizes)).tolist())
        load: list[tuple[int, Tensor]] = []
        large = (self.sizes >= SMALLEST_CLASS).nonzero()[:, 0].tolist()
        for label in (label for label in large if only is None or label in only):
            for part in extras[label].chunk(max(1, -(-len(extras[label]) // REFERENCE))):
                if sum(len(ids) for _, ids in load) + len(part) > REFERENCE:
                    yield from self._loaded(load)
                    load = []
                load.append((label, part))
        yield from self._loaded(load)

    def forget(self, caught: Tensor) -> None:
        """Take poison out of the reference, where it draws its class's mean to all that carry its trigger."""
        bank = self.reference.bank
        free = ~torch.isin(bank.ids, caught.to(bank.ids))
        if not free.all() and (bank.labels[free].bincount() >= 3).sum() >= 2:
            self.reference = Reference(bank[free], self.sizes)

    def propose(self, label: int, own: Bank, known: Tensor | None = None) -> list[Candidate]:
        """Return the groups in a class, most suspect first. ``known`` masks a further start."""
        trial, bank = self._trial(label, own), self.reference.bank
        doubted = torch.zeros_like(own.labels[:, None], dtype=torch.bool)
        for _ in range(2):
            doubt = trial(doubted).wrongness(doubted)
            doubted = doubt > 0.5
        starts, others = doubted[:, :0] if known is None else known[:, None].to(doubted), bank[trial.compared]
        groups = find_groups(own.vectors, others.vectors, self.maps, doubt[:, 0], starts)
        other_scores = groups.probes(bank.vectors)[trial.others]
        experiment = trial(groups.members, carriers(groups, other_scores))
        return _candidates(label, own, groups, other_scores, others, experiment)

    def judge(
        self, label: int, own: Bank, scores: Tensor, members: Tensor, other_scores: Tensor
    ) -> list[Candidate]:
        """Do as ``propose`` does, for groups that were found in another way.

        ``other_scores`` are those of the reference's samples with other labels, or of the first of them.
        """
        trial = self._trial(label, own)
        others = self.reference.bank[trial.compared]
        groups = fit_probes(own.vectors, others.vectors, members)._replace(scores=scores)
        experiment = trial(members, carriers(groups, other_scores))
        return _candidates(label, own, groups, other_scores, others, experiment)

    def across(self, caught: Tensor) -> list[Candidate]:
        """Return groups that span the labels, as where a trigger sends each class to the next.

        No one label gives such a trigger away. But it is common among the samples whose label looks wrong
        and rare among the others, so those two sets take the place of a class and the rest.
        """
        reference = self.reference
        free = (~torch.isin(reference.bank.ids, caught.to(reference.bank.ids))).nonzero()[:, 0]
        bank, wrong = reference.bank[free], reference.wrongness[free]
        if len(bank) < 5 * SMALLEST_CLASS:
            return []
        doubted = wrong >= wrong.topk(SMALLEST_CLASS).values[-1].clamp(max=0.5)
        if not (trusted := (~doubted).nonzero()[:, 0]).numel():
            return []
        others, none = bank[trusted[:COMPARED]], doubted[doubted, None][:, :0]
        groups = find_groups(bank[doubted].vectors, others.vectors, self.maps, wrong[doubted] - 0.3, none)
        scores = groups.probes(bank.vectors).index_put((doubted,), groups.scores)
        members = torch.zeros_like(scores, dtype=torch.bool).index_put((doubted,), groups.members)
        groups = regrow(bank.vectors, others.vectors, members | regroup(scores, members))
        experiment = reference.across(free, free[trusted[:COMPARED]], members.shape[1])
        found = _candidates(EVERY_CLASS, bank, groups, groups.scores[trusted], others, experiment)
        labels = bank.labels.cpu()
        return [each for each in found if labels[each.members].bincount().max() <= 0.8 * each.members.sum()]

    def _trial(self, label: int, own: Bank) -> Trial:
        return Trial(self.reference, label, self.reference.opinion.subjects(own.vectors))

    def _loaded(self, load: list[tuple[int, Tensor]]) -> Iterator[tuple[int, Bank]]:
        ids, held = torch.cat([self.remaining[:0], *(part for _, part in load)]), self.reference.bank
        bank, start = self.read(ids) if len(ids) else held[:0], 0
        for label, part in load:
            yield label, held[held.labels == label] + bank[start : start + len(part)]
            start += len(part)


def _candidates(
    label: int, own: Bank, groups: Groups, other_scores: Tensor, others: Bank, experiment: Experiment
) -> list[Candidate]:
    rows = weigh(groups, own, other_scores, others.thumbnails, experiment).cpu()
    probes, scores, members, _ = groups
    parts = own.ids, scores, members, experiment.wrongness(members), valleys(scores, members).start
    ids, scores, members, wrong, valley = (part.cpu() for part in parts)
    if label == EVERY_CLASS:  # The doubted labels take the place of a class.
        tie = 1 - 1 / rows[:, GroupEvidence._fields.index("enrichment")]
    else:
        tie = concentration(groups, other_scores, 1 - experiment.chance).cpu()
    verdicts, found, seen = suspicion(rows, tie), [], set()
    for index in verdicts.argsort(descending=True, stable=True).tolist():
        evidence, key = GroupEvidence(*rows[index].tolist()), members[:, index].numpy().tobytes()
        if key not in seen and SMALLEST <= evidence.size < len(ids):
            seen.add(key)
            least = max(0.4 * evidence.separation, LEAST_THRESHOLD)
            cut = max(float(valley[index]), LEAST_THRESHOLD) if evidence.depth >= CLEAR else least
            columns = scores[:, index], members[:, index], wrong[:, index]
            verdict = float(verdicts[index])
            found.append(Candidate(label, ids, *columns, cut, evidence, verdict, probes.column(index)))
    return found
