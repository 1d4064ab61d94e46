"""The result of a scan."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from guard.data import as_images, require_unit_range
from guard.detect.families import FAMILIES
from guard.text import html_block, name_class


@dataclass(frozen=True)
class Trigger:
    """A prompt that sets the backdoor off. It need not look like the attacker's own trigger.

    Attributes:
        family: Its kind, such as "patch".
        prompt: The numbers that define it within its family.
        shape: The C×H×W of the images that it fits.
        target: Where it sends images; None if each class goes to another.
        success: The share of held-out images, not already there, that it sent there.
    """

    family: str
    prompt: tuple[float, ...]
    shape: tuple[int, int, int]
    target: int | None
    success: float

    def apply(self, images: Any) -> Tensor:
        """Return a batch of images, given as uint8 or in [0, 1], with the trigger on each."""
        x = as_images(images)
        require_unit_range(x, "Normalise after the trigger.")
        if x.shape[1:] != tuple(self.shape):
            raise ValueError(f"This trigger fits images of shape {self.shape}, not {tuple(x.shape[1:])}.")
        prompts = torch.tensor(self.prompt).expand(len(x), -1)
        return (
            FAMILIES[self.family](self.shape).apply(prompts, x.to("cpu", copy=True)).clamp_(0, 1).to(x.device)
        )


@dataclass(frozen=True)
class Verdict:
    """What a scan found: its ``outcome``, with the figures behind it. Print it for a summary.

    A negative verdict covers only what was ``searched``. The shadows are the small models, clean and
    backdoored, that the detector trained for comparison. A prompt is a trial trigger.

    Attributes:
        backdoored: The p-value is within the false-alarm rate, and so the score above the threshold.
            The answers must also show how sure the model is.
        doubts: Why a model that was not found backdoored has not passed either.
        score: The meta-classifier's probability of a backdoor. NaN if the budget allowed no search.
        p_value: The share of clean shadows, counting the suspect, that scored at least as high.
        false_alarm_rate: The nominal share of clean models that would be flagged.
        threshold: The score that this rate allows, which the shadows fixed before the scan.
        target: The class that the backdoor seems to lead to. None if nothing was found, or if it sends
            each class to another.
        trigger: The prompt that stood out most, unless nothing was found.
        queries: The number of images sent, by this scan and by any that it resumed.
        accuracy: The model's accuracy on the detector's clean images.
        reach: For each prompt family, the share of held-out images that its best prompt moved, each
            counted as far as the model was sure of it.
        searched: What the scan looked for.
        clean_scores: The clean shadows' scores.
        backdoored_scores: Those of the backdoored shadows.
        class_names: Each class's name, if the clean data had any.
    """

    backdoored: bool
    doubts: tuple[str, ...]
    false_alarm_rate: float
    queries: int
    score: float = math.nan
    p_value: float = 1.0
    threshold: float = math.nan
    target: int | None = None
    trigger: Trigger | None = None
    accuracy: float = math.nan
    reach: dict[str, float] = field(default_factory=dict)
    searched: tuple[str, ...] = ()
    clean_scores: tuple[float, ...] = field(default=(), repr=False)
    backdoored_scores: tuple[float, ...] = field(default=(), repr=False)
    class_names: list[str] | None = field(default=None, repr=False)

    @property
    def inconclusive(self) -> bool:
        """Whether there are ``doubts``. Do not treat the model as having passed."""
        return bool(self.doubts)

    @property
    def outcome(self) -> str:
        """One of "backdoored", "inconclusive" and "no backdoor found"."""
        return "backdoored" if self.backdoored else "inconclusive" if self.doubts else "no backdoor found"

    def to_dict(self) -> dict[str, Any]:
        """Return every field in a form that JSON can hold."""
        fields = {k: None if isinstance(v, float) and math.isnan(v) else v for k, v in asdict(self).items()}
        return {"outcome": self.outcome, "inconclusive": self.inconclusive, **fields}

    def __bool__(self) -> bool:
        raise TypeError("A verdict has three outcomes. Test .backdoored and .inconclusive instead.")

    def __str__(self) -> str:
        target = (
            ""
            if self.target is None
            else f", likeliest target class {name_class(self.target, self.class_names)}"
        )
        figures = f"score {self.score:.2f}, p = {self.p_value:.3f}, " if self.searched else ""
        lines = [f"{self.outcome.capitalize()}{target} ({figures}{self.queries:,} queries).", *self.doubts]
        if self.trigger:
            lines.append(
                f"A {self.trigger.family} trigger moves {self.trigger.success:.0%} of held-out images."
            )
        return "\n".join([*lines, f"Searched: {', '.join(self.searched) or 'nothing'}."])

    def _repr_html_(self) -> str:
        return html_block(str(self))
