"""Make a data set's random transforms do the same thing to every sample."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
DEPTH = 10
LONGEST_PIPELINE = 64  # A longer list holds samples, not transforms.


def private_generators(*roots: Any) -> list[Any]:
    """Find the random generators that these objects keep for themselves, as Albumentations does."""
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(DEPTH):
        fresh = {id(item): item for item in level if id(item) not in seen}
        seen |= fresh
        level = [part for item in fresh.values() for part in _parts(item)]
    return [i for i in seen.values() if isinstance(i, GENERATORS) and not isinstance(i, random.SystemRandom)]


def _parts(item: Any) -> Sequence[Any]:
    if isinstance(item, list | tuple | dict):
        values = item.values() if isinstance(item, dict) else item
        return list(values) if len(item) <= LONGEST_PIPELINE else []
    if inspect.isfunction(item):
        used = inspect.getclosurevars(item)
        return [*used.nonlocals.values(), *used.globals.values(), item.__defaults__]
    if inspect.ismethod(item):
        return [item.__self__]
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    return (
        []
        if inspect.ismodule(item) or inspect.isclass(item)
        else list(getattr(item, "__dict__", {}).values())
    )


def _state_of(source: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Return a generator's state, and the function that sets it."""
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state, partial(setattr, source.bit_generator, "state")
    if hasattr(source, "getstate"):
        return source.getstate(), source.setstate
    return source.get_state(), source.set_state


@contextmanager
def pinned(private: Sequence[Any], seed: int) -> Iterator[Callable[[], None]]:
    """Yield a function that seeds the global and the private generators. Their states return afterwards."""
    sources: list[Any] = [torch.default_generator, random, np.random, *private]
    states = [_state_of(source) for source in sources]

    def rewind() -> None:
        for source in sources:
            if isinstance(source, np.random.Generator):
                source.bit_generator.state = type(source.bit_generator)(seed).state
            elif isinstance(source, torch.Generator):
                source.manual_seed(seed)
            else:
                source.seed(seed)

    try:
        yield rewind
    finally:
        for state, restore in states:
            restore(state)
