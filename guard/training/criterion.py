"""The loss that the user chose, with a weight for each class and each sample."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Loss = Callable[[Tensor, Tensor], Tensor]
ClassWeight = Mapping[Any, float] | Sequence[float] | Tensor | str


@dataclass(frozen=True)
class Criterion:
    """Turns logits and targets, which are class indices or rows of probabilities, into one number.

    Attributes:
        loss: Returns one value for each sample, or their mean. None is cross-entropy.
        class_weights: One for each class, on the training device.
    """

    loss: Loss | None = None
    class_weights: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        return self.loss is None and self.class_weights is None

    @property
    def replayable(self) -> bool:
        """Whether it runs none of the user's Python."""
        return self.loss is None or type(self.loss).__module__.startswith("torch.nn.")

    def __call__(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.class_weights is not None:
            own = self.class_weights[targets] if targets.ndim == 1 else targets @ self.class_weights
            weights = own if weights is None else weights * own
        if weights is None:
            return self.loss(logits, targets).mean() if self.loss else F.cross_entropy(logits, targets)
        # Weighing the gradient, and not the value, also works for a loss that returns only its mean.
        weighed = logits.detach() + weights[:, None] * (logits - logits.detach())
        values = (
            self.loss(weighed, targets) if self.loss else F.cross_entropy(weighed, targets, reduction="none")
        )
        return values if values.ndim == 0 else (values + (weights - 1) * values.detach()).mean()


def per_sample(loss: Loss | None, label_smoothing: float) -> Loss | None:
    """Check ``compile``'s arguments, and return a loss that gives each sample's value if it can."""
    if not 0 <= label_smoothing < 1 or (loss is not None and label_smoothing):
        raise ValueError("label_smoothing must lie in [0, 1), and goes only with the default loss.")
    if not (loss is None or callable(loss)) or isinstance(loss, type):
        raise TypeError(f"loss must be a function of logits and targets, or a module, but got {loss!r}.")
    if label_smoothing:
        loss = nn.CrossEntropyLoss(label_smoothing=label_smoothing)
    if isinstance(loss, nn.CrossEntropyLoss):
        loss = copy.deepcopy(loss)
        loss.reduction = "none"
    return loss


def class_weights(given: ClassWeight, labels: Tensor, classes: int, names: Sequence[str] | None) -> Tensor:
    """Return one weight for each class. ``labels`` are those of the samples that training learns from."""
    if isinstance(given, str):
        if given != "balanced":
            raise ValueError(f"class_weight must be 'balanced', a dict or a sequence, but got {given!r}.")
        counts = labels.bincount(minlength=classes)
        return len(labels) / (counts.count_nonzero() * counts.clamp(min=1))
    if isinstance(given, Mapping):
        places: dict[Any, int] = {name: index for index, name in enumerate(names or ())}
        places |= {index: index for index in range(classes)}
        if unknown := [key for key in given if key not in places]:
            raise ValueError(f"class_weight has the key {unknown[0]!r}, which is no class's index or name.")
        by_index = {places[key]: weight for key, weight in given.items()}
        given = [by_index.get(index, 1.0) for index in range(classes)]
    weights = torch.as_tensor(given, dtype=torch.float32)
    if weights.shape != (classes,) or not (weights.isfinite().all() and weights.min() >= 0):
        raise ValueError(
            f"class_weight needs a finite weight of at least 0 for each of the {classes} classes."
        )
    return weights
