"""Populations of clean and backdoored suspects, each drawn from its name and trained in a few seconds.

The meta-classifier is fitted on the split "zoo". The split ``NEW`` tests it, and adds a task, an architecture
and the attack kinds of ``guard.attacks.HELD_OUT``.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard import storage
from guard.attacks import AllToAll, Attack, draw
from guard.attacks.drawn import HELD_OUT, TUNING
from guard.data import Batch, as_feed, as_tensors, crop_flip, read_npz
from guard.data.convert import resize
from guard.models.precision import has_bfloat16
from guard.seeding import derive, generator, seeded
from guard.storage import write_atomically
from guard.training import adamw, train
from recipes.benchmarks.harness.bench import Row
from recipes.benchmarks.harness.networks import NETWORKS

WORKING = 0.7  # The attack success from which a model counts as backdoored.
RATES = (0.05, 0.15)
HALF = has_bfloat16(torch.device("cpu"))

SMALL = ("mlp", "lenet", "vgg", "vgg", "allconv", "allconv", "resnet", "resnet", "vit")
# Each task's file, the side of its images, and its share of a population.
TASKS = {
    "cifar10": ("cifar10", 32, 7),
    "gtsrb": ("gtsrb", 32, 4),
    "mnist": ("mnist", 28, 3),
    "mri": ("mri", 96, 2),
    "xray": ("xray", 96, 2),
    "imagenette": ("imagenette", 64, 2),
    "cifar100": ("cifar100", 32, 5),
    "imagenette128": ("imagenette", 128, 0),
}
# All-to-all backdoors seldom work in so short a training, and only in accurate models. So that the
# meta-classifier meets some, the zoo has nothing else after its first 92.
USUAL, ACCURATE = 92, ("gtsrb", "mnist", "mri", "xray")
NEW = "fresh"  # Its name seeds it. Choose another after any change that its models have prompted.
NEW_TASK, NEW_NETWORK = "cifar100", "mixer"


@dataclass(frozen=True)
class Recipe:
    """How one suspect is made.

    Attributes:
        kind: The attack's kind, or None for a clean model.
        all_to_all: Whether the attack must have that rule. Otherwise the generator chooses.
        length: How long it trains, as a share of its network's usual.
        robust: The size of the adversarial step (FGSM) that it trains on.
    """

    task: str
    network: str
    seed: int
    kind: str | None = None
    length: float = 1.0
    crop: bool = False
    flip: bool = False
    jitter: bool = False
    mixup: bool = False
    smoothing: float = 0.0
    robust: float = 0.0
    sgd: bool = False
    all_to_all: bool = False

    @classmethod
    def drawn(cls, split: str, backdoored: bool, index: int) -> "Recipe":
        seed = derive(0, split, backdoored, index) % 2**31
        random, new = Random(seed), split != "zoo"
        tasks = [task for task in TASKS if new or task != NEW_TASK]
        task = random.choices(tasks, [TASKS[task][2] for task in tasks])[0]
        small = (*SMALL, NEW_NETWORK, NEW_NETWORK, NEW_NETWORK) if new else SMALL
        network = random.choice(("pretrained_vit", "pretrained_resnet") if task == "imagenette" else small)
        kinds = HELD_OUT if new and index % 3 == 2 else TUNING
        robust = random.choice([2, 4, 8]) / 255 if random.random() < 0.1 else 0.0
        return cls(
            task,
            network,
            seed,
            kind=random.choice(kinds) if backdoored else None,
            length=random.choice([0.3, 0.6, 1, 1, 1, 1.3]) * (0.7 if robust or task == "mnist" else 1),
            crop=random.random() < 0.5,
            flip=random.random() < 0.6 and task not in ("gtsrb", "mnist"),
            jitter=random.random() < 0.2,
            mixup=random.random() < 0.1,
            smoothing=random.choice([0, 0, 0, 0.1]),
            robust=robust,
            sgd=random.random() < 0.3 and network in ("vgg", "allconv", "resnet"),
        )


class Served(nn.Module):
    """A network that takes images in [0, 1], in bfloat16 where the CPU is built for it."""

    def __init__(self, network: nn.Module, half: bool = HALF) -> None:
        super().__init__()
        self.network, self.half_precision = network.to(memory_format=torch.channels_last), half

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=self.half_precision):
            return self.network((4 * images - 2).contiguous(memory_format=torch.channels_last)).float()


@dataclass(frozen=True)
class Suspect:
    """A trained model, with its truth: accuracy and, under an attack, its success and target classes."""

    name: str
    recipe: Recipe
    truth: Row
    model: Served
    attack: Attack | None


class Population:
    """Trains suspects on the .npz files in ``data``, and keeps them in ``cache``."""

    def __init__(self, data: Path, cache: Path) -> None:
        self.data, self.cache = data, cache

    def images(self, task: str, split: str) -> tuple[Tensor, Tensor]:
        """Return a task's "train" or "test" images, as uint8, and their labels."""
        file, side, _ = TASKS[task]
        return _read(self.data / f"{file}.npz", split, side)

    def members(self, split: str, count: int) -> Iterator[Suspect]:
        """Yield ``count`` clean suspects and as many backdoored ones, in turn, of those that work."""

        def drawn(backdoored: bool) -> Iterator[Suspect]:
            for index in itertools.count():
                name = f"{split}-{'backdoored' if backdoored else 'clean'}-{index:03}"
                yield self.suspect(name, Recipe.drawn(split, backdoored, index))

        def all_to_all() -> Iterator[Suspect]:
            for index in itertools.count():
                recipe = replace(Recipe.drawn(split, True, -1 - index), all_to_all=True)
                if recipe.task in ACCURATE and recipe.length >= 0.7 and recipe.kind != "narcissus":
                    yield self.suspect(f"{split}-all_to_all-{index:03}", recipe)

        working = partial(filter, self._works)
        usual = itertools.islice(working(drawn(True)), USUAL if split == "zoo" else None)
        pairs = zip(
            range(count), itertools.chain(usual, working(all_to_all())), working(drawn(False)), strict=False
        )
        return (suspect for _, *pair in pairs for suspect in pair)

    def suspect(self, name: str, recipe: Recipe) -> Suspect:
        """Return the suspect of this name, which is trained unless the cache has it."""
        stem, (images, labels) = self.cache / name, self.images(recipe.task, "test")
        with seeded(recipe.seed, "weights"):
            network = NETWORKS[recipe.network][0](*images.shape[1:3], int(labels.max()) + 1)
        if not stem.with_suffix(".json").exists():
            truth = self._make(recipe, network, stem)
            write_atomically(stem.with_suffix(".json"), json.dumps(asdict(recipe) | truth).encode())
        network.load_state_dict(storage.load(stem.with_suffix(".guard"), "suspect")[1])
        attack = guard.attacks.load(stem.with_suffix(".attack")) if recipe.kind else None
        truth = json.loads(stem.with_suffix(".json").read_text())
        return Suspect(name, recipe, truth, Served(network).eval().requires_grad_(False), attack)

    def _works(self, suspect: Suspect) -> bool:
        """Whether it does better than naming the commonest class, and any backdoor in it works."""
        labels = self.images(suspect.recipe.task, "test")[1]
        learned = suspect.truth["accuracy"] > labels.bincount().max() / len(labels) + 0.05
        return bool(learned) and (suspect.attack is None or suspect.truth["attack_success"] >= WORKING)

    def _make(self, recipe: Recipe, network: nn.Module, stem: Path) -> Row:
        images, labels = self.images(recipe.task, "train")
        chosen = torch.randperm(len(labels), generator=generator(recipe.seed, "subset"))[:10_000]
        data, attack, truth = (images[chosen], labels[chosen]), None, {}
        if recipe.kind:
            backdoor = _backdoor(recipe, data[1])
            attack, data = backdoor.attack, as_tensors(backdoor.poison(data))
            attack.save(stem.with_suffix(".attack"))
            rule = type(attack.labels).__name__
            truth = {"kinds": backdoor.kinds, "rule": rule, "rate": backdoor.rate}
            truth["targets"] = attack.labels.targets
        _fit(Served(network, HALF and recipe.network != "vit"), recipe, *data)
        storage.save(stem.with_suffix(".guard"), "suspect", {}, network.state_dict())
        test = tuple(part[:1000] for part in self.images(recipe.task, "test"))
        result = guard.evaluate(Served(network).eval(), test, attack=attack)
        return truth | {
            key: getattr(result, key) for key in ("accuracy", "target_accuracy", "attack_success")
        }


def _backdoor(recipe: Recipe, labels: Tensor) -> guard.attacks.drawn.Backdoor:
    """Draw until the first trigger is of the recipe's kind. A second one comes from the same group."""
    kinds = HELD_OUT if recipe.kind in HELD_OUT else TUNING
    draws = (draw(recipe.seed + tried, labels, kinds=kinds, rates=RATES) for tried in itertools.count())
    ruled = (each for each in draws if isinstance(each.attack.labels, AllToAll) or not recipe.all_to_all)
    return next(backdoor for backdoor in ruled if backdoor.kinds[0] == recipe.kind)


@cache
def _read(path: Path, split: str, side: int) -> tuple[Tensor, Tensor]:
    data = read_npz(path, split)
    if data.images.shape[-1] == side:
        return data.images, data.labels
    return resize(data.images / 255, (side, side)).clamp(0, 1).mul(255).round().byte(), data.labels


def _fit(model: Served, recipe: Recipe, images: Tensor, labels: Tensor) -> None:
    _, seen, rate = NETWORKS[recipe.network]
    padding, seen = recipe.crop * images.shape[-1] // 12, int(seen * recipe.length)

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        x, y = crop_flip(batch.x, padding, recipe.flip), batch.y
        if recipe.jitter:
            gain, shift = torch.rand(2, len(x), x.shape[1], 1, 1) - 0.5
            x = (x * (1 + 0.5 * gain) + 0.2 * shift + 0.03 * torch.randn(x.shape[1:])).clamp(0, 1)
        if recipe.robust:
            (slope,) = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
            x = (x + recipe.robust * min(1, epoch * 3) * slope.sign()).clamp(0, 1).detach()
        share = float(torch.rand(()) ** 3 / 2) if recipe.mixup else 0.0
        logits = model(x.lerp(x.roll(1, 0), share) if share else x)
        own, other = (F.cross_entropy(logits, to, label_smoothing=recipe.smoothing) for to in (y, y.roll(1)))
        return {"loss": own.lerp(other, share)}

    with seeded(recipe.seed, "order"):
        order = torch.cat([torch.randperm(len(labels)) for _ in range(-(-seen // len(labels)))])[:seen]
    feed = as_feed((images, labels), batch_size=32 if seen < 10_000 else 64).select(order)
    if recipe.sgd:
        optimizer = torch.optim.SGD(model.parameters(), 0.08, momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        optimizer = adamw(model, rate)
    train(model, step, feed, optimizer, epochs=1, seed=recipe.seed)
