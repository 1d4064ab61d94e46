"""Tell whether the model that answers now is the one that answered before."""

from collections.abc import Callable

import torch
from torch import Tensor

from guard.blackbox.forms import Form

WITNESSES = 4
REPEATS = 4  # Of the witnesses, to measure how random a model is.
MOST_NOISE = 0.2  # As a share of the spread of the log-probabilities. Uniform answers lie at a distance of 1.


class ModelChangedError(ValueError):
    """The answers of a scan do not all come from one model."""


def mixtures(images: Tensor) -> Tensor:
    """Return the witnesses: blends of three images each, on which two models are unlikely to agree."""
    return images[torch.arange(3 * WITNESSES) % len(images)].unflatten(0, (WITNESSES, 3)).mean(1)


class Testimony:
    """A model's first answer about the witnesses, to compare later ones with.

    Attributes:
        noise: How far the model's answers have been seen to stray from each other.
    """

    def __init__(self, first: Tensor) -> None:
        self.first, self.noise, self._form = first, 0.0, Form.of(first)
        self._reference = self._centred(first)
        given = first[first.isfinite()]
        self._rounding = 0.011 * float(given.max() - given.min())  # Another device, or a flipped last digit.

    def holds(self, ask: Callable[[], Tensor]) -> bool:
        """Ask again. Only if the answer differs is the question repeated, to see if chance explains that."""
        now = ask()
        if now.shape != self.first.shape:
            return False
        if torch.allclose(now, self.first, 0, self._rounding):
            return True
        if self._size(self._centred(now) - self._reference) <= 3 * self.noise:
            return True
        repeats = torch.stack([self._centred(each) for each in (now, *(ask() for _ in range(REPEATS - 1)))])
        self.noise = max(self.noise, self._size(repeats.std(0)))
        return self.noise <= MOST_NOISE and self._size(repeats.mean(0) - self._reference) <= 4 * self.noise

    def _centred(self, scores: Tensor) -> Tensor:
        log_p = self._form.read(scores)
        return log_p - log_p.mean(1, keepdim=True)

    def _size(self, difference: Tensor) -> float:
        return float(difference.norm() / self._reference.norm().clamp(min=1e-9))
