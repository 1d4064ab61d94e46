"""What ``Defend`` found in the training data."""

from dataclasses import dataclass

import numpy as np

SEARCHED = "patches, overlays, stripes, warps and changes of texture that are tied to one label"


@dataclass(frozen=True, eq=False)
class Report:
    """The trap's findings.

    Attributes:
        scores: One per sample of the data set, from 0 to 1. Suspects score above 0.5, and members of
            a doubtful group about 0.4. Samples that the loader's sampler never draws have NaN.
        targets: The classes that a confirmed trigger leads to.
        clean_label_targets: Those of them whose poisoned samples seem to be labelled correctly.
        doubtful: Classes with a group that stands sharply apart but could not be confirmed as poison.
            It was trained on as usual, so look at its samples.
    """

    scores: np.ndarray
    targets: list[int]
    clean_label_targets: list[int]
    doubtful: list[int]

    @property
    def poisoned(self) -> bool:
        """Whether a backdoor was confirmed. False means none was found, not that there is none."""
        return bool(self.targets)

    @property
    def inconclusive(self) -> bool:
        """Whether some class is doubtful."""
        return bool(self.doubtful)

    @property
    def suspects(self) -> list[int]:
        """Indices into the data set, in order, of the samples that seem to be poisoned."""
        return np.flatnonzero(self.scores > 0.5).tolist()

    def __str__(self) -> str:
        lines = []
        if self.poisoned:
            count = f"{len(self.suspects):,} of {int(np.isfinite(self.scores).sum()):,}"
            lines.append(f"Poisoned: {count} samples carry a trigger for {_classes(self.targets)}.")
        if self.inconclusive:
            lines.append(
                f"Inconclusive: part of {_classes(self.doubtful)} stands sharply apart, but could not be "
                "confirmed as poison, and was trained on. Look at the samples that score about 0.4."
            )
        return "\n".join(lines) or f"No backdoor found. Searched for {SEARCHED}."


def _classes(labels: list[int]) -> str:
    return f"{'class' if len(labels) == 1 else 'classes'} {', '.join(map(str, labels))}"
