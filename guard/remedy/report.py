"""What a repair did."""

from dataclasses import asdict, dataclass, field
from typing import Any

from guard.text import html_block, name_class


@dataclass(frozen=True)
class RepairReport:
    """What a repair aimed at, and what it cost. It cannot say whether the backdoor is gone: scan for that.

    Attributes:
        accuracy_before: On the held-out images, as a share.
        accuracy_after: The same, after the repair.
        held_out: How many clean images were kept from the search and the training.
        trained_on: How many were trained on.
        disputed: How many of the first suspect's were left out, because the encoder disputed their labels.
        suspects: The classes that were trained against most, in order. A clean model has some too.
        used_trigger: Whether a verdict's trigger was among the edits.
        absent: The classes of which the data held no image.
        class_names: Each class's name, if known.
    """

    accuracy_before: float
    accuracy_after: float
    held_out: int
    trained_on: int
    disputed: int
    suspects: list[int]
    used_trigger: bool
    absent: list[int]
    class_names: list[str] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return every field in a form that JSON can hold."""
        return asdict(self)

    def __str__(self) -> str:
        against = "the scan's trigger and others" if self.used_trigger else "trial triggers"
        lines = [
            f"Trained on {self.trained_on:,} images against {against}, most of all toward class "
            f"{name_class(self.suspects[0], self.class_names)}.",
            f"Accuracy went from {self.accuracy_before:.1%} to {self.accuracy_after:.1%}, "
            f"on {self.held_out:,} held-out images.",
        ]
        if self.disputed:
            lines.append(
                f"Left out, since the encoder disputes their labels: {self.disputed:,} of the images."
            )
        if self.absent:
            lines.append(f"No image shows {len(self.absent):,} of the classes, so their accuracy is unknown.")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return html_block(str(self))
