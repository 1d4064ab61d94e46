"""Image files, as a data set."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median, mode
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from guard.data.decode import (
    GROUND,
    Header,
    Picture,
    decode,
    is_grey,
    on_ground,
    read_bytes,
    read_header,
    why_unreadable,
)
from guard.data.packed import ImageFile
from guard.data.scale import choose_range, scaled
from guard.text import some_of

MOST_MEMORY = 2**31
MOST_FAULTS_SHOWN = 50
CHUNK = 16
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

T = TypeVar("T")
Result = TypeVar("Result")
Fit = Callable[[Image.Image, tuple[int, int]], Image.Image]


class UnreadableImagesError(ValueError):
    """Its message counts the files that failed, and names the first of them with the cause."""


def stretch(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BILINEAR)


class View(NamedTuple):
    """A way to show an image file.

    Attributes:
        fit: Brings the image to a width and height.
        opaque: Whether to drop the alpha channel, and so show the colours under transparent pixels.
    """

    fit: Fit = stretch
    opaque: bool = False


AS_SEEN = View()


class _Unscaled(NamedTuple):
    """Wide pixels in their final size. They wait for the scale, which is known once every file is read."""

    values: np.ndarray
    alpha: np.ndarray | None
    inverted: bool

    def scale(self, pixel_range: Sequence[float]) -> np.ndarray:
        values = scaled(self.values, pixel_range)
        values = 1 - values if self.inverted else values
        return values if self.alpha is None else values * self.alpha + (1 - self.alpha) * (GROUND / 255)


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Files read as float images of one shape. Each is stretched, not cropped, so that no corner is lost.

    Every file is decoded at once, and those that fail are named in one error. The pixels stay in memory if
    they fit in 2 GiB, and otherwise are decoded again when asked for.

    Attributes:
        paths: One per sample, so ``paths[i]`` is the file of suspect ``i``, or its row or key.
        labels: Each sample's output.
        class_names: Each output's name.
        pixel_range: The values that become 0 and 1, in files with more than 8 bits. None if there are none.
        sizes: Each file's own width and height.
        digests: A hash of each file's bytes, as a row.
        hides_colours: Whether the files with transparent pixels differ at all once they are made opaque.
    """

    def __init__(
        self,
        paths: Sequence[ImageFile],
        labels: Tensor,
        class_names: list[str],
        shape: Sequence[int],
        view: View = AS_SEEN,
    ) -> None:
        self.paths, self.labels, self.class_names, self.shape = list(paths), labels, class_names, tuple(shape)
        self._view, count = view, len(paths)
        fits = count * int(np.prod(shape)) <= MOST_MEMORY
        self._pixels = torch.empty(count, *shape, dtype=torch.uint8) if fits else None
        self._wide: dict[int, _Unscaled | None] = {}
        self._extremes = np.full((count, 2), np.nan)
        self._covered: set[tuple[float, ...]] = set()
        self.sizes, self.digests = np.zeros((count, 2), np.int32), np.zeros((count, 16), np.uint8)
        if faults := [fault for fault in _for_each(self._load, range(count)) if fault]:
            raise UnreadableImagesError(
                f"{len(faults):,} of {count:,} images cannot be read. Mend or remove them:"
                + some_of(faults, MOST_FAULTS_SHOWN)
            )
        self.hides_colours = len(self._covered) > 1
        self.pixel_range = choose_range(self.extremes()) if self._wide else None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        index, label = range(len(self))[index], int(self.labels[index])
        if self._pixels is not None and index not in self._wide:
            return self._pixels[index] / 255, label
        pixels = self._wide.get(index) or self._draw(decode(read_bytes(self.paths[index])))
        if not isinstance(pixels, _Unscaled):
            return pixels.expand(self.shape).contiguous() / 255, label
        if self.pixel_range is None:
            raise ValueError(f"{self.paths[index]} has changed since it was first read.")
        return torch.from_numpy(pixels.scale(self.pixel_range)).expand(self.shape).contiguous(), label

    def extremes(self) -> np.ndarray:
        """Return the lowest and the highest value of each file with wide pixels."""
        return self._extremes[sorted(self._wide)]

    def rescale(self, pixel_range: Sequence[float]) -> None:
        self.pixel_range = list(pixel_range)

    def _load(self, index: int) -> str | None:
        """Decode a file, and keep all that is wanted of it. Return why it cannot be read, if it cannot."""
        try:
            picture = decode(content := read_bytes(self.paths[index]))
        except Exception as error:  # Decoders raise many kinds.
            return f"{self.paths[index]}: {why_unreadable(error)}"
        if picture.bands != self.shape[0] and not {picture.bands, self.shape[0]} <= {1, 3}:
            return f"{self.paths[index]}: it has {picture.bands} pages or bands, not {self.shape[0]}"
        self.sizes[index] = picture.layers[0].size
        self.digests[index] = np.frombuffer(hashlib.blake2b(content, digest_size=16).digest(), np.uint8)
        if picture.alpha is not None and len(self._covered) < 2:
            self._covered.update(picture.colour_bounds())
        if picture.wide:
            self._wide[index], self._extremes[index] = None, picture.extremes()
            channels = min(picture.bands, self.shape[0]) + (picture.alpha is not None)
            if 4 * len(self) * channels * self.shape[1] * self.shape[2] > MOST_MEMORY:
                return None
        if self._pixels is not None:
            if isinstance(pixels := self._draw(picture), _Unscaled):
                self._wide[index] = pixels
            else:
                self._pixels[index] = pixels
        return None

    def _draw(self, picture: Picture) -> Tensor | _Unscaled:
        """Return C×H×W pixels of the data set's size. A grey image keeps its one channel."""
        (channels, height, width), fit = self.shape, self._view.fit
        alpha = None if self._view.opaque else picture.alpha
        layers = [
            fit(each if picture.wide else on_ground(each, alpha), (width, height)) for each in picture.layers
        ]
        if channels == 1 < picture.bands and not picture.wide:
            layers = [(layers[0] if len(layers) == 1 else Image.merge("RGB", layers)).convert("L")]
        values = np.concatenate([np.atleast_3d(np.asarray(layer)) for layer in layers], 2)
        if not picture.wide:
            return torch.from_numpy(values).permute(2, 0, 1)
        values = (values @ LUMA)[None] if channels == 1 < picture.bands else np.moveaxis(values, 2, 0)
        opacity = None if alpha is None else np.asarray(fit(alpha, (width, height)), np.float32) / 255
        return _Unscaled(values, opacity, picture.inverted)


def is_stock_folder(dataset: Any) -> bool:
    """Whether this is torchvision's ``ImageFolder``, with its own loader."""
    return type(dataset) is ImageFolder and dataset.loader is default_loader


def spread_sample(items: Sequence[T], count: int = 64) -> Sequence[T]:
    """Return about ``count`` items, from all over the sequence."""
    return items[:: max(1, len(items) // count)]


def sample_headers(paths: Sequence[ImageFile]) -> list[Header]:
    """Return the sizes of some of the files."""
    headers = []
    with _quiet():
        for path in spread_sample(paths):
            with suppress(Exception):  # The file is named when all are read.
                headers.append(read_header(read_bytes(path)))
    return headers


def typical_shape(paths: Sequence[ImageFile]) -> tuple[int, int, int]:
    """The C×H×W that a sample of the files share, or else a square of their median short side."""
    headers = sample_headers(paths) or [Header(32, 32, 3)]
    channels = mode(3 if header.bands == 1 else header.bands for header in headers)
    if len({header[:2] for header in headers}) == 1:
        return channels, headers[0].height, headers[0].width
    side = int(median(min(header[:2]) for header in headers))
    return channels, side, side


def shared_size(paths: Sequence[ImageFile]) -> tuple[int, int] | None:
    """Return the height and width that a sample of the files share, if they do."""
    sizes = {(header.height, header.width) for header in sample_headers(paths)}
    return sizes.pop() if len(sizes) == 1 else None


def are_grey(paths: Sequence[ImageFile]) -> bool:
    """Whether every file has one band."""
    with _quiet(), suppress(Exception):  # The file is named when all are read.
        return all(is_grey(read_bytes(path)) for path in paths)
    return False


def file_extremes(paths: Sequence[ImageFile]) -> np.ndarray:
    """As ``ImageFiles.extremes``, without keeping the images. Unreadable files are passed over."""

    def span(path: ImageFile) -> tuple[float, float] | None:
        with suppress(Exception):
            if (picture := decode(read_bytes(path))).wide:
                return picture.extremes()
        return None

    return np.array([found for found in _for_each(span, paths) if found]).reshape(-1, 2)


def _for_each(function: Callable[[T], Result], items: Sequence[T]) -> list[Result]:
    """Map over threads. Each takes a few items at a time, and short queues let Ctrl-C through."""
    threads, results = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool, _quiet():
        for start in range(0, len(items), 4 * threads * CHUNK):
            some = items[start : start + 4 * threads * CHUNK]
            chunks = (some[at : at + CHUNK] for at in range(0, len(some), CHUNK))
            for done in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
                results += done
    return results


@contextmanager
def _quiet() -> Iterator[None]:
    """Pillow warns of large images, which have a limit here, and of faulty tags, which are not used."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield
