"""Attacks that add a bounded, optimised perturbation to each poisoned training image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.attacks import patterns
from guard.attacks.base import Attack
from guard.attacks.labels import CleanLabel
from guard.attacks.learned import SIZE, LearnedAttack, map_images, surrogate
from guard.attacks.poisoned import Alter
from guard.attacks.registry import get, register
from guard.data import Batch, Feed
from guard.data.convert import to_8_bits
from guard.models.anatomy import evaluating
from guard.models.decoy import ConvDecoy
from guard.training import classification_step


def pgd(images: Tensor, gain: Callable[[Tensor], Tensor], bound: float, step: float, steps: int) -> Tensor:
    """Raise ``gain`` by signed gradient steps, within ``bound`` of each pixel and within [0, 1]."""
    low, high = (images - bound).clamp(0, 1), (images + bound).clamp(0, 1)
    x = images.detach()
    with torch.enable_grad():
        for _ in range(steps):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(gain(x).sum(), x)
            x = (x.detach() + step * gradient.sign()).clamp(low, high)
    return x


@dataclass(frozen=True, kw_only=True, eq=False)
class Perturbed(LearnedAttack):
    """PGD against a surrogate. It is too slow to repeat at each read, so ``poison`` keeps its result.

    Args:
        bound: The largest change to a pixel, on the [0, 1] scale.
        step: The size of one PGD step.
        steps: Their number.
    """

    bound: float = 8 / 255
    step: float = 2 / 255
    steps: int = 10

    def check_options(self) -> None:
        super().check_options()
        self._require("bound", 0, 1)
        self._require("step", 0, 1)
        self._require("steps", 1)

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        return nn.ModuleDict({"surrogate": surrogate(channels, classes)})

    def gain(self, networks: Any, images: Tensor, goals: Tensor) -> Tensor:
        """What the perturbation maximises, per image. By default, the surrogate's loss."""
        return F.cross_entropy(networks["surrogate"](images), goals, reduction="none")

    def craft(self, networks: Any, images: Tensor, keys: Tensor, goals: Tensor) -> Tensor:
        """Return poisoned training images."""
        raise NotImplementedError

    def _perturb(self, networks: Any, images: Tensor, goals: Tensor) -> Tensor:
        def gain(x: Tensor) -> Tensor:
            return self.gain(networks, patterns.resize(x, SIZE), goals.to(x.device))

        with evaluating(networks):
            return pgd(images, gain, self.bound, self.step, self.steps)

    def _alteration(self, dataset: Any, chosen: Tensor, goals: Tensor) -> Alter:
        def craft(images: Tensor, keys: Tensor) -> Tensor:
            crafted = self.craft(self._networks(images), images, keys, goals[keys])
            return to_8_bits(crafted).mul(255).round().byte()

        return _Kept(map_images(dataset, chosen, craft))


@dataclass(frozen=True)
class _Kept:
    images: list[Tensor]

    def __call__(self, images: Tensor, keys: Tensor) -> Tensor:
        return torch.stack([self.images[key] for key in keys.tolist()]) / 255


@register("label_consistent")
@dataclass(frozen=True, kw_only=True, eq=False)
class LabelConsistent(Perturbed):
    """Target-class images made hard to recognise, then given chequers (Turner et al., 2019).

    Test images get the chequers only. The paper perturbs against an adversarially trained network.
    This surrogate is small, and trained briefly in the ordinary way.

    Args:
        bound: The largest change to a pixel, outside the chequers.
        step: The size of one PGD step.
        steps: Their number.
        epochs: How long the surrogate trains.
    """

    usual_rule = CleanLabel

    step: float = 1.5 / 255
    steps: int = 100

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        self._train(networks, classification_step(networks["surrogate"]), feed)

    def craft(self, networks: Any, images: Tensor, keys: Tensor, goals: Tensor) -> Tensor:
        return self.trigger(self._perturb(networks, images, goals))

    def trigger(self, images: Tensor) -> Tensor:
        return patterns.press(images, self._cached(images, patterns.four_chequers))


@dataclass(frozen=True, kw_only=True, eq=False)
class DecoyAimed(Perturbed):
    """A fixed trigger, plus a perturbation of the training images that hides it from a decoy.

    These are reconstructed from the prose of the decoy paper's appendix (Zhu et al., 2026). The
    surrogate and the perturbations alternate: a tenth of each of its batches is poisoned afresh.
    Test images get the fixed trigger only.

    Args:
        base: The attack whose trigger is used, or its name.
    """

    base: Attack | str = "badnets"

    def check_options(self) -> None:
        super().check_options()
        base = get(self.base, seed=self.seed) if isinstance(self.base, str) else self.base
        if isinstance(base, LearnedAttack):
            raise ValueError(f"base must be an attack that needs no training, but got {base.name}.")
        object.__setattr__(self, "base", base)

    def learn(self, networks: nn.ModuleDict, feed: Feed, channels: int, classes: int) -> None:
        def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
            count = max(1, len(batch.x) // 10)
            goals = self.labels.goal(batch.y[:count], classes)
            poison = self.craft(networks, batch.x[:count], batch.ids[:count], goals)
            logits = self._observe(networks, torch.cat([poison, batch.x[count:]]), batch.y, count)
            return {"loss": F.cross_entropy(logits, torch.cat([goals, batch.y[count:]]))}

        self._train(networks, step, feed)

    def craft(self, networks: Any, images: Tensor, keys: Tensor, goals: Tensor) -> Tensor:
        return self._perturb(networks, to_8_bits(get(self.base).training_trigger(images, keys)), goals)

    def trigger(self, images: Tensor) -> Tensor:
        return get(self.base).trigger(images)

    def _observe(self, networks: Any, images: Tensor, labels: Tensor, poisoned: int) -> Tensor:
        """Return the surrogate's logits for a batch that starts with this many poisoned images."""
        return networks["surrogate"](images)


@register("slow_convergence")
@dataclass(frozen=True, kw_only=True, eq=False)
class SlowConvergence(DecoyAimed):
    """Make the poison slow to learn, by raising the entropy of a plain classifier's prediction.

    A reconstruction; see ``DecoyAimed``.
    """

    def gain(self, networks: Any, images: Tensor, goals: Tensor) -> Tensor:
        log_p = networks["surrogate"](images).log_softmax(1)
        return -(log_p.exp() * log_p).sum(1)


@register("decoy_suppression")
@dataclass(frozen=True, kw_only=True, eq=False)
class DecoySuppression(DecoyAimed):
    """Keep the poison out of the decoy, by raising a decoy's loss on the poison's label.

    A reconstruction; see ``DecoyAimed``. The surrogate is the paper's decoy: against the one that
    whitens its input, PGD's steps overshoot and lower the loss.
    """

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        return nn.ModuleDict({"surrogate": ConvDecoy(channels, (32, 64), classes, sensitive=False)})


@register("feature_matching")
@dataclass(frozen=True, kw_only=True, eq=False)
class FeatureMatching(DecoyAimed):
    """Give the poison the mean features of the target class's honest images.

    A reconstruction; see ``DecoyAimed``.
    """

    def build(self, channels: int, classes: int) -> nn.ModuleDict:
        model = surrogate(channels, classes)
        networks = nn.ModuleDict({"surrogate": model})
        networks.register_buffer("means", torch.zeros(classes, model.num_features))
        return networks

    def gain(self, networks: Any, images: Tensor, goals: Tensor) -> Tensor:
        return -(_features(networks["surrogate"], images) - networks.means[goals]).square().sum(1)

    def _observe(self, networks: Any, images: Tensor, labels: Tensor, poisoned: int) -> Tensor:
        features, honest = _features(networks["surrogate"], images), labels[poisoned:]
        pull = (features[poisoned:].detach() - networks.means[honest]) / honest.bincount()[honest, None]
        networks.means.index_add_(0, honest, 0.1 * pull)
        return networks["surrogate"].head(features)


def _features(model: Any, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)
