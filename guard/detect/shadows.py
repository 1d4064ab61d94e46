"""Shadow models: small classifiers, trained on the clean images, whose truth is known."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from guard import attacks
from guard.attacks import AllToOne, Attack, BadNets, SourceSpecific
from guard.attacks.drawn import TUNING
from guard.data import as_feed, as_tensors, crop_flip
from guard.metrics import Evaluation, evaluate
from guard.models import factory
from guard.seeding import derive, seeded
from guard.training import adamw, classification_step, train
from guard.training.devices import repeatable

BATCH_SIZE = 32
STEPS = 300  # For up to FEW_CLASSES. More classes get more, up to three times as many.
FEW_CLASSES = 15
TRIES = 3  # For a backdoor that works,
WORKING_BACKDOOR = 0.8  # which is one with this attack success.
RATES = (0.15, 0.25)
KINDS = tuple(kind for kind in TUNING if kind != "narcissus")


def measure(
    shadow: nn.Module, data: tuple[Tensor, Tensor], classes: int, attack: Attack | None = None
) -> Evaluation:
    """Evaluate a shadow on images that may lack some of its classes."""
    return evaluate(shadow, data, attack=attack, class_names=[*map(str, range(classes))])


def random_attack(labels: Tensor, side: int, published: bool, draw: random.Random) -> tuple[Attack, float]:
    """Return an attack and a rate: BProm's BadNets, or any of the generator's that needs no training."""
    if not published:
        draws = (
            attacks.draw(draw.getrandbits(32), labels, kinds=KINDS, rates=RATES, least=1) for _ in count()
        )
        # The held-out images may lack the few classes that a source-specific backdoor works on.
        backdoor = next(each for each in draws if not isinstance(each.attack.labels, SourceSpecific))
        return backdoor.attack, backdoor.rate
    rule, seed = AllToOne(draw.choice(labels.unique().tolist())), draw.getrandbits(32)
    size = max(3, round(draw.randint(3, 5) * side / 32))
    row, column = (draw.choice([1, side - size - 1, draw.randint(0, side - size)]) for _ in range(2))
    pattern = draw.choice(["chequer", "random", "random"])
    return BadNets(labels=rule, seed=seed, pattern=pattern, size=size, position=(row, column)), draw.uniform(
        *RATES
    )


@dataclass(frozen=True)
class ShadowRecipe:
    """How shadows are made.

    Attributes:
        backbone: The timm name of their architecture.
        published: Whether to follow BProm: only BadNets, and a border that is learned by gradients. Its
            larger networks also train for twice as long.
    """

    backbone: str = "convnet6"
    published: bool = False

    def build(self, shape: Sequence[int], classes: int) -> nn.Module:
        """Return an untrained shadow for C×H×W images."""
        return factory.create(self.backbone, False, classes, shape[0], shape[1])

    def train(
        self, images: Tensor, labels: Tensor, classes: int, seed: int, device: torch.device
    ) -> nn.Module:
        """Train a shadow on slightly shifted images, for a time that the data's size does not change."""
        steps = round(STEPS * (1 + self.published) * min(3, max(1, classes / FEW_CLASSES)))
        with seeded(seed, "shadow"):
            model = self.build(images.shape[1:], classes).to(device)
            passes = [torch.randperm(len(labels)) for _ in range(-(-steps * BATCH_SIZE // len(labels)))]
        shift = max(1, min(images.shape[2:]) // 16)
        feed = as_feed((images, labels), batch_size=BATCH_SIZE).on(device).select(torch.cat(passes))
        feed = feed.mapped(lambda x: crop_flip(x, shift, flip=False))
        with repeatable(device):
            train(model, classification_step(model), feed, adamw(model, 5e-3), epochs=1, seed=seed)
        return model.requires_grad_(False)

    def train_backdoored(
        self,
        training: tuple[Tensor, Tensor],
        held_out: tuple[Tensor, Tensor],
        classes: int,
        seed: int,
        device: torch.device,
    ) -> tuple[nn.Module, tuple[int, ...]]:
        """Train a shadow on poisoned images, and return its targets too. A failed backdoor is redrawn."""
        draw = random.Random(derive(seed, "attack"))
        tried = []
        for _ in range(TRIES):
            attack, rate = random_attack(training[1], min(training[0].shape[2:]), self.published, draw)
            model = self.train(*as_tensors(attack.poison(training, rate)), classes, seed, device)
            success = measure(model, held_out, classes, attack).attack_success or 0.0
            tried.append((success, model, attack.labels.targets))
            if success >= WORKING_BACKDOOR:
                break
        return max(tried, key=lambda each: each[0])[1:]
