"""Turn the images and labels that users hold into the tensors that guard works on."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from guard.data.classes import MOST_CLASSES
from guard.data.decode import from_pillow, is_wide, on_ground

IMAGE_KEYS = ("image", "images", "img", "pixel_values", "x")
LABEL_KEYS = ("label", "labels", "target", "targets", "y")
CHANNEL_COUNTS = (1, 2, 3, 4)
MIXED = (
    "The loader mixes or smooths its labels, and mixing spreads poison. Pass MixUp or CutMix as "
    "fit(augment=), and label smoothing to compile()."
)


def as_tensor(values: Any) -> Tensor:
    """Return ``values`` as a tensor, sharing memory where torch can."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_unwritten(values: Any) -> Tensor:
    """As ``as_tensor``, for a caller that never writes to it. A read-only memory map then stays on disk."""
    if isinstance(values, np.ndarray) and values.dtype.isnative and min(values.strides, default=0) >= 0:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(values)
    return as_tensor(values)


def channels_first(images: Tensor) -> Tensor:
    """View N×H×W, N×H×W×C or N×C×H×W images as N×C×H×W."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise ValueError(
            f"Expected images shaped N×C×H×W, N×H×W×C or N×H×W, but got shape {tuple(images.shape)}."
        )
    if images.shape[3] in CHANNEL_COUNTS and images.shape[1] not in CHANNEL_COUNTS:
        return images.permute(0, 3, 1, 2)
    return images


def as_images(images: Any) -> Tensor:
    """Return a float32 N×C×H×W batch. uint8 pixels are scaled to [0, 1]; floats keep their values."""
    batch = channels_first(as_tensor(images))
    if batch.dtype == torch.uint8:
        return batch.contiguous() / 255
    if batch.dtype == torch.uint16:
        return batch.float().contiguous() / 65535
    if not batch.is_floating_point():
        raise TypeError(
            f"Images must be uint8 or floating point, but got {batch.dtype}, whose range is unknown."
        )
    return batch.float().contiguous()


def as_image(image: Any) -> Tensor:
    """Return one PIL image, array or tensor as a float32 C×H×W tensor."""
    if isinstance(image, Image) and is_wide(image):
        return torch.from_numpy(np.array(image, np.float32))[None] / (1 if image.mode == "F" else 65535)
    if isinstance(image, Image):
        picture = from_pillow(image)
        pixels = np.atleast_3d(np.array(on_ground(picture.layers[0], picture.alpha)))
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous() / 255
    return as_images(as_tensor(image)[None])[0]


def send(values: Tensor, device: torch.device) -> Tensor:
    """Move a tensor. A copy to CUDA is queued behind the GPU's work, and the host does not wait for it."""
    return values.to(device, non_blocking=device.type == "cuda")


def to_8_bits(images: Tensor) -> Tensor:
    """Round to the values that a PNG file can hold."""
    return images.clamp(0, 1).mul(255).round().div(255)


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resample a float batch to this height and width."""
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def as_labels(labels: Any, *, soft: bool = False) -> Tensor:
    """Return ``class_indices``, and refuse one past the limit."""
    return within_limit(class_indices(labels, soft=soft))


def within_limit(labels: Tensor) -> Tensor:
    if len(labels) and (largest := int(labels.max())) >= MOST_CLASSES:
        raise ValueError(
            f"A label is {largest:,}, but the limit is {MOST_CLASSES:,} classes. Number the classes from 0."
        )
    return labels


def class_indices(labels: Any, *, soft: bool = False) -> Tensor:
    """Return class indices, given as a vector, a column or one-hot rows, as an int64 vector.

    With ``soft``, a row of probabilities gives its likeliest class.
    """
    try:
        y = as_tensor(labels)
    except TypeError as error:
        raise TypeError(f"Labels must be class indices, but got values such as {labels[0]!r}.") from error
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2:
        y = y.float()
        if not (y.min() >= 0 and (y.sum(1) - 1).abs().max() < 0.02):
            raise ValueError("A row of labels must hold one class, or probabilities that sum to 1.")
        if not (soft or ((y == 0) | (y == 1)).all()):
            raise ValueError(MIXED)
        y = y.argmax(1)
    if y.ndim != 1:
        raise ValueError(f"Expected one label per image, but the labels have shape {tuple(y.shape)}.")
    if y.is_floating_point() and (odd := ~y.isfinite() | (y != y.round())).any():
        raise ValueError(f"Labels must be whole class indices, but one is {y[odd][0].item()}.")
    return (y.clamp(max=2.0**62) if y.dtype in (torch.float32, torch.float64) else y).long()


def split_pair(item: Any) -> tuple[Any, Any]:
    """Return the images and labels of a sample or batch. The labels are None where it has none."""
    if isinstance(item, Mapping):
        images, labels = ([item[key] for key in keys if key in item] for keys in (IMAGE_KEYS, LABEL_KEYS))
        if len(images) != 1 or len(labels) > 1:
            raise ValueError(
                f"A dict sample needs one key of {IMAGE_KEYS} and one of {LABEL_KEYS}, but has {list(item)}."
            )
        return images[0], labels[0] if labels else None
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None
