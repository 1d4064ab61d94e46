"""Attacks that blur the line between poisoned and honest samples (Qi et al., 2023).

Training images carry only part of the trigger, and cover samples carry it with their true labels.
The test-time trigger is the whole, and stronger.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from guard.attacks import patterns
from guard.attacks.base import Attack, Shape
from guard.attacks.fixed import Blend
from guard.attacks.registry import register


@register("adap_blend")
@dataclass(frozen=True, kw_only=True, eq=False)
class AdapBlend(Blend):
    """Blend on a random 8 of 16 tiles in training, and on all of them at test time.

    The paper blends a cartoon. This pattern is seeded.

    Args:
        pattern: Uniform "noise", or a "smooth" field.
        alpha: The opacity at test time.
        training_alpha: The opacity on poisoned and cover samples.
    """

    cover_ratio = 1.0

    training_alpha: float = 0.15

    def check_options(self) -> None:
        super().check_options()
        self._require("training_alpha", 0, 1)

    def training_trigger(self, images: Tensor, keys: Tensor) -> Tensor:
        tiles = torch.stack([torch.randperm(16, generator=self._random(key)) < 8 for key in keys.tolist()])
        mask = patterns.resize(tiles.float().view(-1, 1, 4, 4), images.shape[2:], "nearest-exact")
        stamp = self._cached(images, self.stamp)
        return patterns.press(images, stamp, self.training_alpha * mask.to(images.device))


@register("adap_patch")
@dataclass(frozen=True, kw_only=True, eq=False)
class AdapPatch(Attack):
    """One of four translucent patches per training image, and two opaque ones at test time.

    The patches are 0: a 5×5 square at the bottom right; 1: a 13×13 logo at the top right;
    2: chequers in all corners; 3: the Trojan square. The paper's are pictures. These are seeded
    colours in the same places, and the test-time pair is drawn from the four unchanged.

    Args:
        training_alphas: The opacity of each patch on poisoned and cover samples.
        test_patches: The patches that make up the test-time trigger.
    """

    cover_ratio = 2.0

    training_alphas: tuple[float, ...] = (0.5, 0.2, 0.5, 0.3)
    test_patches: tuple[int, ...] = (1, 3)

    def check_options(self) -> None:
        if len(self.training_alphas) != 4 or not all(0 <= alpha <= 1 for alpha in self.training_alphas):
            raise ValueError(
                f"training_alphas must be four values in [0, 1], but got {self.training_alphas}."
            )
        if not self.test_patches or not set(self.test_patches) <= {0, 1, 2, 3}:
            raise ValueError(f"test_patches must be one or more of 0..3, but got {self.test_patches}.")

    def stamps(self, shape: Shape) -> Tensor:
        small, large, margin = (patterns.scaled(pixels, shape) for pixels in (5, 13, 1))
        square, logo = (patterns.random_colours(side, self._random("tile", side)) for side in (5, 13))
        return torch.stack(
            [
                patterns.patch(square, (small, small), "bottom_right", shape),
                patterns.patch(logo, (large, large), (margin, shape[2] - large - margin), shape),
                patterns.four_chequers(shape),
                patterns.trojan_square(shape, self._random("trojan")),
            ]
        )

    def trigger(self, images: Tensor) -> Tensor:
        for index in self.test_patches:
            images = patterns.press(images, self._cached(images, self.stamps)[index])
        return images

    def training_trigger(self, images: Tensor, keys: Tensor) -> Tensor:
        which = keys.to(images.device) % 4
        alphas = images.new_tensor(self.training_alphas)[which].view(-1, 1, 1, 1)
        return patterns.press(images, self._cached(images, self.stamps)[which], alphas)
