"""When the backbone leans to a target, poison is left in that class. Look for it again, between epochs."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from guard.data import Feed, Survey
from guard.defend.guided import GuidedStep
from guard.seeding import seeded
from guard.trap.context import Context
from guard.trap.findings import MISLABELLED, POISONED, Finding
from guard.trap.report import Report
from guard.trap.self_training import RANDOM_VIEWS, learn_triggers, trigger_odds
from guard.trap.trap import new_decoy
from guard.trap.views import shrunk_copy


class SecondLine:
    """Teaches a new decoy the poison that is known, and traps the other samples in which it sees the trigger.

    Args:
        step: What trains the backbone. Its memory holds all that is found here, so a backup keeps it.
        report: What the search found. A person's decisions in it stand.
        feed: The training data.
        found: Its survey.
        context: Where the decoy works.
    """

    def __init__(self, step: GuidedStep, report: Report, feed: Feed, found: Survey, context: Context) -> None:
        self.memory, self.targets, self.searched = step.memory, step.pressure.targets, report
        self.feed, self.found, self.context = feed, found, context
        self.open = torch.from_numpy(report.kept & ~report.decided(True))
        self.memory["exhausted"] = torch.zeros(len(self.targets), dtype=torch.bool)

    def __call__(self) -> None:
        """Search each class that has leaned since the last call, unless that has proved fruitless."""
        leaned = torch.tensor(self.context.ranks.gather(self.memory["leaned"].tolist()), dtype=torch.bool)
        due = leaned.any(0) & ~self.memory["exhausted"]
        labels, beliefs = self.found.labels, self.memory["beliefs"]
        self.memory["leaned"].zero_()
        if not due.any():
            return
        targets = torch.tensor(self.targets, dtype=torch.long)[due]
        here = torch.isin(labels, targets)
        known = (here & torch.from_numpy(self.report.status == POISONED)).nonzero()[:, 0]
        ids = (here & self.open & (beliefs <= 0.5)).nonzero()[:, 0]
        if not len(known) or not len(ids):
            return
        with seeded(self.context.seed, "second line", len(known)):
            chances = self._chances(known, ids, targets)
        gained = ids[chances > 0.5]
        self.memory["beliefs"] = beliefs.index_put((gained,), chances[chances > 0.5])
        self.memory["exhausted"][due] = ~torch.isin(targets, labels[gained])

    @property
    def report(self) -> Report:
        """The search's report, with the samples that were found since."""
        report, beliefs = self.searched, self.memory["beliefs"]
        if not (gained := (self.open & (beliefs > 0.5)).numpy()).any():
            return report
        findings = [
            Finding([label], np.flatnonzero(gained & (report.labels == label)), POISONED, MISLABELLED)
            for label in np.unique(report.labels[gained]).tolist()
        ]
        return replace(
            report,
            scores=np.where(gained, beliefs.numpy(), report.scores),
            findings=[*report.findings, *findings],
            notes=[*report.notes, f"{gained.sum():,} of the poisoned samples were found during training."],
        )

    def _chances(self, known: Tensor, ids: Tensor, targets: Tensor) -> Tensor:
        """Return the probability that each of ``ids`` carries its class's trigger."""
        labels, context, feed = self.found.labels, self.context, self.feed.on(self.context.device)
        feed = shrunk_copy(feed, labels, context) or feed
        decoy = learn_triggers(new_decoy(self.found), feed, labels, known, context.seed, context)
        odds = trigger_odds(decoy, [feed] * RANDOM_VIEWS, ids, targets.tolist(), context)
        return odds[labels[ids, None] == targets].sigmoid()
