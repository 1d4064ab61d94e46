"""Where a search runs. Every pass over the images goes through here, so that the ranks share it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from guard.data import Batch, Feed
from guard.models.decoy import LARGEST_SIDE, ConvDecoy, shrink
from guard.models.encoder import Encoder
from guard.training import Step, adamw, train
from guard.training.ranks import ALONE, Ranks

RATE = 0.01
BATCH_SIZE = 64
GPU_PIXELS = 2**22  # Per batch of a pass that only reads.


@dataclass(frozen=True)
class Context:
    """The settings of one search.

    Under torchrun every rank runs the whole search, on the same values, and reads only its share of the
    images. So code here must not branch on the rank, nor on images that it read by itself.

    Attributes:
        device: Where the decoy and the lenses work.
        seed: Fixes the decoy's training.
        verbose: As in ``fit``.
        ranks: The processes that search together.
        pixels: The height times the width of an image.
        encoder: Gives a second opinion on the labels, and three more lenses.
    """

    device: torch.device
    seed: int = 0
    verbose: int = 0
    ranks: Ranks = ALONE
    pixels: int = GPU_PIXELS
    encoder: Encoder | None = None

    def map(self, feed: Feed, work: Callable[[Batch], dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Yield ``work(batch)`` for the samples ``feed.ids``, in order. The images come on the device."""
        # A loader's workers each prefetch whole batches, so theirs stay small.
        large = self.device.type == "cuda" and not feed.workers.get("num_workers")
        feed = feed.select(feed.ids, batch_size=max(BATCH_SIZE, large * GPU_PIXELS // self.pixels))
        without_gradients = torch.no_grad()(lambda batch: work(batch._replace(x=batch.x.to(self.device))))
        return self.ranks.map(feed, without_gradients, self.device)

    def collect(self, feed: Feed, work: Callable[[Batch], Tensor]) -> Tensor:
        """Return ``work``'s rows for the samples ``feed.ids``, of which there must be some, on the CPU."""
        return torch.cat([part["rows"] for part in self.map(feed, lambda batch: {"rows": work(batch)})]).cpu()

    def train(self, decoy: ConvDecoy, step: Step, feed: Feed, seed: int, title: str = "") -> None:
        """Train a decoy for one pass over ``feed.ids``, in order. With a title, it shows its progress."""
        feed = feed.select(feed.ids, batch_size=BATCH_SIZE)
        batches = feed if self.ranks.size == 1 else _ReadTogether(feed, self)
        verbose = self.verbose if title else 0
        train(decoy, step, batches, adamw(decoy, RATE), epochs=1, seed=seed, verbose=verbose, title=title)
        if self.ranks.size > 1:  # A GPU's sums come in no fixed order.
            decoy.load_state_dict(
                self.ranks.share(lambda: {k: v.cpu() for k, v in decoy.state_dict().items()})
            )


class _ReadTogether:
    """Gives every rank every batch, at the decoy's size, though each reads only its share."""

    def __init__(self, feed: Feed, context: Context) -> None:
        self.feed, self.context, self.keys = feed, context, feed.keys

    def __len__(self) -> int:
        return len(self.feed)

    def __iter__(self) -> Iterator[Batch]:
        def small(batch: Batch) -> dict[str, Tensor]:
            return batch._replace(x=shrink(batch.x, LARGEST_SIDE))._asdict()

        return (Batch(**part) for part in self.context.ranks.map(self.feed, small, self.context.device))
