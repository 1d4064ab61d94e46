"""BProm's visual prompt: a border that makes a model classify an unrelated data set."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.data import Batch, Data, as_feed, as_tensors, require_unit_range
from guard.data.synthetic import scenes
from guard.models.anatomy import device_of
from guard.seeding import derive, generator, seeded
from guard.training import train

MOST_IMAGES = 1000
QUESTIONS = 100  # BProm's q.
BATCH_SIZE = 32
GRADIENT_STEPS = 60
GENERATIONS = 50
POPULATION = 20
CMA_QUERIES = GENERATIONS * POPULATION * BATCH_SIZE


def border_width(shape: tuple[int, ...]) -> int:
    return max(1, round(min(shape[1:]) / 8))


@dataclass(frozen=True)
class External:
    """The unrelated images, already shrunk to fit inside the border. The first few are the questions."""

    images: Tensor
    labels: Tensor

    @classmethod
    def prepare(cls, data: Data | None, shape: tuple[int, int, int], classes: int, seed: int) -> "External":
        """Shrink the user's images, or draw some. Output i of a prompted model means external class i."""
        inner = (shape[1] - 2 * border_width(shape), shape[2] - 2 * border_width(shape))
        if data is None:
            labels = torch.arange(MOST_IMAGES) % min(classes, 10)
            return cls(scenes(labels, (shape[0], *inner), seed), labels)
        feed = as_feed(data)
        order = torch.randperm(len(feed.ids), generator=generator(seed, "external"))
        images, labels = as_tensors(feed.select(feed.ids[order[: 5 * MOST_IMAGES]]))
        require_unit_range(images, "Pass the external images without normalisation.")
        labels = labels.unique(return_inverse=True)[1]
        usable = (labels < classes).nonzero()[:MOST_IMAGES, 0]
        if len(usable) < BATCH_SIZE or len(labels[usable].unique()) < 2:
            raise ValueError(
                f"external needs at least {BATCH_SIZE} labelled images, of two or more classes, "
                f"but has {len(usable)} usable ones, of {len(labels[usable].unique())}."
            )
        images = F.interpolate(images[usable], inner, mode="bilinear", antialias=True).clamp(0, 1)
        if images.shape[1] != shape[0]:
            images = images.mean(1, keepdim=True).repeat(1, shape[0], 1, 1)
        return cls(images, labels[usable])

    @property
    def questions(self) -> Tensor:
        return self.images[: min(QUESTIONS, len(self.images) // 4)]

    def draw(self, count: int, random: torch.Generator) -> Tensor:
        """Return the indices of random training images, which exclude the questions."""
        return torch.randint(len(self.questions), len(self.images), (count,), generator=random)


class Border(nn.Module):
    """The trainable frame. It has at most 32 cells a side, which bounds CMA-ES's dimension."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.cells = (shape[0], min(shape[1], 32), min(shape[2], 32))
        width = border_width(shape)
        frame = F.pad(torch.zeros(shape[0], shape[1] - 2 * width, shape[2] - 2 * width), [width] * 4, value=1)
        self.frame: Tensor
        self.places: Tensor
        self.register_buffer("frame", frame)
        self.register_buffer("places", F.adaptive_max_pool2d(frame, self.cells[1:]).flatten().nonzero()[:, 0])
        self.values = nn.Parameter(torch.zeros(len(self.places)))

    def forward(self, images: Tensor, values: Tensor | None = None) -> Tensor:
        values = self.values if values is None else values
        cells = values.new_zeros(self.cells).flatten().index_put((self.places,), values.sigmoid())
        picture = F.interpolate(cells.view(1, *self.cells), self.shape[1:])
        return F.pad(images, [border_width(self.shape)] * 4) + self.frame * picture


def learn_by_gradient(model: nn.Module, external: External, shape: tuple[int, int, int], seed: int) -> Border:
    """Prompt a shadow, by backpropagation."""
    border = Border(shape).to(device_of(model))

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(model(border(batch.x)), batch.y)}

    draws = external.draw(GRADIENT_STEPS * BATCH_SIZE, generator(seed, "border"))
    feed = as_feed((external.images, external.labels), batch_size=BATCH_SIZE).select(draws)
    train(border, step, feed, torch.optim.Adam(border.parameters(), 0.2), epochs=1, seed=seed)
    return border.cpu().requires_grad_(False)


def learn_by_queries(
    ask: Callable[[Tensor], Tensor], external: External, shape: tuple[int, int, int], seed: int
) -> Border:
    """Prompt a suspect, by CMA-ES. ``ask`` returns log-probabilities."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # cma warns at import when matplotlib is missing.
        import cma

    border, random = Border(shape).requires_grad_(False), generator(seed, "border")
    noise = np.random.default_rng(derive(seed, "cma"))
    options = {
        "CMA_diagonal": True,
        "popsize": POPULATION,
        "seed": np.nan,  # Any number here would reseed NumPy's global generator.
        "randn": lambda *size: noise.standard_normal(size),
        "verbose": -9,
    }
    with seeded(seed, "cma"):
        search = cma.CMAEvolutionStrategy(np.zeros(len(border.values)), 1.0, options)
        for _ in range(GENERATIONS):
            # One minibatch for the whole generation: noise between candidates stalls the search.
            chosen, candidates = external.draw(BATCH_SIZE, random), search.ask()
            prompted = [border(external.images[chosen], torch.tensor(c).float()) for c in candidates]
            answers = ask(torch.cat(prompted)).split(BATCH_SIZE)
            search.tell(candidates, [float(F.nll_loss(a, external.labels[chosen])) for a in answers])
    border.values.copy_(torch.tensor(search.mean))  # The best single candidate is biased by its minibatch.
    return border
