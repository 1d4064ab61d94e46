"""Turn what a backbone returns into logits, by a rule that is settled before training starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from guard.models.answers import UNNAMED, named_outputs
from guard.models.outputs import are_probabilities, candidates, choose

FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "logits": lambda scores: scores,
    "probabilities": lambda scores: scores.float().clamp(min=1e-30).log(),
    "sigmoids": lambda scores: scores.float().logit(1e-7),
}


@dataclass(frozen=True)
class Source:
    """One of a backbone's outputs, by its name, and which of ``FORMS`` it has."""

    name: str = UNNAMED
    form: str = "logits"

    @classmethod
    def find(
        cls, answer: Any, images: int, layers: Sequence[Tensor], output: str | None, classes: int | None
    ) -> "Source":
        """Find the scores in an answer, given what each linear layer and convolution put out on the way."""
        found = candidates(answer, images, output if len(named_outputs(answer)) > 1 else None)
        name = choose(found, classes)
        scores = found[name]
        if not isinstance(scores, Tensor) or not isinstance(named_outputs(answer).get(name), Tensor):
            raise ValueError("The backbone must return a tensor with a logit for every class.")
        if scores.shape[1] > 1 and are_probabilities(scores):
            return cls(name, "probabilities")
        squashed = any(same_values(layer.sigmoid(), scores) for layer in layers)
        return cls(name, "sigmoids" if squashed else "logits")

    def __call__(self, answer: Any) -> Tensor:
        scores = answer if isinstance(answer, Tensor) else named_outputs(answer)[self.name]
        if scores.ndim != 2:
            scores = scores.reshape(scores.shape[0], -1)
        logits = FORMS[self.form](scores)
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


@dataclass(frozen=True)
class Readout:
    """Where a backbone's logits are. ``dissect`` finds that out, so that using it reads no value.

    Attributes:
        output: The output that the user chose, if any.
        sources: Where they are in eval mode and in training mode. None until the backbone has been seen.
    """

    output: str | int | None = None
    sources: tuple[Source, Source] | None = None

    def __call__(self, answer: Any, training: bool = False) -> Tensor:
        """Return N×K logits. One output for two classes becomes the second of two."""
        if self.sources is not None:
            return self.sources[training](answer)
        if isinstance(answer, Tensor):
            return answer
        images = max(len(value) for value in named_outputs(answer).values() if getattr(value, "ndim", 0))
        return Source.find(answer, images, (), self.name, None)(answer)

    @property
    def name(self) -> str | None:
        """The output in use, or None if there is no choice or none has been made."""
        if self.output is not None:
            return str(self.output)
        return (self.sources[0].name or None) if self.sources else None


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(first.flatten(), second.flatten())
