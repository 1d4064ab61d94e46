"""Set a trap on each view of the data, and join their reports."""

import copy

import numpy as np
from torch import Tensor

from guard.data import Feed, Survey, as_feed, survey
from guard.data.corners import Fit, corner_fits, corner_view, paths_of
from guard.defend.report import Report
from guard.defend.trap import Trap
from guard.models.decoy import ConvDecoy


class Inspection:
    """The trap on the data as it is given and, for files of mixed sizes, those on their corners.

    Args:
        decoy: An untrained decoy, on the device to work on.
        found: The survey of the training data.
        seed: Fixes the decoys' training.
        verbose: As in ``fit``.
    """

    def __init__(self, decoy: ConvDecoy, found: Survey, seed: int, verbose: int) -> None:
        self.untrained, self.found = copy.deepcopy(decoy), found
        self.trap = Trap(decoy, found, seed, verbose)
        self.others: list[tuple[Fit, Trap]] = []  # Those that caught something.

    def spring(self, feed: Feed) -> Report:
        reports = [self.trap.spring(feed)]
        for fit in corner_fits(feed.dataset) if self.found.examples.shape[1] in (1, 3) else ():
            view, decoy = self._view(feed, self.found.labels, fit), copy.deepcopy(self.untrained)
            found = survey(view)
            decoy.adapt(found.examples)
            trap = Trap(decoy, found, self.trap.seed, self.trap.verbose)
            reports.append(trap.spring(view))
            if reports[-1].poisoned:
                self.others.append((fit, trap))
        targets = {target for report in reports for target in report.targets}
        mislabelled = {t for report in reports for t in report.targets if t not in report.clean_label_targets}
        return Report(
            np.max([report.scores for report in reports], 0),
            sorted(targets),
            sorted(targets - mislabelled),
            sorted({label for report in reports for label in report.doubtful} - targets),
        )

    def untrapped(self, feed: Feed, labels: Tensor) -> Tensor:
        """Return the indices of the samples of other data, such as validation data, that show no trigger."""
        ids = self.trap.untrapped(feed, labels)
        for fit, trap in self.others if paths_of(feed.dataset) else ():
            ids = trap.untrapped(self._view(feed, labels, fit).select(ids), labels) if len(ids) else ids
        return ids

    def _view(self, feed: Feed, labels: Tensor, fit: Fit) -> Feed:
        shape = tuple(self.found.examples.shape[1:])
        return as_feed(corner_view(feed.dataset, labels, shape, fit)).select(feed.ids)
