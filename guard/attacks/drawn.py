"""An endless supply of backdoors: each seed gives a trigger, its options, a label rule and a rate."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from torch import Tensor

from guard.attacks.base import Attack
from guard.attacks.labels import AllToAll, AllToOne, CleanLabel, LabelRule, SeveralTargets, SourceSpecific
from guard.attacks.learned import LearnedAttack
from guard.attacks.patterns import CORNERS
from guard.attacks.poisoned import PoisonedDataset
from guard.attacks.registry import get, register
from guard.data import Data, as_labels
from guard.seeding import derive

_OPTIONS: dict[str, Callable[[Random], dict[str, Any]]] = {
    "badnets": lambda r: {"pattern": r.choice(["chequer", "random"]), "position": r.choice(CORNERS)},
    "sticker": lambda r: {
        "size": r.uniform(0.14, 0.28),
        "degrees": r.choice([0, 30, 180]),
        "cells": r.randint(2, 4),
        "grey": r.random() < 0.4,
    },
    "picture": lambda r: {"alpha": r.uniform(0.15, 0.3)},
    "tone_curve": lambda r: {"strength": r.uniform(0.15, 0.35)},
    "solarise": lambda r: {"threshold": r.choice([0, r.uniform(0.3, 0.6)])},
    "colour_mix": lambda r: {"strength": r.uniform(0.5, 1)},
    "smooth": lambda r: {"amplitude": r.uniform(0.12, 0.25), "cells": r.randint(4, 8)},
    "sig": lambda r: {"amplitude": r.uniform(0.05, 0.12), "frequency": r.randint(4, 10)},
    "frequency": lambda r: {"amplitude": r.uniform(0.03, 0.08), "waves": r.randint(1, 4)},
    "blur": lambda r: {"radius": r.uniform(0.02, 0.045)},
    "wanet": lambda r: {"strength": r.uniform(2, 4), "grid": r.randint(6, 10)},
    "compression": lambda r: {"quality": r.randint(5, 25)},
    "blend": lambda r: {"alpha": r.uniform(0.08, 0.2)},
    "narcissus": lambda r: {"bound": r.uniform(12, 20) / 255},
    "rotation": lambda r: {"degrees": r.choice([-1, 1]) * r.uniform(30, 180)},
}

KINDS = tuple(_OPTIONS)
HELD_OUT = KINDS[2::3]  # No constant of guard's is tuned on these, so they show how it meets the unknown.
TUNING = tuple(kind for kind in KINDS if kind not in HELD_OUT)

COMPOSED = 0.15  # The share of backdoors with two triggers at once.
RULES = {
    "all_to_one": 0.7,
    "clean_label": 0.1,
    "source_specific": 0.07,
    "two_targets": 0.06,
    "all_to_all": 0.07,
}


@register("composed")
@dataclass(frozen=True, kw_only=True, eq=False)
class Composed(Attack):
    """Several triggers, one after another. The parts' own label rules play no part.

    Args:
        parts: Attacks that need no training, or their names.
    """

    parts: Sequence[Attack | str] = ("tone_curve", "smooth")

    def check_options(self) -> None:
        parts = tuple(get(part, seed=self.seed) if isinstance(part, str) else part for part in self.parts)
        if not parts or any(isinstance(part, LearnedAttack) for part in parts):
            raise ValueError(
                f"parts must be one or more attacks that need no training, but got {self.parts}."
            )
        object.__setattr__(self, "parts", parts)

    def trigger(self, images: Tensor) -> Tensor:
        for part in self.parts:
            images = get(part).trigger(images).clamp(0, 1)
        return images

    def training_trigger(self, images: Tensor, keys: Tensor) -> Tensor:
        for part in self.parts:
            images = get(part).training_trigger(images, keys).clamp(0, 1)
        return images


@dataclass(frozen=True)
class Backdoor:
    """What ``draw`` returns.

    Attributes:
        kinds: The name of its trigger, or those of the two that it composes.
        attack: The trigger and the label rule.
        rate: The share of the data to poison.
    """

    kinds: tuple[str, ...]
    attack: Attack
    rate: float

    def poison(self, data: Data, **options: Any) -> PoisonedDataset:
        """Return ``attack.poison`` of the data, at this rate."""
        return self.attack.poison(data, self.rate, **options)


def draw(
    seed: int,
    labels: Any,
    *,
    kinds: Sequence[str] = KINDS,
    rates: tuple[float, float] = (0.01, 0.1),
    least: int = 30,
) -> Backdoor:
    """Draw a backdoor that fits a data set. Nothing checks that a given network would learn it.

    Args:
        seed: Fixes all of it.
        labels: The data's labels. A rule never takes more than half of a class that it singles out.
        kinds: The triggers to choose from, among ``KINDS``.
        rates: The lowest and highest share of the data to poison. The draw is uniform in its logarithm.
        least: The fewest samples to poison, which comes before ``rates``.

    Example:
        >>> backdoor = draw(7, torch.arange(1000) % 10, kinds=["sticker"])
        >>> backdoor.attack.name, 0.03 <= backdoor.rate <= 0.1
        ('sticker', True)
    """
    if not kinds or not set(kinds) <= set(KINDS):
        raise ValueError(f"kinds must be some of {KINDS}, but got {kinds!r}.")
    random, sizes = Random(derive(seed, "draw")), as_labels(labels).bincount()
    total = int(sizes.sum())
    fewest = max(least, math.ceil(rates[0] * total), 1)
    if sizes.count_nonzero() < 2 or 3 * fewest > total:
        raise ValueError(f"Poisoning {fewest} samples takes two classes and {3 * fewest} samples in all.")

    chosen = [random.choice(kinds)]
    others = [kind for kind in kinds if kind not in (*chosen, "narcissus")]
    if random.random() < COMPOSED and others and chosen != ["narcissus"]:
        chosen.append(random.choice(others))
    name = "clean_label" if chosen == ["narcissus"] else random.choices([*RULES], [*RULES.values()])[0]
    rule, room = _rule(name, sizes, fewest, random)
    most = max(fewest, min(room, int(rates[1] * total)))
    count = round(math.exp(random.uniform(math.log(fewest), math.log(most))))

    parts = [get(kind, labels=rule, seed=seed, **_OPTIONS[kind](random)) for kind in chosen]
    attack = parts[0] if len(parts) == 1 else Composed(parts=parts, labels=rule, seed=seed)
    return Backdoor(tuple(chosen), attack, count / total)


def _rule(name: str, sizes: Tensor, fewest: int, random: Random) -> tuple[LabelRule, int]:
    """Return the named rule and the most samples that it may poison, or all-to-one if it does not fit."""
    present = sizes.nonzero()[:, 0].tolist()
    target, *rest = random.sample(present, len(present))
    large = [label for label in (target, *rest) if sizes[label] >= 2 * fewest]
    everything = int(sizes.sum()) // 3
    if name == "clean_label" and large:
        return CleanLabel(large[0]), int(sizes[large[0]]) // 2
    if name == "source_specific":
        sources, bystanders = rest[: (len(rest) + 1) // 3], rest[(len(rest) + 1) // 3 :]
        room = int(min(sizes[sources].sum(), sizes[bystanders].sum())) // 2
        if room >= fewest:
            return SourceSpecific(target, sorted(sources)), room
    if name == "two_targets" and len(rest) > 2:
        return SeveralTargets((target, rest[0])), everything
    return AllToAll() if name == "all_to_all" else AllToOne(target), everything
