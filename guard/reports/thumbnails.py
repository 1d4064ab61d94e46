"""Images as data URIs, as sharp as a budget of bytes allows."""

import io
from base64 import b64encode
from collections.abc import Callable, Sequence
from typing import TypeVar

from PIL import Image
from torch import Tensor

T = TypeVar("T")

LOSSLESS = 100
# The longest side and WebP's quality, from the best to the smallest.
GRADES = ((224, LOSSLESS), (224, 90), (160, 80), (128, 75), (96, 70), (80, 65), (64, 60), (48, 50))
TRIED = 8


def data_uri(image: Tensor, grade: tuple[int, int] = GRADES[0]) -> str:
    """Return a C×H×W image in [0, 1] as WebP."""
    shown = image[: 3 if len(image) >= 3 else 1]  # Further bands have no colour.
    pixels = shown.clamp(0, 1).mul_(255).round_().byte().permute(1, 2, 0).squeeze(2)
    picture, buffer, (side, quality) = Image.fromarray(pixels.numpy(force=True)), io.BytesIO(), grade
    picture.thumbnail((side, side), Image.Resampling.BILINEAR)
    # Without loss, the quality is the effort.
    picture.save(buffer, "WEBP", lossless=quality == LOSSLESS, quality=quality % LOSSLESS, method=1)
    return f"data:image/webp;base64,{b64encode(buffer.getvalue()).decode()}"


def thumbnails(keys: Sequence[T], image_of: Callable[[T], Tensor], budget: int) -> dict[T, str]:
    """Return a URI for each key, in the best grade, if any, at which all take about ``budget`` bytes."""
    tried = [image_of(key) for key in keys[:: max(1, len(keys) // TRIED)]]

    def fits(grade: tuple[int, int]) -> bool:
        return sum(len(data_uri(image, grade)) for image in tried) * len(keys) <= budget * len(tried)

    grade = next(filter(fits, GRADES), GRADES[-1])
    return {key: data_uri(image_of(key), grade) for key in keys}
