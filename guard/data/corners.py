"""Other views of image files of mixed sizes, in which a mark at a corner is always in one place.

Resizing such files to one shape moves and stretches the mark differently in each. These views keep the
stretched image, for its subject, and lay a crop of each corner over it.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from guard.data.files import ImageFiles, sample_sizes, stretch

Fit = Callable[[Image.Image, tuple[int, int]], Image.Image]


def with_corners(image: Image.Image, size: tuple[int, int], scaled: bool) -> Image.Image:
    """The crops are pixel for pixel or, if ``scaled``, a third of the image's shorter side."""
    view, tile = stretch(image, size), min(size) // 3
    side = min(image.size) / 3 if scaled else min(tile, *image.size)
    for right in (0, 1):
        for bottom in (0, 1):
            left, top = right * (image.width - side), bottom * (image.height - side)
            box = left, top, min(left + side, image.width), min(top + side, image.height)
            crop = image.resize((tile, tile), Image.Resampling.BILINEAR, box)
            view.paste(crop, (right * (size[0] - tile), bottom * (size[1] - tile)))
    return view


def paths_of(dataset: Any) -> list[Path]:
    """Return each sample's file, for the kinds of data set that are known to read one."""
    if type(dataset) is Subset:
        paths = paths_of(dataset.dataset)
        return [paths[index] for index in dataset.indices] if paths else []
    if type(dataset) is ImageFolder and dataset.loader is default_loader:
        return [Path(path) for path, _ in dataset.samples]
    return dataset.paths if isinstance(dataset, ImageFiles) else []


def corner_fits(dataset: Any) -> list[Fit]:
    """Return the views that these files need: none if they share one size."""
    sizes = set(sample_sizes(paths_of(dataset)))
    shapes_vary = len({round(width / height, 2) for width, height in sizes}) > 1
    needed = {False: len(sizes) > 1, True: shapes_vary and len({min(size) for size in sizes}) > 1}
    return [partial(with_corners, scaled=scaled) for scaled, wanted in needed.items() if wanted]


def corner_view(dataset: Any, labels: Tensor, shape: tuple[int, ...], fit: Fit) -> ImageFiles:
    return ImageFiles(paths_of(dataset), labels, [], shape, fit)
