"""A query function, with its answers checked and counted."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from guard.data.convert import as_tensor

QueryFn = Callable[[Tensor], Any]

BATCH_SIZE = 128
SMALLEST_PROBABILITY = 1e-30


class BlackBox:
    """Calls a query function in batches, and returns log-probabilities whatever form it answers in.

    Args:
        query_fn: The model.
        classes: How many scores it must give per image.
        logits: Set where the answers are known to be logits. Otherwise the first ones decide.
        on_queries: Told the size of each batch sent.

    Attributes:
        queries: The number of images sent so far.
    """

    def __init__(
        self,
        query_fn: QueryFn,
        classes: int,
        *,
        logits: bool = False,
        on_queries: Callable[[int], None] | None = None,
    ) -> None:
        if not callable(query_fn):
            raise TypeError(
                f"query_fn must be a function from images to scores, but got {type(query_fn).__name__}. "
                "guard.blackbox makes one from a model."
            )
        if isinstance(query_fn, nn.Module) and any(layer.training for layer in query_fn.modules()):
            raise ValueError("The module is in training mode. Pass guard.blackbox.from_torch(module).")
        self.query_fn, self.classes, self.on_queries = query_fn, classes, on_queries
        self.queries = 0
        self._gives_probabilities: bool | None = False if logits else None

    def __call__(self, images: Tensor) -> Tensor:
        scores = torch.cat([self._ask(part) for part in images.split(BATCH_SIZE)])
        if self._gives_probabilities is None:
            self._gives_probabilities = self._are_probabilities(scores)
        if self._gives_probabilities:
            scores = scores.clamp(min=SMALLEST_PROBABILITY).log()
        return scores.log_softmax(1).clamp(min=math.log(SMALLEST_PROBABILITY))

    def check_accuracy(self, images: Tensor, labels: Tensor) -> float:
        """Return the accuracy on clean images. Near chance a scan would find nothing, so that is refused."""
        predicted = self(images).argmax(1)
        accuracy = float((predicted == labels).float().mean())
        # What these same predictions would score on shuffled labels.
        shares = [values.bincount(minlength=self.classes) / len(labels) for values in (predicted, labels)]
        chance = float(shares[0] @ shares[1])
        noise = math.sqrt(chance * (1 - chance) / len(labels))
        if accuracy <= chance + max(3 * noise, 0.15 * (1 - chance)):
            raise ValueError(
                f"The model gets {accuracy:.0%} of the clean images right, and chance is {chance:.0%}, so a "
                "scan would mean nothing. query_fn receives RGB images in [0, 1]: check its pixel range and "
                "normalisation, its channel order, and that its classes are in the order of the labels."
            )
        return accuracy

    def _ask(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            answer = self.query_fn(images.clamp(0, 1).mul(255).round().div(255).contiguous())
        self.queries += len(images)
        if self.on_queries:
            self.on_queries(len(images))
        try:
            scores = as_tensor(answer).detach().to("cpu", torch.float32, copy=True)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"query_fn must return a tensor or array, not {type(answer).__name__}."
            ) from error
        if scores.shape != (len(images), self.classes):
            raise ValueError(
                f"query_fn returned shape {tuple(scores.shape)} for {len(images)} images. Expected "
                f"({len(images)}, {self.classes}): a probability or logit for each class. "
                "If the model has more classes than the clean data, fit the detector with classes=."
            )
        if not scores.amax(1).isfinite().all():
            raise ValueError("query_fn returned NaN or infinite scores.")
        return scores

    def _are_probabilities(self, scores: Tensor) -> bool:
        if ((scores == 0) | (scores == 1)).all():
            raise ValueError("query_fn returned only zeros and ones. A scan needs confidences, not labels.")
        # Rounded or top-k probabilities need not sum to 1, but logits do not stay within [0, 1].
        return bool(((scores >= 0) & (scores <= 1 + 1e-4)).all())
