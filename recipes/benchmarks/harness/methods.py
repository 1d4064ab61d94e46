"""Every way of training that the benchmarks compare, by name."""

from collections.abc import Callable
from functools import partial

import guard
from guard.training import Model
from recipes.benchmarks.baselines.abl import AntiBackdoorLearning

METHODS: dict[str, Callable[..., Model]] = {
    "plain": guard.Plain,
    "guided": guard.Defend,
    "paper": partial(guard.Defend, objective="paper"),
    "abl": AntiBackdoorLearning,
}
