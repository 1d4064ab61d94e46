"""Run a backbone as fast as its device allows, and leave the module itself as the user made it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guard.models.anatomy import Anatomy, device_of, evaluating, pool_features


class Runner:
    """A backbone's forward pass, in mixed precision and channels-last. What it returns is float32.

    Args:
        backbone: The network, on its device.
        anatomy: Its description.
        examples: Images that it takes.
        dtype: What it computes in. Its weights stay float32.
        jit_compile: Whether to pass it through ``torch.compile``.
    """

    def __init__(
        self,
        backbone: nn.Module,
        anatomy: Anatomy,
        examples: Tensor,
        dtype: torch.dtype = torch.float32,
        jit_compile: bool = False,
    ) -> None:
        self.backbone, self.anatomy, self.dtype, self.device = backbone, anatomy, dtype, device_of(backbone)
        self.channels_last = self.device.type != "mps" and _takes_channels_last(backbone, examples[:2])
        self._forward: Callable[[Tensor], Any] = torch.compile(self._run) if jit_compile else self._run

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits."""
        return self.features_and_logits(images)[1]

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return what enters the head, and the logits. With no head, the logits serve as both."""
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        seen: list[Tensor] = []
        with ExitStack() as stack:
            if self.anatomy.head is not None:
                stack.enter_context(
                    self.anatomy.head.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
                )
            if self.dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            logits = self.anatomy.readout(self._forward(images), self.backbone.training)
        return pool_features(seen[-1] if seen else logits).float(), logits.float()

    def _run(self, images: Tensor) -> Any:
        # Compiled by itself, the backbone could reuse a graph of its class that was traced with no hook.
        return self.backbone(images)


@contextmanager
def channels_last_weights(module: nn.Module, optimizer: Optimizer | None = None) -> Iterator[None]:
    """Lay convolutions' weights out channels-last, which spares each step two copies of them, then back.

    The optimiser's state follows, because a fused optimiser takes it to lie as its weight does.
    """
    weights = [layer._parameters.get("weight") for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    moved = [w for w in weights if w is not None and not w.is_contiguous(memory_format=torch.channels_last)]

    def lay_out(layout: torch.memory_format) -> None:
        for weight in moved:
            weight.data, weight.grad = weight.data.contiguous(memory_format=layout), None
        for owner, state in optimizer.state.items() if optimizer else ():
            for name, value in state.items():
                if isinstance(value, Tensor) and value.ndim == 4 and value.shape == owner.shape:
                    state[name] = torch.empty_like(owner, dtype=value.dtype).copy_(value)

    lay_out(torch.channels_last)
    try:
        yield
    finally:
        lay_out(torch.contiguous_format)


def _takes_channels_last(backbone: nn.Module, images: Tensor) -> bool:
    """A network that flattens its maps with ``view`` does not."""
    try:
        with evaluating(backbone), torch.no_grad(), channels_last_weights(backbone):
            backbone(images.to(device_of(backbone), memory_format=torch.channels_last))
    except RuntimeError:
        return False
    return True
