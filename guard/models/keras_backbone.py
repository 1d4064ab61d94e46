"""Let a Keras 3 model on the torch backend train as an ordinary torch module does."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from guard.models.keras_files import leaves, library, takes_bytes


def as_module(backbone: Any) -> Any:
    """Wrap a Keras model, and return anything else as it is. Keras is not imported to tell."""
    if "keras" not in sys.modules or not isinstance(backbone, library().Model):
        return backbone
    if not isinstance(backbone, nn.Module):
        raise TypeError(
            "A Keras backbone needs the torch backend. Set KERAS_BACKEND=torch before importing Keras."
        )
    return KerasBackbone(backbone)


class KerasBackbone(nn.Module):
    """A Keras model that takes N×C×H×W images, obeys ``train()`` and ``eval()``, and returns logits.

    Its variables are this module's, and are named by position, because Keras's own names change with each
    model that a process makes. Those that do not train, such as BatchNorm's statistics, are buffers.

    Attributes:
        model: The Keras model.
        scale: What pixels are multiplied by: 255 for a model that expects bytes, on data in [0, 1].
        head: Its last Dense layer, if the output is that layer's, before or after a softmax or sigmoid.
    """

    model: Any
    scale: Tensor

    def __init__(self, model: Any) -> None:
        super().__init__()
        vars(self)["model"] = model  # Not a submodule, whose variables would be listed again.
        self.register_buffer("scale", torch.ones(()))
        self.head: _Head | None = None
        self.channels_first = library().config.image_data_format() == "channels_first"
        self._track()

    def adapt(self, images: Tensor) -> None:
        """Learn from some images how the model is fed and where its logits are, and build it if need be."""
        if inputs := getattr(self.model, "inputs", None):
            first, last = (inputs[0].shape[axis] == images.shape[1] for axis in (1, -1))
            self.channels_first = self.channels_first if first == last else first
        x, self.head = self._laid_out(images[:2].to(self.scale.device)), None
        with torch.no_grad(), library().device(str(x.device)):
            answer = self.model(x, training=False)
            unit_range = bool(images.min() >= 0 and images.max() <= 1)
            self.scale.fill_(255 if unit_range and takes_bytes(self.model, x.shape) else 1)
            self._track()
            dense = [layer for layer in leaves(self.model) if isinstance(layer, library().layers.Dense)]
            if dense and isinstance(answer, Tensor):
                answer, features = self._run(x, False, dense[-1])
                head = _Head(dense[-1])
                self.head = head if features is not None and _leads_to(head(features), answer) else None

    def forward(self, images: Tensor) -> Any:
        x = self._laid_out(images.to(self.scale.device)) * self.scale
        answer, features = self._run(x, self.training, self.head.dense if self.head else None)
        if self.head:
            return self.head(features)
        if isinstance(answer, list | tuple) and getattr(self.model, "output_names", None):
            answer = dict(zip(self.model.output_names, answer, strict=True))
        return library().tree.map_structure(lambda scores: getattr(scores, "_keras_logits", scores), answer)

    @property
    def has_batch_norm(self) -> bool:
        return any("moving_mean" in weight.path for weight in self.model.weights)

    def _laid_out(self, images: Tensor) -> Tensor:
        return images if self.channels_first else images.permute(0, 2, 3, 1)

    def _run(self, x: Tensor, training: bool, watched: Any) -> tuple[Any, Tensor | None]:
        """Return the model's answer, and what entered the ``watched`` layer."""
        seen: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(library().device(str(x.device)))
            if watched is not None:
                stack.enter_context(watched.register_forward_pre_hook(lambda _, given: seen.append(given[0])))
            return self.model(x, training=training), seen[-1] if seen else None

    def _track(self) -> None:
        """Take the variables as they are now: the model may have been built or unfrozen since."""
        of_metrics = set(map(id, self.model.metrics_variables))
        for place, variable in enumerate(v for v in self.model.variables if id(v) not in of_metrics):
            name = f"variable_{place}"
            if hasattr(self, name):
                delattr(self, name)
            (self.register_parameter if variable.trainable else self.register_buffer)(name, variable.value)
            self.scale = self.scale.to(variable.value.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move each tensor in place. torch would replace a buffer, and Keras keep the old one."""
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.grad, tensor.data = None, fn(tensor.data)
        return self


class _Head(nn.Linear):
    """A Dense layer without its activation, as the ``nn.Linear`` that guard looks for."""

    dense: Any

    def __init__(self, dense: Any) -> None:
        nn.Module.__init__(self)
        vars(self)["dense"] = dense
        self.in_features, self.out_features = dense.kernel.shape

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        kernel = self.dense.kernel  # A tensor under LoRA, and otherwise a variable.
        return getattr(kernel, "value", kernel).T

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.dense.bias.value if self.dense.use_bias else None

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features.to(self.weight.dtype), self.weight, self.bias)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return (weight.value for weight in self.dense.weights)


def _leads_to(logits: Tensor, answer: Tensor) -> bool:
    forms = logits, logits.softmax(-1), logits.log_softmax(-1), logits.sigmoid()
    precision = 1e-4 if answer.dtype == logits.dtype else 0.02
    return logits.shape == answer.shape and any(
        torch.allclose(form, answer.to(form.dtype), precision, precision / 10) for form in forms
    )
