"""Make a data set's random transforms do the same thing to every sample."""

import gc
import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CellType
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
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [*named, *(item.__closure__ or ()), item.__defaults__]
    if isinstance(item, CellType):
        return gc.get_referents(item)  # Unlike cell_contents, this allows a cell that is still empty.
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


@dataclass(frozen=True)
class Pin:
    """A seed for the global generators and for a data set's ``private`` ones."""

    seed: int
    private: Sequence[Any] = ()

    @contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        """Yield a function that seeds every generator. Their states return afterwards."""
        sources: list[Any] = [torch.default_generator, random, np.random, *self.private]
        states = [_state_of(source) for source in sources]

        def rewind() -> None:
            for source in sources:
                if isinstance(source, np.random.Generator):
                    source.bit_generator.state = type(source.bit_generator)(self.seed).state
                elif isinstance(source, torch.Generator):
                    source.manual_seed(self.seed)
                else:
                    source.seed(self.seed)

        try:
            yield rewind
        finally:
            for state, restore in states:
                restore(state)
