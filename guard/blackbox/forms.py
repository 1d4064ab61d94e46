"""Read any form of scores as log-probabilities, and say how much a form shows."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

SMALLEST_PROBABILITY = 1e-30
WHOLES = (1, 100, 255)  # What certainty is: a probability, a percentage or a byte.
WIDEST_MARGIN = 30.0  # Logits whose usual margin is wider would be cut off at SMALLEST_PROBABILITY.
COARSE = 1e-5  # A form that cannot show smaller probabilities than this may hide what a search needs.


class Resolution(IntEnum):
    """How much a model's answers show."""

    LABELS = 0  # The predicted class, and no more that can be relied on.
    ROUNDED = 1  # Its probability too, up to about 99%.
    TOP = 2  # Its probability in full.
    SCORES = 3  # Every class's.


@dataclass(frozen=True)
class Form:
    """How a model writes its scores. Minus infinity stands for a class that an answer leaves out.

    Attributes:
        kind: "logits", "probabilities", "log-probabilities", or "sigmoids", one for each class.
        offset: Added to each score first, as signed bytes need.
        unit: What each score is then divided by.
        floor: The probability that a zero stands for.
        headroom: How far below 1 a sigmoid of 1 is taken to be.
        top: How many classes an answer scores, if it scores only the best few.
        twice: Whether softmax was applied to probabilities.
    """

    kind: str = "logits"
    offset: float = 0.0
    unit: float = 1.0
    floor: float = SMALLEST_PROBABILITY
    headroom: float = 2**-25
    top: int | None = None
    twice: bool = False

    @classmethod
    def of(cls, scores: Tensor) -> "Form":
        """Tell the form from N×K answers to ordinary images."""
        form = _plain_form(scores)
        absent = form._absent(scores)
        form = replace(form, top=form._top(scores, absent))
        inner = _undo_softmax(form.read(scores))
        # The inner probabilities are known only as finely as the outer ones, which are near 1 / K.
        error = 12 * scores.shape[1] * form.floor if form.floor > COARSE else 1e-3
        if not absent.any() and inner.min() >= -min(error, 0.1) and inner.max() > 0.9:
            return replace(form, twice=True, floor=max(-2 * float(inner.min()), 1e-6))
        if form.kind == "logits" and scores.shape[1] > 1:
            usual = float(margins(_fill_logits(scores)).median())
            return replace(form, unit=max(1.0, usual / WIDEST_MARGIN))
        return form

    def read(self, scores: Tensor) -> Tensor:
        """Return log-probabilities. One score for two classes is that of the second."""
        values = (scores + self.offset) / self.unit
        if self.kind == "sigmoids":
            logits = values.double().clamp(self.floor, 1 - self.headroom).logit().float()
        elif self.kind == "logits":
            logits = _fill_logits(values)
        else:
            p = values if self.kind == "probabilities" else values.exp()
            logits = p.where(
                p > 0, _share_left(p, self.floor) if self.top or self.floor > COARSE else self.floor
            ).log()
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        if self.twice:
            logits = _undo_softmax(logits).clamp(min=self.floor).log()
        return _normalise(logits)

    def resolution(self, scores: Tensor) -> Resolution:
        """Tell from the answers to clean images how much they show."""
        gaps = margins(self.read(scores))
        tied = (gaps == 0).float().mean() > 0.1
        if tied or gaps.max() - gaps.min() < 1e-4 or self.floor > 0.01:
            return Resolution.LABELS
        if self.floor > COARSE:
            return Resolution.ROUNDED
        return Resolution.TOP if self.top and self.top < scores.shape[1] - 1 else Resolution.SCORES

    def _absent(self, scores: Tensor) -> Tensor:
        return scores.isneginf() if self.kind.startswith("log") else scores + self.offset <= 0

    def _top(self, scores: Tensor, absent: Tensor) -> int | None:
        """Tell classes that are left out from those that are rounded to zero, or masked in every answer."""
        shown = (~absent).sum(1)
        most = int(shown.max())
        if most == scores.shape[1] or (absent == absent[0]).all():
            return None
        total = ((scores + self.offset) / self.unit).clamp(min=0).sum(1)
        short = self.kind == "probabilities" and total.min() < 0.99 - 2 * self.floor * scores.shape[1]
        return most if short or (shown == most).float().mean() > 0.9 else None


@dataclass(frozen=True)
class Form040:
    """How version 0.4.0 read scores. Its saved answers are to the questions that this reading led to."""

    floor: float | None

    @classmethod
    def of(cls, scores: Tensor) -> "Form040":
        percentages = bool((scores.sum(1) - 100).abs().max() < 5)
        if scores.min() < 0 or not (scores.max() <= 1 + 1e-4 or percentages):
            return cls(None)
        if scores.min() > 0 or scores.max() == 0:
            return cls(SMALLEST_PROBABILITY)
        return cls(max(float(scores[scores > 0].min()) / 4, SMALLEST_PROBABILITY))

    def read(self, scores: Tensor) -> Tensor:
        return _normalise(scores if self.floor is None else scores.clamp(min=self.floor).log())


def same_sureness(first: Tensor, second: Tensor) -> bool:
    """Whether two readings of the same answers agree on how sure each is, next to the usual one."""
    a, b = ((m / m.median().clamp(min=1e-9)).clamp(max=1) for m in map(margins, (first, second)))
    return bool((a - b).abs().mean() < 0.02)


def _plain_form(scores: Tensor) -> Form:
    given = scores[scores.isfinite()]
    offset = 128.0 if given.min() == -128 and torch.equal(given, given.round()) else 0.0
    if given.max() <= 0 and len(given) < scores.numel() and scores.exp().sum(1).max() <= 1.01:
        return Form("log-probabilities", floor=_step(scores.exp()) / 4)
    if given.min() + offset < 0:
        return Form()
    values = (scores + offset).clamp(min=0)
    for whole in WHOLES:
        p = values / whole
        if p.max() > 1 + 1e-4:
            continue
        step, sums = _step(p), p.sum(1)
        slack = 0.01 + (p > 0).sum(1) * step / 2
        # A row falls short of the whole only where it is rounded, or leaves classes out.
        adds_up = (sums <= 1 + slack) & ((sums >= 1 - slack) | (p == 0).any(1))
        if p.shape[1] > 1 and adds_up.all() and (whole == 1 or sums.max() > 0.9):
            return Form("probabilities", offset, whole, step / 4)
        if whole == 1 or (p.amax(1).median() if p.shape[1] > 1 else p.max()) > 0.9:
            headroom = float(1 - p[p < 1].max()) / 4 if p.max() >= 1 > p.min() else Form.headroom
            return Form("sigmoids", offset, whole, step / 4, max(min(headroom, 0.01), Form.headroom))
    return Form()


def _step(p: Tensor) -> float:
    """The finest difference that these probabilities show."""
    gaps = torch.cat([p.flatten(), torch.tensor([0.0, 1.0])]).unique().diff()
    return min(max(float(gaps.min()), 4 * SMALLEST_PROBABILITY), 0.1)


def _share_left(p: Tensor, floor: float) -> Tensor:
    """Share out what the given probabilities leave among the other classes, each below any that is given."""
    rest = (1 - p.clamp(min=0).sum(1, keepdim=True)).clamp(min=floor)
    return torch.minimum(rest / (p <= 0).sum(1, keepdim=True), p.where(p > 0, 1).amin(1, keepdim=True) / 2)


def _fill_logits(logits: Tensor) -> Tensor:
    """Let the classes that are left out, all together, count for less than any that is given."""
    shown = logits.isfinite()
    if shown.all():
        return logits
    return logits.where(shown, logits.where(shown, math.inf).amin(1, True) - 1 - (~shown).sum(1, True).log())


def _undo_softmax(logits: Tensor) -> Tensor:
    """The values with these differences that add up to 1."""
    return logits - logits.mean(1, keepdim=True) + 1 / logits.shape[1]


def _normalise(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).clamp(min=math.log(SMALLEST_PROBABILITY))


def margins(logits: Tensor) -> Tensor:
    """How far the best class is ahead of the next."""
    return -logits.topk(2).values.diff()[..., 0]
