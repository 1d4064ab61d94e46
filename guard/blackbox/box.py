"""A query function, with its answers checked, counted and kept."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from guard.blackbox.journal import Journal
from guard.data.convert import as_tensor, to_8_bits

QueryFn = Callable[[Tensor], Any]

BATCH_SIZE = 128
SMALLEST_PROBABILITY = 1e-30
WITNESSES = 4


class BudgetSpentError(RuntimeError):
    """The next batch would exceed the budget, so it was not sent."""


class BlackBox:
    """Calls a query function in batches, and returns log-probabilities whatever form it answers in.

    Args:
        query_fn: The model, or None to take every answer from the journal.
        classes: How many scores it must give per image.
        logits: Set where the answers are known to be logits. Otherwise the first ones decide.
        budget: The most images that may ever be sent, counting those that the journal has paid for.
        journal: Keeps the answers, and gives back those that it already has.
        on_queries: Told the size of each batch answered.

    Attributes:
        queries: The number of images sent so far.
    """

    def __init__(
        self,
        query_fn: QueryFn | None,
        classes: int,
        *,
        logits: bool = False,
        budget: float = math.inf,
        journal: Journal | None = None,
        on_queries: Callable[[int], None] | None = None,
    ) -> None:
        if not (callable(query_fn) or (query_fn is None and journal)):
            raise TypeError(
                f"query_fn must be a function from images to scores, but got {type(query_fn).__name__}. "
                "guard.blackbox makes one from a model."
            )
        if isinstance(query_fn, nn.Module) and any(layer.training for layer in query_fn.modules()):
            raise ValueError("The module is in training mode. Pass guard.blackbox.from_torch(module).")
        self.query_fn, self.classes, self.on_queries = query_fn, classes, on_queries
        self.budget, self.journal = budget, journal
        self.queries = journal.spent if journal else 0
        self._floor: float | None = None  # For probabilities, what a zero stands for.
        self._form_known = logits

    def __call__(self, images: Tensor) -> Tensor:
        scores = torch.cat([self._answer(to_8_bits(part)) for part in images.split(BATCH_SIZE)])
        if not self._form_known:
            self._floor, self._form_known = _probability_floor(scores), True
        if self._floor is not None:
            scores = scores.clamp(min=self._floor).log()
        return scores.log_softmax(1).clamp(min=math.log(SMALLEST_PROBABILITY))

    def check_same_model(self, images: Tensor) -> None:
        """Refuse a journal of another model's answers, which would give that model's verdict.

        It asks about mixtures of the images, on which no two models agree.
        """
        if self.journal is None or self.query_fn is None:
            return
        mixtures = to_8_bits(images[: 3 * WITNESSES].unflatten(0, (WITNESSES, 3)).mean(1))
        before, now = self.journal.get(mixtures), self._send(mixtures)
        if before is None:
            self.journal.put(mixtures, now)
        elif before.shape != now.shape or not torch.allclose(before, now, rtol=0.01, atol=0.015):
            raise ValueError(
                f"{self.journal.path} holds the answers of another model, or of other preprocessing. "
                "Delete it, or name another file."
            )

    def _answer(self, images: Tensor) -> Tensor:
        scores = self.journal.get(images) if self.journal else None
        if scores is None:
            scores = self._send(images)
            if self.journal:
                self.journal.put(images, scores)
        if self.on_queries:
            self.on_queries(len(images))
        return scores

    def _send(self, images: Tensor) -> Tensor:
        if self.query_fn is None or self.queries + len(images) > self.budget:
            raise BudgetSpentError
        self.queries += len(images)
        if self.journal:
            self.journal.spend(len(images))
        with torch.no_grad():
            answer = self.query_fn(images.clone(memory_format=torch.contiguous_format))
        try:
            scores = as_tensor(answer).detach().to("cpu", torch.float32, copy=True)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"query_fn must return a tensor or array of scores, not this {type(answer).__name__}."
            ) from error
        if scores.shape != (len(images), self.classes):
            hint = (
                "A scan needs confidences, not labels."
                if scores.numel() == len(images)
                else "If the model has more classes than the clean data, fit the detector with classes=."
            )
            raise ValueError(
                f"query_fn returned shape {tuple(scores.shape)} for {len(images)} images. Expected "
                f"({len(images)}, {self.classes}): a probability or logit for each class. {hint}"
            )
        if not scores.amax(1).isfinite().all():
            raise ValueError("query_fn returned NaN or infinite scores.")
        return scores


def _probability_floor(scores: Tensor) -> float | None:
    """Return what a probability of zero stands for, or None if these are logits."""
    if len(scores) > 1 and len(scores.sort(1).values.unique(dim=0)) == 1 and len(scores.unique()) == 2:
        raise ValueError("query_fn returned only two values. A scan needs confidences, not labels.")
    # Rounded or top-k probabilities need not sum to 1, but logits do not stay within [0, 1].
    percentages = bool((scores.sum(1) - 100).abs().max() < 5)
    if scores.min() < 0 or not (scores.max() <= 1 + 1e-4 or percentages):
        return None
    if scores.min() > 0 or scores.max() == 0:
        return SMALLEST_PROBABILITY
    return max(float(scores[scores > 0].min()) / 4, SMALLEST_PROBABILITY)


def check_accuracy(answers: Tensor, labels: Tensor) -> float:
    """Return the accuracy on clean images. Near chance a scan would find nothing, so that is refused."""
    predicted = answers.argmax(1)
    accuracy = float((predicted == labels).float().mean())
    # What these same predictions would score on shuffled labels.
    shares = [values.bincount(minlength=answers.shape[1]) / len(labels) for values in (predicted, labels)]
    chance = float(shares[0] @ shares[1])
    noise = math.sqrt(chance * (1 - chance) / len(labels))
    if accuracy <= chance + max(3 * noise, 0.15 * (1 - chance)):
        raise ValueError(
            f"The model gets {accuracy:.0%} of the clean images right, and chance is {chance:.0%}, so a "
            "scan would mean nothing. query_fn receives RGB images in [0, 1]: check its pixel range and "
            "normalisation, its channel order, and that its classes are in the order of the labels."
        )
    return accuracy
