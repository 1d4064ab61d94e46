"""What a model takes in, and how a batch of any size passes through it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guard.data.arrays import Transform
from guard.data.convert import CHANNEL_COUNTS, resize
from guard.data.readers.listed import LARGEST_SIDE
from guard.data.stored import Stored
from guard.models.answers import as_table, named_outputs
from guard.models.outputs import AmbiguousOutputError, Picker

PIXEL_TYPES = ("float16", "float32", "float64", "uint8")
LARGEST_BATCH = 1024
MOST_VALUES = 2**28  # In one batch: a GiB of float32.

Part = tuple[Any, int, int]  # A model's answer, the images that it is about, and how many are not padding.


@dataclass(frozen=True)
class Port:
    """A model's image input.

    Attributes:
        dtype: One of ``PIXEL_TYPES``.
        channels_last: Whether it takes N×H×W×C.
        shape: Its four sizes, with None for those that may vary.
    """

    dtype: str = "float32"
    channels_last: bool = False
    shape: tuple[int | None, ...] = (None,) * 4

    @classmethod
    def declared(cls, dtype: str, shape: Sequence[Any], channels_last: bool) -> "Port":
        """Read a declaration, whose open sizes are names, None or -1. ``channels_last`` settles a tie."""
        if dtype not in PIXEL_TYPES or len(shape) != 4:
            raise ValueError(
                f"The model must take a 4-D batch of float or uint8 images, but takes {dtype} {list(shape)}."
            )
        sizes = tuple(size if isinstance(size, int) and size > 0 else None for size in shape)
        _require_bounded([size or 1 for size in sizes])
        first, last = sizes[1] in CHANNEL_COUNTS, sizes[3] in CHANNEL_COUNTS
        return cls(dtype, channels_last if first == last else last, sizes)

    @property
    def image_shape(self) -> tuple[int | None, ...]:
        """C×H×W, whatever the layout."""
        return (self.shape[3], *self.shape[1:3]) if self.channels_last else self.shape[1:]

    def convert(self, images: Tensor) -> np.ndarray:
        given = tuple(images.shape[1:])
        if any(wanted not in (None, size) for wanted, size in zip(self.image_shape, given, strict=True)):
            raise ValueError(
                f"The model takes images of shape {self.image_shape}, but these are {given}. "
                "Use images of the model's size, or a detector that was fitted on such."
            )
        x = images.permute(0, 2, 3, 1) if self.channels_last else images
        x = x.mul(255).round().clamp(0, 255) if self.dtype == "uint8" else x
        return np.ascontiguousarray(x.detach().cpu().numpy(), self.dtype)


def require_channels(images: Tensor, channels: int) -> None:
    if images.shape[1] != channels:
        raise ValueError(
            f"The model takes {channels} channels, but these images have {images.shape[1]}. For a model that "
            "takes one, use grey images, as --grey does."
        )


def _require_bounded(shape: Sequence[int]) -> None:
    if shape[0] > LARGEST_BATCH or math.prod(shape) > MOST_VALUES:
        raise ValueError(
            f"The model takes only batches of shape {tuple(shape)}. The limit is {LARGEST_BATCH:,} images "
            f"and {MOST_VALUES:,} values. Export it with a smaller batch, or with one of any size."
        )


def in_parts(run: Callable[[Any], Any], x: Any, size: int | None, fixed: bool) -> Iterable[Part]:
    """Call ``run`` on ``size`` images at a time, or on all. If the size is ``fixed``, pad the last call."""
    size = size or len(x)
    if fixed:
        _require_bounded([size, *x.shape[1:]])
    for start in range(0, len(x), size):
        part = x[start : start + size]
        count = len(part)
        if fixed and count < size:
            part = part[np.arange(size) % count]
        yield run(part), len(part), count


def _join(parts: Sequence[Part]) -> dict[str, Any]:
    """Return each output for all the images. One with no row for each stays as the first part gave it."""
    outputs = [named_outputs(answer, sent) for answer, sent, _ in parts]
    joined = dict(outputs[0])
    for name in joined:
        tables = [as_table(each.get(name), part[1]) for each, part in zip(outputs, parts, strict=True)]
        if all(table is not None for table in tables):
            rows = [table[: part[2]] for table, part in zip(tables, parts, strict=True)]
            if isinstance(rows[0], list):
                joined[name] = [row for some in rows for row in some]
            else:
                joined[name] = torch.cat(rows) if isinstance(rows[0], Tensor) else np.concatenate(rows)
    return joined


class Adapter:
    """A query function around a model.

    It returns N×K scores, or for each image a dict from label to score if the model names its classes.
    If only the number of classes can tell which output holds the scores, it returns a dict of the outputs.

    Attributes:
        input_shape: The C×H×W that the model takes, with None for a size that it leaves open.
        stretches_to: The height and width that it brings images of any size to, if it does.
        class_names: The name of each output, if the model records them.
        pixel_range: The range of wide pixels that the model was trained on, if it records one.
    """

    def __init__(
        self,
        run: Callable[[Tensor], Iterable[Part]],
        output: str | int | None,
        input_shape: Sequence[int | None] | None = None,
        class_names: list[str] | None = None,
        arrays: bool = False,
    ) -> None:
        self.input_shape, self.class_names = tuple(input_shape or (None,) * 3), class_names
        self.pixel_range: Any = None
        self.stretches_to: tuple[int, int] | None = None
        self._run, self._pick, self._arrays = run, Picker(output), arrays

    @classmethod
    def through(
        cls,
        port: Port,
        run: Callable[[np.ndarray], Iterable[Part]],
        preprocess: Transform | None,
        output: str | int | None,
        class_names: list[str] | None = None,
    ) -> "Adapter":
        """Adapt a model that takes and gives NumPy arrays."""

        def prepared(images: Tensor) -> Iterable[Part]:
            return run(port.convert(preprocess(images) if preprocess else images))

        return cls(prepared, output, port.image_shape, class_names, arrays=True)

    def stretching(self) -> "Adapter":
        """Take images of any size from now on, and stretch them to the model's."""
        channels, height, width = self.input_shape
        if height and width:
            self.input_shape, self.stretches_to = (channels, None, None), (height, width)
        return self

    def shape_for(self, stored: Stored, attacked: bool = False) -> tuple[int, int, int]:
        """Return the C×H×W to read data in for this model.

        A trigger was made for the data's usual size, so it goes on before any stretching.
        """
        wanted = self.input_shape
        if self.stretches_to and not attacked:
            largest = max(LARGEST_SIDE, *self.stretches_to)
            usual = stored.shape(largest)
        else:
            usual = stored.shape() if None in wanted else (0, 0, 0)
        return wanted[0] or usual[0], wanted[1] or usual[1], wanted[2] or usual[2]

    def __call__(self, images: Tensor) -> Any:
        if self.stretches_to:
            images = resize(images, self.stretches_to)
        outputs = _join(list(self._run(images)))
        try:
            scores = self._pick(outputs, len(images))
        except AmbiguousOutputError:
            return outputs
        return scores.numpy() if self._arrays and isinstance(scores, Tensor) else scores
