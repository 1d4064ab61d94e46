"""The result of a scan."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from guard.detect.trigger import Trigger
from guard.text import html_block, name_class

EXAMPLES = 6


@dataclass(frozen=True)
class Example:
    """What the model answered for one held-out image, without the trigger and with it.

    Attributes:
        image: Its index among the images that the scan used.
        before: The class, and its probability. That is None if the model gives only labels.
        after: The same, with the trigger.
    """

    image: int
    before: tuple[int, float | None]
    after: tuple[int, float | None]


def examples_of(
    held_out: Tensor, clean: Tensor, triggered: Tensor, target: int | None, scored: bool = True
) -> tuple[Example, ...]:
    """Return the first few images that were not at the target already, whether they moved or not."""

    def answer(log_p: Tensor) -> tuple[int, float | None]:
        return int(log_p.argmax()), float(log_p.max().exp()) if scored else None

    pairs = zip(held_out.tolist(), triggered, strict=True)
    every = (Example(index, answer(clean[index]), answer(after)) for index, after in pairs)
    return tuple(each for each in every if each.before[0] != target)[:EXAMPLES]


@dataclass(frozen=True)
class Verdict:
    """What a scan found: its ``outcome``, with the figures behind it. Print it for a summary.

    A negative verdict covers only what was ``searched``. A prompt is a trial trigger. The *known models*
    are those that guard's meta-classifier was fitted on, and any shadows that ``fit`` has added.

    Attributes:
        backdoored: The p-value is within the false-alarm rate, and so the score above the threshold.
            A model that seems to lack its normalisation is inconclusive instead.
        doubts: Why a model that was not found backdoored has not passed either.
        score: The meta-classifier's probability of a backdoor. NaN if the budget allowed no search.
        p_value: The share of clean known models, counting the suspect, that scored at least as high.
        false_alarm_rate: The nominal share of clean models that would be flagged.
        threshold: The score that this rate allows, which the known models fixed before the scan.
        target: The class that the backdoor seems to lead to. None if nothing was found, or if it sends
            each class to another.
        trigger: The prompt that stood out most, unless nothing was found.
        queries: The number of images sent, by this scan and by any that it resumed.
        accuracy: The model's accuracy on the clean images. NaN if they have no labels.
        reach: For each prompt family, the share of held-out images that its best prompt moved, each
            counted as far as the model was sure of it.
        searched: What the scan looked for.
        examples: Some held-out images' answers, without the trigger and with it.
        clean_scores: The clean known models' scores.
        backdoored_scores: Those of the backdoored ones.
        class_names: Each class's name, if the clean data or the model gave any.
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
    examples: tuple[Example, ...] = field(default=(), repr=False)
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
                f"The {self.trigger.family} trigger moves {self.trigger.success:.0%} of held-out images."
            )
        return "\n".join([*lines, f"Searched: {'; '.join(self.searched) or 'nothing'}."])

    def _repr_html_(self) -> str:
        return html_block(str(self))
