"""A group of samples that stand apart, and the words for what they are."""

from dataclasses import dataclass

import numpy as np

# A sample's status.
FIT, POISONED, DOUBTFUL, UNREAD = "fit", "poisoned", "doubtful", "unread"
CLEARED, DROPPED = "cleared", "dropped"  # A suspect that a person kept, and a fit sample that they dropped.
# A finding's kind.
MISLABELLED, CLEAN_LABEL, ALL_TO_ALL, UNCONFIRMED = "mislabelled", "clean-label", "all-to-all", "unconfirmed"
LABEL_NOISE = "label-noise"


@dataclass(frozen=True, eq=False)
class Finding:
    """A group of samples that stand apart.

    Attributes:
        classes: The labels that they bear.
        members: Their indices in the data set.
        status: "poisoned" or "doubtful", or "fit" for label noise.
        kind: What they seem to be: "mislabelled", "clean-label", "all-to-all", "unconfirmed" or
            "label-noise".
        kept: Whether they are trained on all the same.
    """

    classes: list[int]
    members: np.ndarray
    status: str
    kind: str
    kept: bool = False


def classes_of(findings: list[Finding]) -> list[int]:
    return sorted({label for finding in findings for label in finding.classes})
