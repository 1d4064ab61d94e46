"""BProm's visual prompt: a border that makes a model classify an unrelated data set."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.data import Data, as_feed, as_tensors, require_unit_range
from guard.data.convert import resize
from guard.data.synthetic import scenes
from guard.models.anatomy import device_of
from guard.seeding import derive, generator, seeded
from guard.training import adamw, classification_step, train

MOST_IMAGES = 1000
QUESTIONS = 100  # BProm's q.
BATCH_SIZE = 32
POPULATION = 20
QUERIES_PER_GENERATION = POPULATION * BATCH_SIZE
CANDIDATES_AT_ONCE = 4  # Saved answers are keyed by these batches.
GRADIENT_STEPS = 150
RATE = 0.3  # Adam's peak, for a border that is learned by gradients.


def inner_size(size: Sequence[int]) -> tuple[int, int]:
    """The height and width of what fits inside a border an eighth of the image wide."""
    width = max(1, round(min(size) / 8))
    return size[0] - 2 * width, size[1] - 2 * width


@dataclass(frozen=True)
class External:
    """The unrelated images, already shrunk to fit inside the border. The first few are the questions."""

    images: Tensor
    labels: Tensor

    @classmethod
    def prepare(
        cls, data: Data | None, shape: tuple[int, int, int], classes: int, seed: int, drawn: int | None = None
    ) -> "External":
        """Shrink the user's images, or draw ``drawn``. A prompted model's output i means their class i."""
        inner = inner_size(shape[1:])
        if data is None:
            labels = torch.arange(drawn or MOST_IMAGES) % min(classes, 10)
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
        images = resize(images[usable], inner).clamp(0, 1)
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

    def __init__(self, shape: tuple[int, int, int], inner: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.width = shape, (shape[1] - inner[0]) // 2
        self.cells = (shape[0], min(shape[1], 32), min(shape[2], 32))
        frame = F.pad(torch.zeros(shape[0], *inner), [self.width] * 4, value=1)
        self.frame: Tensor
        self.places: Tensor
        self.register_buffer("frame", frame)
        self.register_buffer("places", F.adaptive_max_pool2d(frame, self.cells[1:]).flatten().nonzero()[:, 0])
        self.values = nn.Parameter(torch.zeros(len(self.places)))

    def forward(self, images: Tensor, values: Tensor | None = None) -> Tensor:
        values = self.values if values is None else values
        cells = values.new_zeros(self.cells).flatten().index_put((self.places,), values.sigmoid())
        picture = F.interpolate(cells.view(1, *self.cells), self.shape[1:])
        return F.pad(images, [self.width] * 4) + self.frame * picture


def evolve_border(
    ask: Callable[[Tensor], Tensor], external: External, start: Border, seed: int
) -> Iterator[Border]:
    """Prompt a model by queries alone. Yields the border after each generation of CMA-ES, without end.

    ``ask`` returns log-probabilities.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # cma warns at import when matplotlib is missing.
        import cma

    border, random = copy.deepcopy(start).requires_grad_(False), generator(seed, "border")
    noise = np.random.default_rng(derive(seed, "cma"))
    options = {
        "CMA_diagonal": True,
        "popsize": POPULATION,
        "seed": np.nan,  # Any number here would reseed NumPy's global generator.
        "randn": lambda *size: noise.standard_normal(size),
        "verbose": -9,
    }
    search = cma.CMAEvolutionStrategy(border.values.double().numpy(), 1.0, options)
    while True:
        # One minibatch for the whole generation: noise between candidates stalls the search.
        chosen, candidates, losses = external.draw(BATCH_SIZE, random), search.ask(), []
        images, labels = external.images[chosen], external.labels[chosen]
        for some in torch.tensor(np.array(candidates)).float().split(CANDIDATES_AT_ONCE):
            answers = ask(torch.cat([border(images, values) for values in some]))
            losses += [float(F.nll_loss(each, labels)) for each in answers.split(BATCH_SIZE)]
        search.tell(candidates, losses)
        border.values.copy_(torch.tensor(search.mean))  # The best candidate is biased by its minibatch.
        yield border


def learn_border(
    ask: Callable[[Tensor], Tensor], external: External, start: Border, generations: int, seed: int
) -> Border:
    """Return the border after this many generations of CMA-ES."""
    with seeded(seed, "cma"):  # cma also draws from NumPy's global generator.
        return next(islice(evolve_border(ask, external, start, seed), generations - 1, None))


def backpropagate_border(
    model: Callable[[Tensor], Tensor], external: External, start: Border, seed: int
) -> Border:
    """Prompt a model by its gradients, as BProm prompts its shadows. ``start`` is on the model's device."""
    border = copy.deepcopy(start).requires_grad_()
    feed = as_feed((external.images, external.labels), batch_size=BATCH_SIZE).on(device_of(border))
    feed = feed.select(external.draw(GRADIENT_STEPS * BATCH_SIZE, generator(seed, "border")))
    step = classification_step(lambda images: model(border(images)))
    train(border, step, feed, adamw(border, RATE), epochs=1, seed=seed)
    return border.requires_grad_(False).cpu()


def order_free(confidences: Tensor) -> Tensor:
    """Turn ... × questions × classes probabilities into features that do not say which class is which.

    They are the mean and the deviation of the sorted probabilities, and the sorted means of the classes.
    """
    ranked = confidences.sort().values
    return torch.cat([ranked.mean(-2), ranked.std(-2), confidences.mean(-2).sort().values], -1)
