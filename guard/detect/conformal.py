"""Place a score among those of clean models."""

import math
from collections.abc import Sequence

FALSE_ALARM_RATE = 0.05


def p_value(score: float, clean_scores: Sequence[float]) -> float:
    """Return the conformal p-value: the share of clean models, counting the suspect, that score as high."""
    return (1 + sum(bool(each >= score) for each in clean_scores)) / (1 + len(clean_scores))


def threshold(rate: float, clean_scores: Sequence[float]) -> float:
    """Return the score above which the p-value is within this rate."""
    return sorted(clean_scores, reverse=True)[math.floor(rate * (1 + len(clean_scores)) + 1e-9) - 1]


def false_alarm_rate(wanted: float | None, clean_models: int, shipped: int = 0) -> float:
    """Return the wanted rate, or the default for None. One that needs more clean models is refused."""
    if wanted is None:
        return max(FALSE_ALARM_RATE, 1 / (clean_models + 1))
    if not 0 < wanted < 1:
        raise ValueError(f"false_alarm_rate must lie between 0 and 1, as 0.05 does, but got {wanted!r}.")
    if (needed := math.ceil(1 / wanted - 1 - 1e-9)) > clean_models:
        raise ValueError(
            f"A false-alarm rate of {wanted:g} needs a detector with at least {needed - shipped} shadows, "
            f"but this one has {clean_models - shipped}. Fit one with more."
        )
    return wanted
