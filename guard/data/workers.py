"""Read batches in a loader's worker processes, and keep those alive if the loader asks for that."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from guard.data.pinning import Pin

Job = tuple[list[int], int | None, int]  # A batch's indices, the seed of any pin, and the batch's own seed.


@dataclass(frozen=True)
class _Jobs(Dataset[Any]):
    """Lives in the workers. All that differs from pass to pass comes with each job."""

    batches: Any
    private: Sequence[Any]

    def __getitem__(self, job: Job) -> Any:
        ids, pin, seed = job
        # Otherwise a pass would depend on those before it, and a resumed run would differ.
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        return replace(self.batches, pin=None if pin is None else Pin(pin, self.private))[ids]


@dataclass(frozen=True, eq=False)
class Pools:
    """Stands for ``persistent_workers=True`` in a feed's options. The workers end when the last feed goes."""

    idle: dict[tuple[int, ...], DataLoader[Any]] = field(default_factory=dict)

    def read(self, batches: Any, keys: list[list[int]], options: Mapping[str, Any]) -> Iterator[Any]:
        private = batches.pin.private if batches.pin else ()
        name = tuple(map(id, (batches.dataset, batches.collate, batches.augment, *private)))
        if (loader := self.idle.pop(name, None)) is None:  # Or another pass is still using them.
            own = {"persistent_workers": True, "generator": torch.Generator()}
            loader = _loader(_Jobs(batches, private), [], {**options, **own})
        seed, pin = int(torch.randint(2**62, ())), batches.pin and batches.pin.seed
        jobs: Any = loader.sampler
        jobs[:] = [(ids, pin, seed + step) for step, ids in enumerate(keys)]
        try:
            yield from loader
        except GeneratorExit:  # The pass was cut short, which leaves the workers sound.
            self.idle[name] = loader
            raise
        self.idle[name] = loader


def read_in_workers(batches: Any, keys: list[list[int]], options: Mapping[str, Any]) -> Iterator[Any]:
    """Yield ``batches[ids]`` for each of the keys. ``options`` are a ``DataLoader``'s."""
    if isinstance(pools := options.get("persistent_workers"), Pools):
        return pools.read(batches, keys, options)
    return iter(_loader(batches, keys, options))


def _loader(batches: Any, keys: list[Any], options: Mapping[str, Any]) -> DataLoader[Any]:
    return DataLoader(batches, batch_size=None, sampler=keys, collate_fn=_keep, **options)


def _keep(batch: Any) -> Any:
    return batch
