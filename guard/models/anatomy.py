"""Learn the shape of any backbone by watching it run."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from guard.models.answers import named_outputs
from guard.models.keras_backbone import KerasBackbone
from guard.models.readout import Readout, Source, same_values
from guard.seeding import seeded

Call = tuple[nn.Module, Tensor, Any]  # A layer, with its input and its output.


@dataclass(frozen=True)
class Anatomy:
    """What a decoy needs to know about a backbone.

    Attributes:
        classes: The number of outputs.
        head: The layer that makes the logits, or else the last with one output per class, if any.
        head_is_final: Whether the backbone's output is exactly that layer's.
        width: The number of features that enter the head.
        downsamplings: How many times the convolutions halve the image.
        attention_blocks: The depth of a plain vision transformer, whose tokens keep one shape
            from first block to last. It is 0 for every other backbone.
        readout: Turns what the backbone returns into logits.
    """

    classes: int
    head: nn.Module | None
    head_is_final: bool
    width: int
    downsamplings: int
    attention_blocks: int
    readout: Readout = field(default_factory=Readout)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put ``module`` in eval mode, then give each of its layers its own mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    with suppress(NotImplementedError):  # A module from torch.export keeps the mode that it was traced in.
        module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def device_of(module: Any) -> torch.device:
    """Return where a module keeps its weights: the CPU if it has none, or is a mere function."""
    weight = next(module.parameters(), None) if isinstance(module, nn.Module) else None
    return torch.device("cpu") if weight is None else weight.device


def pool_features(features: Tensor) -> Tensor:
    """Return what enters a head as one vector per image, even where the head is a convolution."""
    return features.flatten(2).mean(2) if features.ndim == 4 else features.flatten(1)


def dissect(
    backbone: nn.Module, images: Tensor, output: str | int | None = None, classes: int | None = None
) -> Anatomy:
    """Run two of ``images`` through ``backbone``, and describe it. The backbone stays as it was.

    Args:
        backbone: Any classifier.
        images: A batch that it takes.
        output: Which of several outputs holds the scores, by name or position.
        classes: The data's number of classes, which tells scores from features.
    """
    x = images[:2].to(device_of(backbone))
    chosen = None if output is None else str(output)
    with evaluating(backbone):
        answer, calls = _watch(backbone, x)
    source = Source.find(answer, len(x), _layer_outputs(calls), chosen, classes)
    logits = source(answer)
    classes = logits.shape[1]
    head, features, made = _head(calls, named_outputs(answer)[source.name]) or (None, logits, None)
    final = made is not None and same_values(made, logits)
    in_training = _source_in_training(backbone, x, chosen, source, head if final else None, classes)
    sides = [out.shape[-1] for layer, _, out in calls if isinstance(layer, nn.Conv2d) and out.shape[-1] > 1]
    tokens = [tuple(seen.shape) for layer, seen, _ in calls if _is_attention(layer)]
    plain_transformer = len(set(tokens)) == 1 and len(tokens[0]) == 3 and len(set(sides)) <= 1
    return Anatomy(
        classes=classes,
        head=head,
        head_is_final=final,
        width=pool_features(features).shape[1],
        downsamplings=round(math.log2(x.shape[-1] / min(sides, default=x.shape[-1]))),
        attention_blocks=len(tokens) if plain_transformer else 0,
        readout=Readout(output, (source, in_training)),
    )


def _watch(backbone: nn.Module, x: Tensor) -> tuple[Any, list[Call]]:
    """Return the backbone's answer, and the calls of its linear layers, convolutions and attention."""
    calls: list[Call] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and isinstance(inputs[0], Tensor):
            calls.append((layer, inputs[0], output))

    with ExitStack() as hooks, torch.no_grad():
        for layer in backbone.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) or _is_attention(layer):
                hooks.enter_context(layer.register_forward_hook(record))
        try:
            return backbone(x), calls
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"The backbone cannot take the data's images, of shape {tuple(x.shape[1:])}: {error}"
            ) from error


def _layer_outputs(calls: list[Call]) -> list[Tensor]:
    return [made for layer, _, made in calls if not _is_attention(layer) and made[0].numel() == made.shape[1]]


def _head(calls: list[Call], scores: Tensor) -> Call | None:
    """Return the layer that made these scores, or else the last one that is as wide."""
    wide = [call for call in calls if not _is_attention(call[0]) and call[2].shape[1] == scores[0].numel()]
    for call in reversed(wide):
        made = call[2]
        if any(same_values(v, scores) for v in (made, made.softmax(1), made.log_softmax(1), made.sigmoid())):
            return call
    return wide[-1] if wide else None


def _source_in_training(
    backbone: nn.Module, x: Tensor, chosen: str | None, usual: Source, head: nn.Module | None, classes: int
) -> Source:
    """Many backbones add auxiliary outputs while they train, or leave out their softmax."""
    buffers = [(buffer, buffer.clone()) for buffer in backbone.buffers()]
    try:
        with evaluating(backbone), seeded("dissect"):
            for layer in backbone.modules():
                layer.training = not hasattr(layer, "running_mean")  # SyncBatchNorm would wait for others.
            answer, calls = _watch(backbone, x.expand(2, -1, -1, -1))
    finally:
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)
    outputs, layers = named_outputs(answer), _layer_outputs(calls)
    # Positions can shift between the modes, so the head's own output comes before the usual name.
    of_head = [
        name
        for name, value in outputs.items()
        for layer, _, made in calls
        if layer is head and isinstance(value, Tensor) and same_values(made, value)
    ]
    name = next(iter(of_head), usual.name if usual.name in outputs else chosen)
    return Source.find(answer, 2, layers, name, classes)


def _is_attention(layer: nn.Module) -> bool:
    return "Attention" in type(layer).__name__ and "Pool" not in type(layer).__name__


def looks_trained(backbone: nn.Module) -> bool:
    """Tell trained weights from a fresh initialisation, which no flag on a module records.

    The largest singular value of an m×n matrix of independent entries is close to σ(√m + √n).
    Training makes some directions stand far above that.
    """
    axes = (0, -2) if isinstance(backbone, KerasBackbone) else (1, -1)  # Keras keeps the outputs last.
    matrices = [p.detach().flatten(*axes) for p in backbone.parameters() if p.ndim in (2, 4)]
    matrices = [m for m in matrices if min(m.shape) >= 16 and m.numel() <= 2**20 and m.std() > 0]
    ratios = [
        torch.linalg.matrix_norm(m.float().cpu(), 2) / (float(m.std()) * sum(map(math.sqrt, m.shape)))
        for m in matrices[:: max(1, len(matrices) // 12)]
    ]
    return bool(ratios) and bool(torch.stack(ratios).median() > 1.1)
