"""What a model's answers have shown. It is all that a decision rests on."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.blackbox.forms import Resolution
from guard.data.portions import FILTER_VALUES, in_portions

CHECKED = (
    32  # The held-out images for a prompt at half strength, and for its rival. Twice as many are held out.
)
THUMBNAIL = 16


def held_out(images: int) -> Tensor:
    """Return the indices of the clean images that measure a prompt. The others guide the search."""
    return torch.arange(max(images // 2, images - 2 * CHECKED), images)


def looks(images: Tensor) -> Tensor:
    """Describe each image by a thumbnail, and then by its colours, contrast and edges at three scales."""
    return in_portions(_looks, images, FILTER_VALUES)


def _looks(images: Tensor) -> Tensor:
    hues, faint = images - images.mean(1, keepdim=True), 0.002
    parts = [F.adaptive_avg_pool2d(images, THUMBNAIL), images.mean((2, 3)), hues.mean((2, 3))]
    parts += [images.std((2, 3)).add(5 * faint).log(), hues.abs().mean((1, 2, 3))]
    for coarse in (images, F.avg_pool2d(images, 2), F.avg_pool2d(images, 4)):
        parts += [coarse.diff(dim=axis).abs().mean((1, 2, 3)).add(faint).log() for axis in (2, 3)]
    return torch.cat([part.reshape(len(images), -1) for part in parts], 1)


def has_colour(looks: Tensor) -> bool:
    """Whether the images that these ``looks`` describe are in colour. Grey ones may have three channels."""
    return bool(looks[:, -7].median() > 1 / 255)


def parts_of(look: Tensor) -> tuple[Tensor, Tensor]:
    """Split one row of ``looks`` into its thumbnail and the rest."""
    pixels = len(look) // (THUMBNAIL**2 + 3) * THUMBNAIL**2
    return look[:pixels], look[pixels:]


@dataclass(frozen=True)
class Finding:
    """A prompt that a search has come to, and the model's log-probabilities for held-out images under it.

    Attributes:
        family: The key of the prompt's family.
        prompt: The numbers that define it.
        target: The class that it was searched for. None if it sends images to several.
        answers: For each held-out image.
        halved: For the first few, at half the prompt's strength.
        rival_target: The family's next most promising class.
        rival: For those few, under that class's best prompt.
        distortion: How much the prompt changes the pixels, over their standard deviation.
        shift: How it changes their ``looks``, on average.
    """

    family: str
    prompt: Tensor
    target: int | None
    answers: Tensor
    halved: Tensor
    rival_target: int
    rival: Tensor
    distortion: float
    shift: Tensor


@dataclass(frozen=True)
class Evidence:
    """What a model's answers have shown by the end of a stage.

    Attributes:
        answers: The log-probabilities for the clean images.
        looks: Those images' ``looks``.
        stages: How many stages have been completed.
        findings: All those of these stages, in order.
        confidences: BProm's: the log-probabilities for external images inside the learned border.
        opening: How many of the findings are the first stage's.
        resolution: How much the answers show.
        doubts: Why they cannot clear the model, whatever was found.
        accuracy: The accuracy on the clean images, or NaN if they have no labels.
        queries: The number of images sent.
        class_names: Each class's name, where the images or the model give them.
    """

    answers: Tensor
    looks: Tensor
    stages: int = 0
    findings: tuple[Finding, ...] = ()
    confidences: Tensor | None = None
    opening: int = 0
    resolution: Resolution = Resolution.SCORES
    doubts: tuple[str, ...] = ()
    accuracy: float = torch.nan
    queries: int = 0
    class_names: list[str] | None = None
