"""The classes of a model that names them in its answers, when nobody has said which there are."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.models.answers import Labelled, class_number, in_class_order

ROOM = 1024


class Vocabulary:
    """Gives each label a column when it first appears. A label that is a number takes that column.

    An answer with only the best few classes never says how many there are, so tables have ``ROOM`` columns.
    """

    def __init__(self, labels: Sequence[str] = ()) -> None:
        if not isinstance(labels, list | tuple) or not all(isinstance(label, str) for label in labels):
            raise ValueError("The saved answers' list of labels is damaged.")
        self.labels = list(labels)

    @property
    def names(self) -> list[str] | None:
        """Each column's name so far, or None where the labels are numbers."""
        return None if all(class_number(label) is not None for label in self.labels) else list(self.labels)

    def learn(self, answers: Labelled) -> bool:
        """Take in any new labels, and return whether there were some."""
        new = sorted({label for row in answers for label in row}.difference(self.labels))
        numbered = bool(self.labels) and not self.names
        self.labels += new
        if self.width > ROOM or (numbered and self.names):
            raise ValueError(
                f"The model's labels must be up to {ROOM:,} names, or numbers below that. For any others, "
                "give the classes, with classes= or --classes."
            )
        return bool(new)

    @property
    def width(self) -> int:
        return (
            len(self.labels)
            if self.names
            else max((class_number(each) or 0 for each in self.labels), default=0) + 1
        )

    def table(self, answers: Labelled) -> Tensor:
        return self.padded(in_class_order(answers, self.width, self.names))

    def padded(self, scores: Tensor) -> Tensor:
        return F.pad(scores, [0, ROOM - scores.shape[1]], value=-torch.inf)

    def trimmed(self, scores: Tensor) -> Tensor:
        return scores[:, : self.width]

    def columns(self, scores: Tensor) -> int | None:
        """Return the number of classes if these answers all score the same two or more, or else None."""
        given = scores.isfinite()
        return int(given[0].nonzero().max()) + 1 if (given == given[0]).all() and given[0].sum() > 1 else None
