"""Describe a backbone well enough to build it again, and check that the copy is the same network."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import Tensor, nn

from guard.models import keras_files, transformers_folders
from guard.models.anatomy import device_of, dissect, evaluating
from guard.models.answers import named_outputs
from guard.models.keras_backbone import KerasBackbone
from guard.models.readout import Readout
from guard.models.untrusted import OVERSIZED, no_larger_than, require_shallow
from guard.seeding import seeded

# A file may set these and nothing else: other arguments of timm.create_model open files or URLs.
ARGUMENTS = (
    "num_classes",
    "in_chans",
    "img_size",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
)

BUILDERS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    "keras": lambda config: KerasBackbone(keras_files.build(config)),
    "transformers": transformers_folders.build,
}


def fingerprint(backbone: nn.Module, shape: Sequence[int], output: str | None = None) -> Tensor:
    """Return one output, or the first, for two fixed images. Weights do not show strides or head counts."""
    outputs = _outputs(backbone, shape)
    return outputs[output] if output in outputs else next(iter(outputs.values()))


def restore(
    backbone: nn.Module, weights: Mapping[str, Tensor], shape: Sequence[int], logits: Tensor
) -> Readout:
    """Load ``weights`` into ``backbone``, and refuse it unless an output then has the fingerprint ``logits``.

    That output is the one that the model was trained through, so the returned readout takes it.
    """
    name = _load(backbone, weights, shape, logits)
    return dissect(backbone, _fixed_images(shape), name or None).readout


def _load(backbone: nn.Module, weights: Mapping[str, Tensor], shape: Sequence[int], logits: Tensor) -> str:
    try:
        if isinstance(backbone, KerasBackbone):
            backbone.adapt(_fixed_images(shape))
        backbone.load_state_dict(weights)
        outputs = _outputs(backbone, shape)
    except (RuntimeError, AssertionError) as cause:
        raise ValueError(f"The saved weights do not fit this backbone: {cause}") from cause
    errors = {name: float((v - logits).abs().max()) for name, v in outputs.items() if v.shape == logits.shape}
    if not min(errors.values(), default=math.inf) <= 0.01 * logits.abs().max():  # Devices differ a little.
        raise ValueError(
            "The saved weights fit this backbone, but it computes other outputs than the saved model did. "
            "Build it with the same arguments and changes."
        )
    return min(errors, key=errors.__getitem__)


def _fixed_images(shape: Sequence[int]) -> Tensor:
    steps = torch.arange(2 * torch.Size(shape).numel(), dtype=torch.float64)
    return (steps * steps / 97).sin().add(1).div(2).float().view(2, *shape)


def _outputs(backbone: nn.Module, shape: Sequence[int]) -> dict[str, Tensor]:
    with evaluating(backbone), torch.no_grad():
        outputs = named_outputs(backbone(_fixed_images(shape).to(device_of(backbone))))
    return {name: v.float().cpu().nan_to_num() for name, v in outputs.items() if isinstance(v, Tensor)}


def build(blueprint: Mapping[str, Any]) -> nn.Module:
    """Create the untrained model that a blueprint describes: by its timm name, or by its configuration."""
    if "library" in blueprint:
        with seeded("blueprint"):
            return BUILDERS[blueprint["library"]](copy.deepcopy(blueprint["config"]))  # Keras empties it.
    name, arguments = blueprint["name"], blueprint["arguments"]
    if name not in timm.list_models() or not set(arguments) <= set(ARGUMENTS):
        raise ValueError(f"timm cannot build the saved backbone {name!r} with {arguments}. Pass backbone=.")
    with seeded("blueprint"):
        return timm.create_model(name, pretrained=False, **arguments)


def build_for(blueprint: Mapping[str, Any], weights: Mapping[str, Tensor]) -> nn.Module:
    """Build a file's backbone, unless it is larger than the file, as a way to exhaust the memory."""
    stored = sum(weight.numel() for weight in weights.values())
    if blueprint.get("library") == "keras":
        with keras_files.no_larger_than(stored):
            return build(blueprint)
    require_shallow(blueprint, len(weights))
    with torch.device("meta"), no_larger_than(stored):
        if sum(weight.numel() for weight in build(blueprint).parameters()) > stored:
            raise ValueError(OVERSIZED)
    return build(blueprint)


def describe(backbone: nn.Module, shape: Sequence[int], logits: Tensor) -> dict[str, Any] | None:
    """Return a blueprint that is shown to rebuild ``backbone``, or None if there is none."""
    with suppress(NotImplementedError, TypeError):  # A custom Keras layer may have no configuration.
        for blueprint in _guesses(backbone, shape, logits[0].numel()):
            with suppress(Exception):  # However a guess fails inside its library, the model must be saved.
                _load(build(blueprint), backbone.state_dict(), shape, logits)
                return blueprint
    return None


def _guesses(backbone: Any, shape: Sequence[int], classes: int) -> Iterator[dict[str, Any]]:
    if isinstance(backbone, KerasBackbone):
        config = keras_files.library().saving.serialize_keras_object(backbone.model)
        yield {"library": "keras", "config": json.loads(json.dumps(config | {"compile_config": None}))}
    elif transformers_folders.is_classifier(backbone):
        config = json.loads(backbone.config.to_json_string(use_diff=False))
        config.pop("_name_or_path", None)  # It may be a path on this machine.
        yield {"library": "transformers", "config": config | {"architectures": [type(backbone).__name__]}}
    elif name := getattr(backbone, "pretrained_cfg", {}).get("architecture"):
        basic = {"num_classes": classes, "in_chans": shape[0]}
        for arguments in (basic, basic | _transformer_arguments(backbone, shape)):
            yield {"name": name, "arguments": arguments}


def _transformer_arguments(backbone: Any, shape: Sequence[int]) -> dict[str, Any]:
    """The sizes that users change when they fit a transformer to their images."""
    size = shape[1] if shape[1] == shape[2] else list(shape[1:])
    arguments: dict[str, Any] = {"img_size": size}
    if any(kind.__name__ == "VisionTransformer" for kind in inspect.getmro(type(backbone))):
        block = backbone.blocks[0]
        if hasattr(block, "attn") and hasattr(block.mlp, "fc1"):
            arguments |= {
                "patch_size": backbone.patch_embed.patch_size[0],
                "embed_dim": backbone.embed_dim,
                "depth": len(backbone.blocks),
                "num_heads": block.attn.num_heads,
                "mlp_ratio": block.mlp.fc1.out_features / backbone.embed_dim,
            }
    return arguments
