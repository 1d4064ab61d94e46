"""Turn the bytes of an image file into upright pixels, with all of their bands and shades."""

import io
import stat
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from guard.data.packed import ImageFile, Packed, require_small

# Named one by one, because Pillow opens some other formats by running an interpreter on them.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
MOST_PIXELS = 150_000_000
MOST_BANDS = 256
GROUND = 128  # Behind transparent pixels. Black and white drawings both show on grey.

TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK, YCBCR, LAB = 0, 1, 2, 5, 6, 8
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A decoded image.

    Attributes:
        layers: One RGB image, or one image for each band. Pixels wider than 8 bits have mode F, unscaled.
        alpha: The opacity, if any pixel is not opaque.
        inverted: Whether the lowest wide value is white.
    """

    layers: list[Image.Image]
    alpha: Image.Image | None = None
    inverted: bool = False

    @property
    def wide(self) -> bool:
        return self.layers[0].mode == "F"

    @property
    def bands(self) -> int:
        return sum(len(layer.getbands()) for layer in self.layers)

    def colour_bounds(self) -> set[tuple[float, ...]]:
        """Return each band's lowest value, and each band's highest. A flat picture has only one colour."""
        return set(map(tuple, np.vstack([layer.getextrema() for layer in self.layers]).T.tolist()))

    def extremes(self) -> tuple[float, float]:
        """Return the lowest and the highest value of any band."""
        bounds = self.colour_bounds()
        return min(map(min, bounds)), max(map(max, bounds))


class Header(NamedTuple):
    width: int
    height: int
    bands: int


def read_bytes(path: ImageFile) -> bytes:
    """Return an image file's bytes. A pipe or a device is refused, since it might never end."""
    if isinstance(path, Packed):
        return path.read_bytes()
    try:
        info = path.stat()
    except (FileNotFoundError, NotADirectoryError) as error:
        raise ValueError("there is no such file") from error
    if not stat.S_ISREG(info.st_mode):
        raise ValueError("it is not a file")
    require_small(info.st_size)
    return path.read_bytes()


def decode(content: bytes) -> Picture:
    """Return the picture in a file. Of an animation, that is the first frame."""
    if content.startswith(TIFF_STARTS) and (picture := _tiff(content)):
        return picture
    with _open(content) as image:
        if image.format == "PNG" and content[24] == 16 and not is_wide(image):  # Pillow would keep 8 bits.
            import imagecodecs

            bands = np.moveaxis(imagecodecs.png_decode(content), 2, 0)
            return _turned(_from_bands(bands, len(bands) in (2, 4)), _orientation(image))
        image.load()
        return _turned(from_pillow(image), _orientation(image))


def read_header(content: bytes) -> Header:
    """Return the upright size and the bands, with no decoding where the format allows that."""
    if content.startswith(TIFF_STARTS):
        picture = decode(content)
        return Header(*picture.layers[0].size, picture.bands)
    with _open(content) as image:
        width, height = image.size
        return Header(height, width, 3) if _orientation(image) >= 5 else Header(width, height, 3)


def is_grey(content: bytes) -> bool:
    with _open(content) as image:
        return image.mode == "L" or is_wide(image)


def why_unreadable(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return f"it is damaged, or none of {', '.join(FORMATS)}"
    if isinstance(error, Image.DecompressionBombError):
        return f"it is over the limit of {MOST_PIXELS:,} pixels"
    return str(error) or type(error).__name__


def is_wide(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def from_pillow(image: Image.Image) -> Picture:
    if is_wide(image):
        return _from_bands(np.asarray(image)[None])
    if not image.has_transparency_data:
        return Picture([image if image.mode in ("L", "RGB") else image.convert("RGB")])
    image = image.convert("LA" if image.mode == "La" else "RGBA")
    alpha = image.getchannel("A")
    return Picture([image.convert("RGB")], None if alpha.getextrema() == (255, 255) else alpha)


def on_ground(layer: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Return an RGB image as it looks over grey."""
    return (
        layer if alpha is None else Image.composite(layer, Image.new("RGB", layer.size, (GROUND,) * 3), alpha)
    )


def _open(content: bytes) -> Image.Image:
    # From memory, because Pillow scrambles a turned TIFF that it maps from a file.
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    _require_size(*image.size)
    return image


def _require_size(width: int, height: int, bands: int = 1) -> None:
    if bands > MOST_BANDS:
        raise ValueError(f"its pages and bands are over the limit of {MOST_BANDS}")
    if width * height * max(3, bands) > 3 * MOST_PIXELS:
        size = f"{width}×{height}" + (f", in {bands} bands," if bands > 3 else "")
        raise ValueError(f"{size} is over the limit of {MOST_PIXELS:,} pixels")


def _orientation(image: Image.Image) -> int:
    """Only this tag is read, so that a faulty one among the others does no harm."""
    with suppress(Exception):  # Pillow raises many kinds on faulty EXIF data.
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
            return int(orientation)
    return 1


def _turned(picture: Picture, orientation: int) -> Picture:
    if (turn := TURNS.get(orientation)) is None:
        return picture
    alpha = picture.alpha and picture.alpha.transpose(turn)
    return Picture([layer.transpose(turn) for layer in picture.layers], alpha, picture.inverted)


def _from_bands(bands: np.ndarray, has_alpha: bool = False, inverted: bool = False) -> Picture:
    """Return the picture in a C×H×W array."""
    if bands.dtype == np.uint8:
        return Picture([Image.fromarray(255 - band if inverted else band) for band in bands])
    if bands.dtype.kind not in "uif" or not np.isfinite(bands := bands.astype(np.float32)).all():
        raise ValueError("it has pixels that are NaN, infinite or complex")
    alpha = None
    if has_alpha:
        bands, opacity = bands[:-1], bands[-1] * 255 / (65535 if bands[-1].max() > 1 else 1)
        alpha = (
            Image.fromarray(opacity.round().clip(0, 255).astype(np.uint8)) if opacity.min() < 254.5 else None
        )
    return Picture([Image.fromarray(band) for band in bands], alpha, inverted)


def _tiff(content: bytes) -> Picture | None:
    """Read a TIFF with several pages, extra bands or wide pixels. Return None if Pillow reads it whole."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        listed: list[Any] = list(islice(file.pages, 2 * MOST_BANDS + 1))
        pages = [page for page in listed if not (page.is_reduced or page.is_mask)] or listed[:1]
        if not pages:
            return None
        first = pages[0]
        colours = {RGB: 3, YCBCR: 3, LAB: 3, CMYK: 4}.get(first.photometric, 1)
        has_alpha = len(pages) == 1 and first.samplesperpixel == colours + 1 and 0 not in first.extrasamples
        plain = first.photometric in (WHITE_IS_ZERO, BLACK_IS_ZERO, RGB)
        whole = len(pages) == 1 and first is listed[0] and first.samplesperpixel == colours + has_alpha
        if whole and first.imagedepth == 1 and (first.dtype in (np.uint8, np.bool_) or not plain):
            return None
        if len({(page.imagewidth, page.imagelength, page.dtype, page.photometric) for page in pages}) > 1:
            raise ValueError(
                f"its {len(pages)} pages differ in size or kind, so they are no bands of one image"
            )
        if not plain and not (first.photometric == YCBCR and first.compression == tifffile.COMPRESSION.JPEG):
            raise ValueError("it has several pages or extra bands, which are read only as grey or RGB")
        _require_size(
            first.imagewidth, first.imagelength, sum(p.samplesperpixel * p.imagedepth for p in pages)
        )
        arrays = [np.moveaxis(page.asarray(squeeze=False, maxworkers=1), -1, 0) for page in pages]
        bands = np.concatenate([array.reshape(-1, first.imagelength, first.imagewidth) for array in arrays])
        if first.bitspersample < 8:
            bands = bands.astype(np.uint8) * (255 // (2**first.bitspersample - 1))
        inverted = first.tags.valueof("PhotometricInterpretation") == WHITE_IS_ZERO
        return _turned(_from_bands(bands, has_alpha, inverted), first.tags.valueof("Orientation", 1))
