"""What ``Defend`` found in the training data."""

from dataclasses import dataclass

import numpy as np

from guard.text import html_block, name_class

MOST_NAMED = 10
SEARCHED = (
    "patches, overlays, stripes, warps and changes of texture that are tied to a label, or to wrong labels"
)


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
        class_names: Each class's name, if the data had any.
        unindexed: Why samples cannot be named, if they cannot.
    """

    scores: np.ndarray
    targets: list[int]
    clean_label_targets: list[int]
    doubtful: list[int]
    class_names: list[str] | None = None
    unindexed: str = ""

    @property
    def poisoned(self) -> bool:
        """Whether a backdoor was confirmed. False means none was found, not that there is none."""
        return bool(self.targets)

    @property
    def inconclusive(self) -> bool:
        """Whether some class is doubtful."""
        return bool(self.doubtful)

    @property
    def outcome(self) -> str:
        """One of "poisoned", "inconclusive" and "no backdoor found"."""
        return "poisoned" if self.poisoned else "inconclusive" if self.inconclusive else "no backdoor found"

    @property
    def suspects(self) -> list[int]:
        """Indices into the data set, in order, of the samples that seem to be poisoned."""
        if self.unindexed:
            raise RuntimeError(f"The suspects cannot be named, because {self.unindexed}")
        return np.flatnonzero(self.scores > 0.5).tolist()

    def __str__(self) -> str:
        lines = []
        if self.poisoned:
            count = f"{int((self.scores > 0.5).sum()):,} of {int(np.isfinite(self.scores).sum()):,}"
            lines.append(f"Poisoned: {count} samples carry a trigger for {self._classes(self.targets)}.")
            lines += [f"They cannot be named, because {self.unindexed}"] if self.unindexed else []
        if self.inconclusive:
            lines.append(
                f"Inconclusive: part of {self._classes(self.doubtful)} stands sharply apart, but could not "
                "be confirmed as poison, and was trained on. Look at the samples that score about 0.4."
            )
        return "\n".join(lines) or f"No backdoor found. Searched for {SEARCHED}."

    def _repr_html_(self) -> str:
        return html_block(str(self))

    def _classes(self, labels: list[int]) -> str:
        names = ", ".join(name_class(label, self.class_names) for label in labels[:MOST_NAMED])
        rest = f" and {len(labels) - MOST_NAMED} more" if len(labels) > MOST_NAMED else ""
        return f"{'class' if len(labels) == 1 else 'classes'} {names}{rest}"
