"""The loop that trains every network in guard: backbones, decoys, shadows and surrogates."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from guard.data import Batch
from guard.models.anatomy import device_of, logits_of
from guard.seeding import seeded
from guard.training.optimizers import Schedule, warm_linear
from guard.training.progress import format_logs, progress_bar, say

Logs = dict[str, float]

DIVERGED = "The learning rate may be too high, or the pixels on too large a scale."

# Given a batch and the number of epochs done so far, as a fraction, a step returns "loss", which
# the loop minimises, and any other scalars to log.
Step = Callable[[Batch, float], dict[str, Tensor]]


class Batches(Protocol):
    def __iter__(self) -> Iterator[Batch]: ...
    def __len__(self) -> int: ...


def pick_device(device: str | torch.device | None) -> torch.device:
    """Return the device asked for, or else CUDA where there is one, or else the CPU."""
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use the device {device!r}. Try 'cpu' or 'cuda'.") from error


def classification_step(module: nn.Module) -> Step:
    """Return the step of plain training: cross-entropy on the labels as given."""

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        logits = logits_of(module(batch.x))
        return {"loss": F.cross_entropy(logits, batch.y), "accuracy": accuracy(logits, batch.y)}

    return step


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def train(
    module: nn.Module,
    step: Step,
    batches: Batches,
    optimizer: Optimizer,
    *,
    epochs: int,
    seed: int,
    schedule: Schedule | None = warm_linear,
    validate: Callable[[], Logs] | None = None,
    callbacks: Any = None,
    verbose: int = 0,
    title: str = "Epoch",
) -> None:
    """Minimise ``step``'s loss over ``batches``, on the module's device, and leave it in eval mode.

    Args:
        module: Every network that should be in training mode.
        step: Computes the loss of a batch.
        batches: One epoch of data. Each epoch draws from random streams of its own.
        optimizer: Holds the weights to update.
        epochs: How many passes to make, unless a callback stops them.
        seed: Fixes shuffling, augmentation and dropout.
        schedule: Scales each learning rate by the share of training done. None leaves the rates alone.
        validate: Measures the module after each epoch.
        callbacks: A Keras ``CallbackList``.
        verbose: 0 is silent, 1 draws a bar and prints a line per epoch, 2 prints the lines only.
        title: What the bar and the lines call an epoch.
    """
    device, steps = device_of(module), len(batches)
    logs: Logs = {}
    if callbacks:
        callbacks.on_train_begin()
    first = callbacks.model.initial_epoch if callbacks else 0
    for epoch in range(first):  # A sampler with a generator of its own must catch up.
        with seeded(seed, "epoch", epoch):
            list(getattr(batches, "order", ()))
    for epoch in range(first, epochs):
        if callbacks:
            if callbacks.model.stop_training:
                break
            callbacks.on_epoch_begin(epoch)
        _set_training(module)
        name = f"{title} {epoch + 1}/{epochs}"
        totals: dict[str, Tensor] = {}
        seen = 0
        with (
            seeded(seed, "epoch", epoch),
            torch.enable_grad(),
            progress_bar(name, steps, verbose == 1) as bar,
        ):
            for index, batch in enumerate(batches):
                if callbacks:
                    callbacks.on_train_batch_begin(index)
                done = epoch + min(index + 0.5, steps - 0.5) / steps
                values = step(batch.to(device), done)
                optimizer.zero_grad()
                values["loss"].backward()
                with _scaled_rates(optimizer, schedule(done / epochs) if schedule else 1.0):
                    optimizer.step()
                seen += len(batch.y)
                totals = {k: totals.get(k, 0) + v.detach() * len(batch.y) for k, v in values.items()}
                logs = {key: float(total) / seen for key, total in totals.items()}
                if not math.isfinite(logs["loss"]):
                    where = f"in {name.lower()}, at batch {index + 1}"
                    raise FloatingPointError(f"The loss became {logs['loss']} {where}. {DIVERGED}")
                bar(note=format_logs(dict(list(logs.items())[:2])))
                if callbacks:
                    callbacks.on_train_batch_end(index, logs)
                    if callbacks.model.stop_training:
                        break
        module.eval()
        require_finite(module)
        if validate:
            logs |= {f"val_{key}": value for key, value in validate().items()}
        if verbose:
            say(f"{name} - {format_logs(logs)}")
        if callbacks:
            callbacks.on_epoch_end(epoch, logs)
    optimizer.zero_grad()
    if callbacks:
        callbacks.on_train_end(logs)


def require_finite(module: nn.Module) -> None:
    """Refuse weights that the last update broke, before they can replace a good checkpoint."""
    if not all(p.isfinite().all() for p in module.parameters()) or any(
        b.isnan().any() for b in module.buffers()
    ):
        raise FloatingPointError(f"The weights are no longer finite. {DIVERGED}")


def _set_training(module: nn.Module) -> None:
    """Enter training mode, except in BatchNorm layers whose weights are frozen: their statistics stay."""
    module.train()
    for layer in module.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine:
            layer.training = layer.weight.requires_grad


@contextmanager
def _scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[None]:
    """Scale the rates for one update only, so that callbacks read and write the peak rate."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * factor
    try:
        yield
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
