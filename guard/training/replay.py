"""Record a step's forward and backward pass as a CUDA graph, and replay it.

A small network's kernels take less time to run than Python takes to launch them. A graph launches them all
at once. The optimiser stays outside it, so any optimiser and any schedule work.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from guard.data import Batch
from guard.models.anatomy import device_of
from guard.models.keras_backbone import KerasBackbone
from guard.training.steps import DeviceStep, Scalars

# A graph skips Python, so a layer that counts its calls or draws from ``random`` would silently freeze.
# The layers of these packages do neither.
PACKAGES = ("torch", "torchvision", "timm", "guard")
WARM_UP_STEPS = 3


def can_replay(module: nn.Module) -> bool:
    """Whether all the Python that a module runs is known: no layer, method or hook of the user's own."""
    return all(
        type(layer).__module__.partition(".")[0] in PACKAGES
        and not isinstance(layer, KerasBackbone)
        and "forward" not in vars(layer)
        and not any(hooks for name, hooks in vars(layer).items() if name.endswith(_PASS_HOOKS))
        for layer in module.modules()
    ) and not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in module.parameters())


_PASS_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


@dataclass(frozen=True)
class _Recording:
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    batch: Batch
    values: Scalars
    gradients: list[Tensor | None]


class Replay:
    """Computes a step's gradients: eagerly at first, and from a graph once its batches keep one shape.

    Args:
        module: Every network that the step runs, on a CUDA device.
        step: The loss.
        backward: Replaces the gradients by those of a step's values, and returns the values detached.
    """

    def __init__(self, module: nn.Module, step: DeviceStep, backward: Callable[[Scalars], Scalars]) -> None:
        self.module, self.step, self.backward, self.device = module, step, backward, device_of(module)
        self.recording: _Recording | None = None
        self.forget()

    def forget(self) -> None:
        """Record afresh, because the networks may have been changed, as when a callback frees a layer."""
        self.recorded: object = None
        self.latest: object = None
        self.streak, self.allowed, self.weights = 0, can_replay(self.module), list(self.module.parameters())

    def __call__(self, batch: Batch, epoch: float) -> Scalars:
        kind = self.step.advance(epoch), [(part.shape, part.dtype) for part in batch]
        self.streak, self.latest = self.streak + 1 if kind == self.latest else 1, kind
        if kind != self.recorded:
            if not self.allowed:
                return self.backward(self.step.losses(batch))
            if self.streak <= WARM_UP_STEPS:
                return self._rehearse(batch)
            self.recording, self.recorded = self._record(batch), kind
        assert self.recording is not None
        for place, part in zip(self.recording.batch, batch, strict=True):
            place.copy_(part)
        if self.streak == 1:  # An eager step, such as an epoch's short last one, replaced the gradients.
            for weight, gradient in zip(self.weights, self.recording.gradients, strict=True):
                weight.grad = gradient
        self.recording.graph.replay()
        return self.recording.values

    def _rehearse(self, batch: Batch) -> Scalars:
        """Run the step eagerly. The last rehearsal also shows whether a graph could stand in for it."""
        with self._aside():
            if self.streak < WARM_UP_STEPS:
                return self.backward(self.step.losses(batch))
            state = torch.get_rng_state()
            with _waits_for_device() as waits:
                values = self.backward(self.step.losses(batch))
        # A graph keeps its own copy of the activations.
        fits = torch.cuda.memory_reserved(self.device) < torch.cuda.mem_get_info(self.device)[0]
        self.allowed = fits and not waits and torch.equal(state, torch.get_rng_state())
        return values

    def _record(self, batch: Batch) -> _Recording:
        graph, inputs = torch.cuda.CUDAGraph(), Batch(*(part.clone() for part in batch))
        pool = self.recording.graph.pool() if self.recording else None
        self.module.zero_grad()
        with self._aside():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # A loader's threads go on.
            try:
                values = self.backward(self.step.losses(inputs))
            finally:
                graph.capture_end()
        return _Recording(graph, inputs, values, [weight.grad for weight in self.weights])

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work on a side stream, in order with the main one. CUDA records only on a side stream."""
        main, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, because every stream keeps memory of its own."""
    return torch.cuda.Stream(device)


@contextmanager
def _waits_for_device() -> Iterator[list[warnings.WarningMessage]]:
    """Yield a list that gains an entry for each time that the block made the host wait for the GPU."""
    mode, waits = torch.cuda.get_sync_debug_mode(), list[warnings.WarningMessage]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    waits += [each for each in caught if "called a synchronizing CUDA operation" in str(each.message)]
