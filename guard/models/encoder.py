"""A pretrained network that describes images. It has never seen the data's labels, so no poison misled it."""

import copy
from collections.abc import Mapping
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from guard.data import Preprocess
from guard.defaults import DEFAULT_ENCODER
from guard.models.precision import has_bfloat16

REVISION = "4610ca143709d58a633b6397a74412c2c3842454"  # The commit of the default's weights on the hub.
SIDE = 84  # Six of the default's patches each way.


class Unavailable(OSError):
    """An encoder's weights are neither in the cache nor within reach."""


class Encoder:
    """Runs a network on true pixels, in [0, 1].

    Args:
        network: A timm model, which gets the normalisation that it was trained with, or any other module,
            which gets N×3×H×W images in [0, 1] as they are. guard uses a copy.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.prepare, self.layers = Preprocess(), []
        if config := getattr(network, "pretrained_cfg", None):
            size = getattr(getattr(network, "patch_embed", None), "img_size", None)
            size = size or (config["input_size"][1:] if config.get("fixed_input_size") else (SIDE, SIDE))
            mean, std = config.get("mean", IMAGENET_DEFAULT_MEAN), config.get("std", IMAGENET_DEFAULT_STD)
            self.prepare = Preprocess(mean, std, size)
        if hasattr(network, "forward_intermediates"):
            depth = len(network.feature_info)  # type: ignore[arg-type]
            self.layers = sorted({max(depth // 4 - 1, 0), max(depth // 2 - 1, 0)})

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return N×D descriptions of a batch, on its device.

        "meaning" is the network's output. A timm model also gives "style" and "peaks": the mean and the
        maximum, over the image, of two earlier layers, which still hold what the output learned to ignore.
        """
        network = self.network.to(pixels.device)
        if pixels.shape[1] != 3:
            pixels = pixels.mean(1, keepdim=True).expand(-1, 3, -1, -1)
        images = self.prepare(pixels)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=has_bfloat16(images.device)):
            if not self.layers:
                return {"meaning": _pooled(network(images))}
            last, maps = network.forward_intermediates(images, self.layers, norm=True)  # type: ignore[operator]
            meaning = network.forward_head(last, pre_logits=True)  # type: ignore[operator]
        return {
            "meaning": meaning.float(),
            "style": torch.cat([each.float().mean((2, 3)) for each in maps], 1),
            "peaks": torch.cat([each.float().amax((2, 3)) for each in maps], 1),
        }


EncoderChoice = str | nn.Module | Encoder | None


def load_encoder(choice: EncoderChoice) -> Encoder | None:
    """Return the encoder that a timm name, a module or None stands for. Only weights are downloaded.

    Raises:
        Unavailable: The weights could not be had.
    """
    if choice is None or isinstance(choice, Encoder):
        return choice
    if isinstance(choice, nn.Module):
        return Encoder(choice)
    check_encoder(choice)
    try:
        if choice != DEFAULT_ENCODER:
            return Encoder(timm.create_model(choice, pretrained=True, num_classes=0))
        weights = {"file": hf_hub_download(f"timm/{DEFAULT_ENCODER}", "model.safetensors", revision=REVISION)}
    except OSError as error:
        raise Unavailable(f"The weights of the encoder {choice} could not be had.") from error
    return Encoder(
        timm.create_model(DEFAULT_ENCODER, True, pretrained_cfg_overlay=weights, num_classes=0, img_size=SIDE)
    )


def check_encoder(choice: object) -> None:
    """Refuse what can be no encoder, before any work starts."""
    if not isinstance(choice, EncoderChoice):
        raise TypeError(f"encoder must be a timm name, a module or None, but got {type(choice).__name__}.")
    if isinstance(choice, str) and not timm.is_model(choice):
        raise ValueError(f"timm has no model {choice!r} to serve as the encoder.")


def _pooled(output: Any) -> Tensor:
    """Return one vector per image, of an output that may be maps or tokens, or the first of several."""
    if not isinstance(output, Tensor):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return (output.mean({3: 1, 4: (2, 3)}[output.ndim]) if output.ndim > 2 else output).float()
