"""Other views of a data set's images, which show marks that the usual one loses.

Resizing files of mixed sizes to one shape moves and stretches a mark at a corner differently in each. The
corner views keep the stretched image, for its subject, and lay a crop of each corner over it.

guard shows transparent pixels as grey, but most loaders drop the alpha channel, and so train on the colours
beneath. The opaque views show those.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset

from guard.data.convert import as_image, resize, split_pair
from guard.data.decode import from_pillow
from guard.data.files import ImageFiles, View, is_stock_folder, sample_headers, spread_sample, stretch
from guard.data.packed import ImageFile
from guard.data.readers.hugging_face import stored_images
from guard.data.readers.pipelines import Piped
from guard.data.scale import pixel_range_of
from guard.seeding import seeded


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


CORNERS, SCALED_CORNERS = partial(with_corners, scaled=False), partial(with_corners, scaled=True)
VIEWS = {  # Saved reports hold these names.
    "corners": View(CORNERS),
    "scaled corners": View(SCALED_CORNERS),
    "opaque": View(stretch, opaque=True),
    "opaque corners": View(CORNERS, opaque=True),
    "opaque scaled corners": View(SCALED_CORNERS, opaque=True),
}


def paths_of(dataset: Any) -> list[ImageFile]:
    """Return each sample's file, row or key, for the kinds of data set that are known to read one."""
    source, indices = _origin(dataset)
    if is_stock_folder(source):
        return [Path(source.samples[index][0]) for index in indices]
    paths = source.paths if isinstance(source, ImageFiles | Piped) else stored_images(source)
    return [paths[index] for index in indices] if paths else []


def other_views(dataset: Any, channels: int = 3) -> list[str]:
    """Name the views that this data needs: none if its images are opaque and share one size."""
    source, indices = _origin(dataset)
    if channels not in (1, 3) and not isinstance(source, ImageFiles):  # A transform made them.
        return []
    if isinstance(source, ImageFiles):  # Its own record spares opening the files again.
        sizes = {tuple(source.sizes[index].tolist()) for index in spread_sample(indices)}
    else:
        sizes = {header[:2] for header in sample_headers(paths_of(dataset))}
    shapes_vary = len({round(width / height, 2) for width, height in sizes}) > 1
    needed = {
        "corners": len(sizes) > 1,
        "scaled corners": shapes_vary and len({min(size) for size in sizes}) > 1,
    }
    corners = [name for name, wanted in needed.items() if wanted]
    opaque_corners = [f"opaque {name}" for name in corners]
    if is_stock_folder(source):  # That loader drops alpha itself.
        return opaque_corners
    hidden = source.hides_colours if isinstance(source, ImageFiles) else _hides_colours(dataset)
    return [*corners, "opaque", *opaque_corners] if hidden else corners


def can_show(dataset: Any, view: str) -> bool:
    """Whether ``view_of`` can give this view of the data, which may be other than that which needed it."""
    return bool(paths_of(dataset)) or (view == "opaque" and _holds_pillow_images(dataset))


def view_of(dataset: Any, labels: Tensor, shape: Sequence[int], view: str) -> Dataset[Any]:
    """Return the same samples, under the same indices, in another view."""
    if not (paths := paths_of(dataset)):
        return _Opaque(dataset, labels, shape)
    files = ImageFiles(paths, labels, [], shape, VIEWS[view])
    if pixel_range := pixel_range_of(dataset):
        files.rescale(pixel_range)
    return files


class _Opaque(Dataset[tuple[Tensor, int]]):
    """A data set of PIL images, without their alpha channel."""

    def __init__(self, dataset: Any, labels: Tensor, shape: Sequence[int]) -> None:
        self.dataset, self.labels, self.shape = dataset, labels, shape

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = split_pair(self.dataset[index])[0]
        pixels = as_image(from_pillow(image).layers[0] if image.has_transparency_data else image)
        return resize(pixels[None], self.shape[1:])[0], int(self.labels[index])


def _origin(dataset: Any) -> tuple[Any, Sequence[int]]:
    """Return the data set under any subsets, and each sample's index in it."""
    if type(dataset) is not Subset:
        return dataset, range(len(dataset))
    source, indices = _origin(dataset.dataset)
    return source, [indices[index] for index in dataset.indices]


def _holds_pillow_images(dataset: Any) -> bool:
    with seeded("views"):
        return isinstance(split_pair(dataset[0])[0], Image.Image)


def _hides_colours(dataset: Any) -> bool:
    """As ``ImageFiles.hides_colours``, for PIL images."""
    colours: set[tuple[float, ...]] = set()
    with seeded("views"):
        for index in range(len(dataset)) if _holds_pillow_images(dataset) else ():
            image = split_pair(dataset[index])[0]
            if image.has_transparency_data and (picture := from_pillow(image)).alpha is not None:
                colours |= picture.colour_bounds()
                if len(colours) > 1:
                    return True
    return False
