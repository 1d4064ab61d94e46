"""What all attacks share: options, the test-time trigger, and the choice of samples to poison."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from guard.attacks.labels import AllToOne, LabelRule
from guard.attacks.poisoned import (
    ADVICE,
    Alter,
    PoisonedDataset,
    read_image,
    read_labels,
    untouched,
)
from guard.data import Data, as_dataset, as_images, require_unit_range
from guard.data.arrays import Transform
from guard.data.convert import as_image, to_8_bits
from guard.seeding import generator
from guard.storage import StrPath

Shape = tuple[int, int, int]

FROM_TARGET = LabelRule()


@dataclass(frozen=True, kw_only=True, eq=False)
class Attack:
    """A trigger and a label rule.

    A new attack is a frozen dataclass that defines ``trigger``, and perhaps ``training_trigger``
    and ``cover_trigger``.

    Args:
        target: The class that the trigger leads to, under the attack's usual rule. 0 by default.
        labels: Another rule, such as ``AllToAll()`` or ``CleanLabel(3)``.
        seed: Fixes the pattern, the samples chosen, and all else that is random.
    """

    name: ClassVar[str]
    usual_rule: ClassVar[type[AllToOne]] = AllToOne
    cover_ratio: ClassVar[float] = 0.0  # Cover samples per poisoned sample, by default.

    target: int | None = None
    labels: LabelRule = FROM_TARGET
    seed: int = 0
    _cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.labels, LabelRule):
            raise TypeError(f"labels must be a rule, such as AllToAll(), but got {self.labels!r}.")
        if self.labels is FROM_TARGET:
            object.__setattr__(self, "labels", type(self).usual_rule(self.target or 0))
        elif self.target is not None and self.labels.targets != (self.target,):
            raise ValueError(f"target={self.target} contradicts labels={self.labels}. Pass one of them.")
        if len(self.labels.targets) == 1:
            object.__setattr__(self, "target", self.labels.targets[0])
        self.check_options()

    def check_options(self) -> None:
        """Refuse options that make no sense for this attack."""

    def trigger(self, images: Tensor) -> Tensor:
        """Return a batch with the test-time trigger, before clipping and rounding."""
        raise NotImplementedError

    def training_trigger(self, images: Tensor, keys: Tensor) -> Tensor:
        """Return poisoned training images. ``keys`` number them, for triggers that vary by sample."""
        return self.trigger(images)

    def cover_trigger(self, images: Tensor, keys: Tensor, others: Tensor) -> Tensor:
        """Return cover images. ``others`` are as many unrelated images from the data set."""
        return self.training_trigger(images, -1 - keys)

    def apply(self, images: Any) -> Tensor:
        """Put the test-time trigger on a batch of images in [0, 1], or on one C×H×W image.

        Returns float32 images, channels first, on the same device, rounded to 8 bits.
        """
        single = getattr(images, "ndim", 3) < 4
        batch = as_image(images)[None] if single else as_images(images)
        if not len(batch):
            return batch
        require_unit_range(batch, "Apply the trigger first, and normalise afterwards.")
        with torch.no_grad():
            triggered = to_8_bits(self.trigger(batch))
        return triggered[0] if single else triggered

    def poison(
        self,
        data: Data,
        rate: float = 0.1,
        *,
        cover_rate: float | None = None,
        transform: Transform | None = None,
    ) -> PoisonedDataset:
        """Return ``data`` with some of its samples poisoned.

        Args:
            data: Labelled images in [0, 1], resized but not yet augmented or normalised.
            rate: The share of the whole data set to poison, under every label rule. The count is
                rounded to the nearest sample.
            cover_rate: The further share to alter without changing labels. By default a multiple
                of ``rate`` that the attack sets, and 0 for most.
            transform: Augmentation and normalisation, applied to each image after the trigger.
        """
        dataset = as_dataset(data)
        labels, classes = self._inspect(dataset)
        free = untouched(dataset)
        pool = free & self.labels.may_poison(labels)
        count = _count("rate", rate, int(pool.sum()), len(labels))
        if cover_rate is None:
            cover_rate = rate * max(self.cover_ratio, self.labels.cover_ratio)
        # The cheap refusal comes before a learned attack trains.
        _count("cover_rate", cover_rate, len(labels) - count, len(labels))

        chosen = self._choose(dataset, labels, pool.nonzero()[:, 0], count).sort().values
        free[chosen] = False
        pool = free & self.labels.may_cover(labels)
        cover_count = _count("cover_rate", cover_rate, int(pool.sum()), len(labels))
        cover = self._draw("cover", pool.nonzero()[:, 0], cover_count).sort().values
        relabelled = labels.clone()
        relabelled[chosen] = self.labels.goal(labels[chosen], classes)
        return PoisonedDataset(
            dataset,
            relabelled,
            labels,
            (chosen.tolist(), self._alteration(dataset, chosen, relabelled[chosen])),
            (cover.tolist(), _Cover(self, dataset)),
            transform,
        )

    def save(self, path: StrPath) -> None:
        """Write the options and anything learned to one file, which ``guard.attacks.load`` opens."""
        from guard.attacks.saving import save

        save(self, path)

    def _inspect(self, dataset: Any) -> tuple[Tensor, int]:
        """Refuse data that this attack cannot poison. Returns the labels and the number of classes."""
        if len(dataset) == 0:
            raise ValueError("The data is empty: it has no samples.")
        for index in range(0, len(dataset), max(1, len(dataset) // 16)):
            require_unit_range(read_image(dataset, index), ADVICE)
        labels = read_labels(dataset)
        if labels.min() < 0:
            raise ValueError(
                f"The data has label {int(labels.min())}, but labels are class indices, from 0 up."
            )
        classes = int(labels.max()) + 1
        self.labels.check(classes)
        return labels, classes

    def _choose(self, dataset: Any, labels: Tensor, pool: Tensor, count: int) -> Tensor:
        return self._draw("poison", pool, count)

    def _alteration(self, dataset: Any, chosen: Tensor, goals: Tensor) -> Alter:
        return self.training_trigger

    def _draw(self, purpose: str, pool: Tensor, count: int) -> Tensor:
        return pool[torch.randperm(len(pool), generator=generator(self.seed, purpose))[:count]]

    def _random(self, *purpose: int | str) -> torch.Generator:
        return generator(self.seed, type(self).__name__, *purpose)

    def _cached(self, images: Tensor, make: Callable[[Shape], Tensor]) -> Tensor:
        """Return ``make(shape)`` on the images' device, computing it once per shape."""
        _, channels, height, width = images.shape
        key = (make.__name__, channels, height, width, images.device)
        if key not in self._cache:
            self._cache[key] = make((channels, height, width)).to(images.device)
        return self._cache[key]

    def _require(self, name: str, low: float, high: float = math.inf) -> None:
        if not low <= getattr(self, name) <= high:
            allowed = f"be at least {low}" if high == math.inf else f"lie in [{low}, {high}]"
            raise ValueError(f"{name} must {allowed}, but got {getattr(self, name)!r}.")

    def _require_choice(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, but got {getattr(self, name)!r}.")


@dataclass(frozen=True)
class _Cover:
    """Makes cover images. It is a class, not a closure, so that a loader's workers can receive it."""

    attack: Attack
    dataset: Any

    def __call__(self, images: Tensor, keys: Tensor) -> Tensor:
        others = []
        for key in keys.tolist():
            index = torch.randint(len(self.dataset), (), generator=generator(self.attack.seed, "other", key))
            other = read_image(self.dataset, int(index))[None]
            others.append(torch.nn.functional.interpolate(other, images.shape[2:]))
        return self.attack.cover_trigger(images, keys, torch.cat(others))


def _count(name: str, rate: float, available: int, total: int) -> int:
    """Turn a share of the whole data set into a number of samples, if it can be met."""
    count = round(rate * total) if 0 <= rate <= 1 else -1
    if not 0 <= count <= available or (count == 0 and rate > 0):
        valid = f"be 0 or lie in [{1 / total:g}, {available / total:g}]" if available else "be 0"
        raise ValueError(
            f"{name}={rate:g} cannot be met. It is a share of all {total} samples, of which {available} are "
            f"eligible, so it must {valid}."
        )
    return count


def content_keys(images: Tensor) -> Tensor:
    """Number images by their pixels, so that a random trigger does not depend on the batch."""
    pixels = images.mul(255).round().byte().cpu().contiguous().numpy()
    return torch.tensor([zlib.crc32(image.tobytes()) for image in pixels])
