"""Train one model in several processes, as torchrun starts them. A lone process is the simplest case."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from itertools import count, cycle, islice
from typing import Any, TypeVar

import torch
from joblib import cpu_count
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from guard.data import Batch, Feed, Survey, survey
from guard.data.checks import EXAMPLES
from guard.data.pinning import Pin, private_generators
from guard.seeding import digest, seeded
from guard.storage import StrPath

T = TypeVar("T")

PATIENCE = timedelta(minutes=30)  # How long a rank waits for the others before it gives up.
COMPARED = 128


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together. Rank 0 leads.

    Attributes:
        index: Its rank.
        size: How many there are.
        group: A gloo group of them all, for everything but gradients.
    """

    index: int = 0
    size: int = 1
    group: Any = None
    _writes: Iterator[int] = field(default_factory=count, repr=False)

    @property
    def leads(self) -> bool:
        return self.index == 0

    def verbosity(self, verbose: int | str) -> int:
        """Return 0, 1 or 2. Only the leader shows progress."""
        if verbose not in ("auto", 0, 1, 2):
            raise ValueError(f"verbose must be 'auto', 0, 1 or 2, but got {verbose!r}.")
        return 0 if not self.leads else 1 if verbose == "auto" else int(verbose)

    def share(self, make: Callable[[], T]) -> T:
        """Run ``make`` in the leader alone, and return its result in every rank."""
        parcel: list[Any] = [make() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(parcel, 0, self.group)
        return parcel[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def map(
        self, feed: Feed, work: Callable[[Batch], dict[str, Tensor]], device: torch.device
    ) -> Iterator[dict[str, Tensor]]:
        """Yield ``work(batch)`` for every batch, in order, in every rank. Each reads only its share.

        Results that another rank left on its accelerator arrive on ``device``. Each batch is augmented from
        a stream of its own, so the caller's generators end up alike in all ranks.
        """
        keys, seed = feed.keys(), int(torch.empty((), dtype=torch.long).random_())
        self._require_in_step(keys)
        batches = feed.read(keys[self.index :: self.size])
        for first in range(0, len(keys), self.size):
            with seeded(seed, first + self.index):
                own = work(next(batches)) if first + self.index < len(keys) else {}
            if self.size == 1:
                yield own
                continue
            parcels = self.gather({name: (value.cpu(), value.is_cpu) for name, value in own.items()})
            for parcel in parcels[: len(keys) - first]:
                yield {
                    name: value if on_cpu else value.to(device) for name, (value, on_cpu) in parcel.items()
                }

    def survey(self, feed: Feed, name: str = "data") -> Survey:
        """Return what ``guard.data.survey`` does, with each rank reading a share of the samples."""
        if self.size == 1:
            return survey(feed, name)
        self._require_same_data(feed, name)
        if len(feed.ids) < EXAMPLES * self.size or not len(feed):
            found = survey(feed, name)
            return self.share(lambda: found)
        # The same examples as a lone process takes: the first of a shuffled pass.
        batches = list(islice(feed.select(feed.ids, shuffle=True), -(-EXAMPLES // feed.batch_size)))
        examples = torch.cat([b.x for b in batches if b.x.shape[1:] == batches[0].x.shape[1:]])[:EXAMPLES]
        with seeded("share"):
            own = survey(feed.select(feed.ids[self.index :: self.size]), name)
        labels = torch.stack(self.gather(own.labels)).amax(0)
        alike = all(self.gather(own.alike)) and bool((examples == examples[0]).all())
        return Survey(labels, *self.share(lambda: (examples.cpu(), alike)))

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Use this rank's share of the cores, where torchrun left it one thread, and end in step."""
        threads = torch.get_num_threads()
        if self.size > 1 and threads == 1:
            torch.set_num_threads(max(1, cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", self.size))))
        try:
            yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
        self._require_in_step("done")

    def total(self, sums: dict[str, float]) -> dict[str, float]:
        parts = self.gather(sums)
        return {name: sum(part[name] for part in parts) for name in sums}

    def parallel(self, networks: nn.Module, step: Callable[..., dict[str, Tensor]]) -> Callable[..., Any]:
        """Return a step whose gradients are averaged over the ranks. All start from the leader's weights."""
        if self.size == 1:
            return step
        # Auxiliary heads and skipped layers get no gradient.
        return DistributedDataParallel(_Stepper(networks, step), find_unused_parameters=True)

    def align_statistics(self, networks: nn.Module) -> None:
        """Give every rank the leader's BatchNorm statistics, which their last batches set apart."""
        if self.size > 1:
            state, names = networks.state_dict(), dict(networks.named_buffers())
            buffers = self.share(lambda: {name: state[name].cpu() for name in names if name in state})
            networks.load_state_dict(buffers, strict=False)

    def _require_in_step(self, task: object) -> None:
        if self.size > 1 and len(set(self.gather(digest(task)))) > 1:
            raise RuntimeError(
                "The ranks came to different results from the same images, as unlike machines can. "
                "Run guard.audit in one process, and pass its report to fit."
            )

    def _require_same_data(self, feed: Feed, name: str) -> None:
        """Refuse ranks that number the samples differently: a verdict would fall on the wrong image."""
        pin = Pin(0, private_generators(feed.dataset, feed.collate, feed.augment))
        sample = replace(feed, pin=pin, workers={}).select(feed.ids[:: max(1, len(feed.ids) // COMPARED)])
        with seeded("comparison"):
            first, again = (
                torch.cat([torch.empty(0), *(batch.x.mean((2, 3)).flatten().cpu() for batch in sample)])
                for _ in range(2)
            )
            own = digest(len(feed.dataset), feed.ids, *(batch.y for batch in sample))
        (identity, means), *others = self.gather((own, first))
        repeatable = all(self.gather(torch.equal(first, again)))
        if any(k != identity or (repeatable and not torch.allclose(m, means, atol=1e-3)) for k, m in others):
            raise ValueError(
                f"The ranks hold different {name}. Give each the whole data set, in the same order, and "
                "seed any random split: guard deals out the batches itself."
            )

    def write_once(self, path: StrPath, write: Callable[[], None]) -> None:
        """Let the leader write a file, while any other rank that asks for the same one waits for it.

        The leader never waits, so a script may also save in rank 0 alone.
        """
        if self.size == 1:
            return write()
        store, key = self.group.get_group_store(), f"guard/written/{next(self._writes)}"
        place = os.fsencode(os.path.abspath(path))
        if self.leads:
            write()
            return store.set(key, place)
        store.wait([key], PATIENCE)
        if store.get(key) != place:
            write()


ALONE = Ranks()


def join(device: torch.device) -> Ranks:
    """Meet the other processes, if torchrun started this one or the script made a process group."""
    if not dist.is_available():
        return ALONE
    if not dist.is_initialized() and dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1":
        if device.type == "cuda":
            torch.cuda.set_device(device)
        nccl = device.type == "cuda" and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo", timeout=PATIENCE)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return _ranks_of(dist.group.WORLD) if dist.is_initialized() and dist.get_world_size() > 1 else ALONE


def joined() -> Ranks:
    """Return the ranks that this process has trained with, without meeting any."""
    met = _ranks_of.cache_info().currsize and dist.is_initialized()
    return _ranks_of(dist.group.WORLD) if met else ALONE


@cache
def _ranks_of(world: Any) -> Ranks:
    return Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo", timeout=PATIENCE))


class Hand:
    """One rank's batches. The leader's are dealt in turn, and the first ones again until all have as many.

    A sampler that is already distributed keeps its own share, and is told the epoch.
    """

    def __init__(self, feed: Feed, ranks: Ranks) -> None:
        self.feed, self.ranks, self.epochs = feed, ranks, count()
        self.sampler: Any = getattr(feed.order, "sampler", feed.order)
        self.dealt = getattr(self.sampler, "num_replicas", 1) > 1

    def __len__(self) -> int:
        return len(self.feed) if self.dealt else -(-len(self.feed) // self.ranks.size)

    def keys(self) -> list[list[int]]:
        if self.dealt:
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(next(self.epochs))
            return self.feed.keys()
        keys, size = self.ranks.share(self.feed.keys), self.ranks.size
        return list(islice(cycle(keys), self.ranks.index, -(-len(keys) // size) * size, size))

    def __iter__(self) -> Iterator[Batch]:
        return self.feed.read(self.keys())


class _Stepper(nn.Module):
    """DistributedDataParallel follows only what its module's ``forward`` does, so that is the whole step."""

    def __init__(self, networks: nn.Module, step: Callable[..., dict[str, Tensor]]) -> None:
        super().__init__()
        self.networks, self.step = networks, step

    def forward(self, batch: Batch, epoch: float) -> dict[str, Tensor]:
        return {k: v if k == "loss" else v.detach() for k, v in self.step(batch, epoch).items()}
