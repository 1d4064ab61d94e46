"""The experiment: what would a group's images be called, had the classifier never seen the group?"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.bank import Bank
from guard.trap.groups import median_of
from guard.trap.opinion import NEVER, Opinion, class_logits, wrong_labels, wrongness

COMPARED = 768
PLAINLY_WRONG = 0.75


class Logits(NamedTuple):
    """N×T logits of some samples' labels and of their best rivals, less the mean over the classes."""

    label: Tensor
    rival: Tensor

    @property
    def margins(self) -> Tensor:
        return self.label - self.rival


class Experiment(NamedTuple):
    """What the second opinion says of N samples, after it has been refitted without each of T groups.

    Attributes:
        given: Of those samples.
        wrong: Of samples whose labels are known to be wrong.
        guesses: N×T, the class that it would choose.
        rivals: N×K logits of the other classes, scaled so that they usually vary by 1 within a class.
        subjects: N×D, what it judges by.
        strangers: The same for samples of other classes.
        shares: Each class's share of the data.
        excess: As in ``GroupEvidence``.
        chance: The share of images, drawn from all of the data, for which the group's label is wrong.
    """

    given: Logits
    wrong: Logits
    guesses: Tensor
    rivals: Tensor
    subjects: Tensor
    strangers: Tensor
    shares: Tensor
    excess: Tensor
    chance: float

    def wrongness(self, members: Tensor, logits: Logits | None = None) -> Tensor:
        """N×T, from 0, as is usual in the rest of the class, to 1, as is usual for a wrong label."""
        right, wrong = median_of(self.given.margins, ~members), self.wrong.margins.median(0).values
        return (right - (logits or self.given).margins) / (right - wrong).clamp(min=1e-6)


class Reference:
    """A sample of all classes, and the second opinion that was fitted on it."""

    def __init__(self, bank: Bank, sizes: Tensor) -> None:
        self.bank, (self.opinion, self.logits) = bank, Opinion.fit(bank.vectors, bank.labels, len(sizes))
        self.subjects, self.wrongness = (
            self.opinion.subjects(bank.vectors),
            wrongness(self.logits, bank.labels),
        )
        self.shares = (sizes / sizes.sum()).to(self.logits)
        known, members = _known(self.logits), F.one_hot(bank.labels, len(sizes)).to(self.logits)
        means = members.T @ known / members.sum(0).clamp(min=1)[:, None]
        self.variances = (known - means[bank.labels]).square().mean(0) + 1e-18

    def others(self, label: int) -> Tensor:
        """Return the rows with other labels."""
        return (self.bank.labels != label).nonzero()[:, 0]

    def ask(self, bank: Bank) -> tuple[Tensor, Tensor]:
        """Return how wrong each label looks, and the other class that each sample looks most like."""
        logits = self.opinion.logits(self.opinion.subjects(bank.vectors))
        wrong = wrongness(torch.cat([self.logits, logits]), torch.cat([self.bank.labels, bank.labels]))
        return wrong[len(self.logits) :], logits.scatter(1, bank.labels[:, None], 2 * NEVER).argmax(1)

    def across(self, rows: Tensor, strangers: Tensor, groups: int) -> Experiment:
        """Return the experiment for groups that span the labels, which are too thin to bend any class."""
        labels, known = self.bank.labels[rows], _known(self.logits[rows])
        centred = self.logits[rows] - known @ self.shares[:, None]
        centred = centred.clamp(min=centred.masked_fill(centred < NEVER, 0).amin())

        def said(labels: Tensor) -> Logits:
            parts = (
                centred.gather(1, labels[:, None]),
                centred.scatter(1, labels[:, None], NEVER).amax(1, True),
            )
            return Logits(*(part.expand(-1, groups) for part in parts))

        guesses, rivals = centred.argmax(1, True).expand(-1, groups), known / self.variances.sum().sqrt()
        rest = self.subjects[rows], self.subjects[strangers], self.shares, known.new_zeros(())
        return Experiment(said(labels), said(wrong_labels(labels)), guesses, rivals, *rest, chance=1.0)


class Trial:
    """The experiment for some samples of one class. Call it with groups, to refit its mean without each."""

    def __init__(self, reference: Reference, label: int, subjects: Tensor) -> None:
        self.reference, self.label, self.others = reference, label, reference.others(label)
        self.compared = self.others[:COMPARED]
        self.subjects, self.strangers = subjects, reference.subjects[self.compared]
        logits = torch.cat([reference.opinion.logits(subjects), reference.logits[self.compared]])
        logits[:, label] = 2 * NEVER
        self.best, self.rivals = logits.max(1, keepdim=True), _known(logits)
        plain = (reference.wrongness > PLAINLY_WRONG).float()
        usual, here = plain[self.others].mean() + 0.005, plain[reference.bank.labels == label]
        self.excess = (here.sum() - usual * len(here)) / (usual * len(here) + 1).sqrt()

    def __call__(self, members: Tensor, carriers: Tensor | None = None) -> Experiment:
        """``carriers`` marks those of the first samples of other classes that show what a group shares."""
        reference, count, share = self.reference, len(members), self.reference.shares[self.label]
        own = class_logits(self.subjects, (~members).float(), self.strangers)
        drawn = torch.zeros_like(own)
        if carriers is not None:  # They draw the other classes' means towards the group.
            residuals = reference.subjects - reference.opinion.means[reference.bank.labels]
            shift = residuals[self.others[: len(carriers)]].T @ carriers.float() / len(carriers)
            drawn = torch.cat([self.subjects @ shift, self.strangers @ shift])
        centre = self.rivals @ reference.shares[:, None] - (1 - share) * drawn + share * _known(own)
        label, rival = own - centre, self.best.values - drawn - centre
        guesses = torch.where(label > rival, self.label, self.best.indices)[:count]
        usual = (reference.variances.sum() - reference.variances[self.label]).clamp(min=1e-18).sqrt()
        said = Logits(label[:count], rival[:count]), Logits(label[count:], rival[count:]), guesses
        seen = self.rivals[:count] / usual, self.subjects, self.strangers
        return Experiment(*said, *seen, reference.shares, self.excess, float(1 - share))


def _known(logits: Tensor) -> Tensor:
    """Zero the logits of the classes that are too small to have a mean."""
    return logits * (logits > NEVER)
