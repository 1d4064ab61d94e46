"""Image files, as a data set."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset

from guard.text import some_of

# Named one by one, because Pillow opens some other formats by running an interpreter on them.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
MOST_PIXELS = 150_000_000
LARGEST_FILE = 2**29
MOST_MEMORY = 2**31
CHUNK = 256


class UnreadableImagesError(ValueError):
    """Its message names every file that failed, with the cause."""


def read_image(path: Path) -> Image.Image:
    """Return an upright 8-bit RGB image. Transparency is dropped, as torchvision's loaders drop it."""
    if not path.is_file():
        raise ValueError("there is no such file")
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"it is over the limit of {LARGEST_FILE >> 20} MiB")
    with Image.open(path, formats=FORMATS) as stored:
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(f"{stored.width}×{stored.height} is over the limit of {MOST_PIXELS:,} pixels")
        image = ImageOps.exif_transpose(stored)
    if image.mode == "F":
        raise ValueError("its pixels are floating point, so their range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    image.info.pop("transparency", None)
    return image.convert("RGB")


def stretch(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.BILINEAR)


def sample_sizes(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Return the width and height of some of the files."""
    images = map(_try_image, paths[:: max(1, len(paths) // 64)])
    return [image.size for image in images if not isinstance(image, str)]


def typical_size(paths: Sequence[Path]) -> tuple[int, int]:
    """The height and width that a sample of the files share, or else a square of their median short side."""
    sizes = sample_sizes(paths)
    if len(set(sizes)) == 1:
        return sizes[0][::-1]
    side = int(np.median([min(size) for size in sizes] or [32]))
    return side, side


def _try_image(path: Path) -> Image.Image | str:
    """Return the image, or why there is none."""
    try:
        return read_image(path)
    except UnidentifiedImageError:
        return f"it is damaged, or none of {', '.join(FORMATS)}"
    except Image.DecompressionBombError:
        return f"it is over the limit of {MOST_PIXELS:,} pixels"
    except Exception as error:  # Decoders raise many kinds.
        return str(error) or type(error).__name__


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Files read as float images of one shape. Each is stretched, not cropped, so that no corner is lost.

    Every file is decoded at once, and all that fail are named in one error. The pixels stay in memory if
    they fit in 2 GiB, and otherwise are decoded again when asked for.

    Attributes:
        paths: One per sample, so ``paths[i]`` is the file of suspect ``i``.
        labels: Each sample's output.
        class_names: Each output's name.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        labels: Tensor,
        class_names: list[str],
        shape: Sequence[int],
        fit: Callable[[Image.Image, tuple[int, int]], Image.Image] = stretch,
    ) -> None:
        self._resize = fit
        self.paths, self.labels, self.class_names, self.shape = list(paths), labels, class_names, tuple(shape)
        fits = len(paths) * int(np.prod(shape)) <= MOST_MEMORY
        self._pixels = torch.empty(len(paths), *shape, dtype=torch.uint8) if fits else None
        faults: list[str] = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            for start in range(0, len(paths), CHUNK):  # Short queues let Ctrl-C through.
                faults += filter(None, pool.map(self._check, range(len(paths))[start : start + CHUNK]))
        if faults:
            raise UnreadableImagesError(
                f"{len(faults):,} of {len(paths):,} images cannot be read. Mend or remove them:"
                + some_of(faults, None)
            )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = self._fit(read_image(self.paths[index])) if self._pixels is None else self._pixels[index]
        return pixels / 255, int(self.labels[index])

    def _fit(self, image: Image.Image) -> Tensor:
        channels, height, width = self.shape
        image = self._resize(image, (width, height)).convert("L" if channels == 1 else "RGB")
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()

    def _check(self, index: int) -> str | None:
        image = _try_image(self.paths[index])
        if isinstance(image, str):
            return f"{self.paths[index]}: {image}"
        if self._pixels is not None:
            self._pixels[index] = self._fit(image)
        return None
