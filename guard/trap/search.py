"""Go through the data class by class, propose groups, and gather the evidence on each."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.bank import Bank, Reader
from guard.trap.decision import rightly_labelled, suspicion
from guard.trap.evidence import Experiment, GroupEvidence, neighbours, valleys, weigh
from guard.trap.groups import SMALLEST, Probes, find_groups, regroup
from guard.trap.opinion import NEVER, Opinion, class_logits, margins, wrong_labels, wrongness

EVERY_CLASS = -1
REFERENCE = 4096  # These samples stay in memory. The others are read as many at a time.
COMPARED = 768
SMALLEST_CLASS = 2 * SMALLEST
PLAINLY_WRONG = 0.75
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
        probe: What gave the scores, unless a network did.
    """

    label: int
    ids: Tensor
    scores: Tensor
    members: Tensor
    wrongness: Tensor
    cut: float
    evidence: GroupEvidence
    suspicion: float
    probe: Probes | None

    def log_odds(self, scores: Tensor | None = None, wrong: Tensor | None = None) -> Tensor:
        """Return the log-odds that each sample belongs. Near the cut, a wrong label tips the balance."""
        scores, wrong = (self.scores, self.wrongness) if scores is None or wrong is None else (scores, wrong)
        tip = 0 if rightly_labelled(self.evidence) else (6 * (wrong - 0.4)).clamp(-1.5, 2)
        return 2 * (scores - self.cut) + tip


class Search:
    """A reference sample of all classes, the second opinion that was fitted on it, and ways to use both."""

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
        self.consult(read(ids[chosen[torch.randperm(len(chosen))]]))
        self.maps = [name for name, whitener in read.whiteners.items() if whitener.is_map]

    def consult(self, bank: Bank) -> None:
        """Take ``bank`` as the reference, and fit the second opinion on it."""
        self.reference = bank
        self.opinion, self.logits = Opinion.fit(bank.vectors, bank.labels, len(self.sizes))
        self.wrongness = wrongness(self.logits, bank.labels)
        self.shares = (self.sizes / self.sizes.sum()).to(self.logits)
        self.logit_scale = _known(self.logits).var(0).sum().sqrt() + 1e-9
        known = _known(self.logits) / self.logit_scale
        counts = bank.labels.bincount(minlength=len(self.sizes)).clamp(min=1)
        members = F.one_hot(bank.labels, len(self.sizes)).to(known)
        deviations = known - (members.T @ known / counts[:, None])[bank.labels]
        self.usual_breadth = float(deviations.square().sum(1).median())

    def classes(self) -> Iterator[tuple[int, Bank]]:
        """Yield the samples of each class that is large enough. A very large one comes in several parts."""
        labels = self.read.labels[self.remaining]
        extras = self.remaining.split(labels.bincount(minlength=len(self.sizes)).tolist())
        load: list[tuple[int, Tensor]] = []
        for label in (self.sizes >= SMALLEST_CLASS).nonzero()[:, 0].tolist():
            for part in extras[label].chunk(max(1, -(-len(extras[label]) // REFERENCE))):
                if sum(len(ids) for _, ids in load) + len(part) > REFERENCE:
                    yield from self._loaded(load)
                    load = []
                load.append((label, part))
        yield from self._loaded(load)

    def others(self, label: int) -> Tensor:
        """Return the reference's rows with other labels."""
        return (self.reference.labels != label).nonzero()[:, 0]

    def propose(self, label: int, own: Bank, known: Tensor | None = None) -> list[Candidate]:
        """Return the groups in a class, most suspect first. ``known`` masks a further start."""
        trial = _Trial(self, label, own)
        doubted = torch.zeros_like(own.labels[:, None], dtype=torch.bool)
        for _ in range(2):
            doubt = trial(doubted).wrongness(doubted)
            doubted = doubt > 0.5
        starts = doubted[:, :0] if known is None else known[:, None].to(doubted)
        others = self.reference[trial.compared].vectors
        probes, scores, members = find_groups(own.vectors, others, self.maps, doubt[:, 0], starts)
        other_scores = probes(self.reference.vectors)[self.others(label)]
        return _candidates(label, own, scores, members, other_scores, trial(members), probes)

    def judge(
        self, label: int, own: Bank, scores: Tensor, members: Tensor, others: Tensor
    ) -> list[Candidate]:
        """Do as ``propose`` does, for groups that were found in another way. ``others`` are their scores."""
        return _candidates(label, own, scores, members, others, _Trial(self, label, own)(members))

    def without_remainders(self, groups: list[Candidate], own: Bank) -> list[Candidate]:
        """Leave out the honest part of a class whose other samples come from all over the data.

        The experiment judges such a group by the poison, and so says nothing about it.
        """
        logits = _known(self.opinion.logits(self.opinion.subjects(own.vectors))) / self.logit_scale
        logits, halfway = logits.cpu(), (1 + self.usual_breadth) / 2
        rests = (float(logits[~group.members].var(0, correction=0).sum()) for group in groups)
        pairs = zip(groups, rests, strict=True)
        return [group for group, rest in pairs if rest <= max(halfway, 2 * group.evidence.breadth)]

    def across(self, caught: Tensor) -> list[Candidate]:
        """Return groups that span the labels, as where a trigger sends each class to the next.

        No one label gives such a trigger away. But it is common among the samples whose label looks wrong
        and rare among the others, so those two sets take the place of a class and the rest.
        """
        free = ~torch.isin(self.reference.ids, caught.to(self.reference.ids))
        bank, logits, wrong = self.reference[free], self.logits[free], self.wrongness[free]
        if len(bank) < 5 * SMALLEST_CLASS:
            return []
        doubted = wrong >= wrong.topk(SMALLEST_CLASS).values[-1].clamp(max=0.5)
        if not (trusted := (~doubted).nonzero()[:, 0]).numel():
            return []
        vectors = bank[doubted].vectors, bank[trusted[:COMPARED]].vectors
        groups = find_groups(*vectors, self.maps, wrong[doubted] - 0.3, doubted[doubted, None][:, :0])
        scores = groups.probes(bank.vectors).index_put((doubted,), groups.scores)
        members = torch.zeros_like(scores, dtype=torch.bool).index_put((doubted,), groups.members)
        members |= regroup(scores, members)
        said = margins(logits, bank.labels), margins(logits, wrong_labels(bank.labels)), logits.argmax(1)
        given, if_wrong, guesses = (each[:, None].expand_as(scores) for each in said)
        rest = _known(logits) / self.logit_scale, self.shares, wrong.new_zeros(())
        experiment = Experiment(given, if_wrong, guesses, *rest, chance=1.0)
        found = _candidates(EVERY_CLASS, bank, scores, members, scores[trusted], experiment, groups.probes)
        labels = bank.labels.cpu()
        return [each for each in found if labels[each.members].bincount().max() <= 0.8 * each.members.sum()]

    def ask(self, bank: Bank) -> tuple[Tensor, Tensor]:
        """Return how wrong each label looks, and the other class that each sample looks most like."""
        logits = self.opinion.logits(self.opinion.subjects(bank.vectors))
        wrong = wrongness(torch.cat([self.logits, logits]), torch.cat([self.reference.labels, bank.labels]))
        return wrong[len(self.logits) :], logits.scatter(1, bank.labels[:, None], 3 * NEVER).argmax(1)

    def _loaded(self, load: list[tuple[int, Tensor]]) -> Iterator[tuple[int, Bank]]:
        ids = torch.cat([self.remaining[:0], *(part for _, part in load)])
        bank, start = self.read(ids) if len(ids) else self.reference[:0], 0
        for label, part in load:
            yield label, self.reference[self.reference.labels == label] + bank[start : start + len(part)]
            start += len(part)


class _Trial:
    """The experiment for one class: refit its mean without a group, and ask about its samples again."""

    def __init__(self, search: Search, label: int, own: Bank) -> None:
        self.search, self.label, others = search, label, search.others(label)
        self.compared, opinion = others[:COMPARED], search.opinion
        self.subjects = opinion.subjects(own.vectors)
        self.strangers = opinion.subjects(
            {name: search.reference.vectors[name][self.compared] for name in opinion.weights}
        )
        self.logits = opinion.logits(self.subjects)
        both = torch.cat([self.logits, search.logits[self.compared]])
        both[:, label] = 2 * NEVER
        self.rivals = both.max(1, keepdim=True)
        plain = (search.wrongness > PLAINLY_WRONG).float()
        usual, here = plain[others].mean() + 0.005, plain[search.reference.labels == label]
        self.excess = (here.sum() - usual * len(here)) / (usual * len(here) + 1).sqrt()

    def __call__(self, members: Tensor) -> Experiment:
        leads = class_logits(self.subjects, (~members).float(), self.strangers) - self.rivals.values
        count, search = len(members), self.search
        guesses = torch.where(leads[:count] > 0, self.label, self.rivals.indices[:count])
        logits, chance = (
            _known(self.logits) / search.logit_scale,
            1 - search.sizes[self.label] / search.sizes.sum(),
        )
        return Experiment(
            leads[:count], leads[count:], guesses, logits, search.shares, self.excess, float(chance)
        )


def _known(logits: Tensor) -> Tensor:
    """Zero the logits of the classes that are too small to have a mean."""
    return logits * (logits > NEVER)


def _candidates(
    label: int,
    own: Bank,
    scores: Tensor,
    members: Tensor,
    other_scores: Tensor,
    experiment: Experiment,
    probes: Probes | None = None,
) -> list[Candidate]:
    nearest = [neighbours(own.thumbnails), neighbours(own.vectors["edges"])]
    rows = weigh(scores, members, other_scores, experiment, nearest).cpu()
    top, _, valley, _ = valleys(scores, members)
    parts = own.ids, scores, members, experiment.wrongness(members), top, valley
    ids, scores, members, wrong, top, valley = (part.cpu() for part in parts)
    verdicts, found, seen = suspicion(rows), [], set()
    for index in verdicts.argsort(descending=True, stable=True).tolist():
        evidence, key = GroupEvidence(*rows[index].tolist()), members[:, index].numpy().tobytes()
        if key not in seen and SMALLEST <= evidence.size < len(ids):
            seen.add(key)
            cut = float(valley[index] if evidence.depth >= CLEAR else 0.55 * top[index])
            columns = scores[:, index], members[:, index], wrong[:, index]
            probe = probes and probes.column(index)
            found.append(Candidate(label, ids, *columns, cut, evidence, float(verdicts[index]), probe))
    return found
