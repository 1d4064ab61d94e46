"""The loop that trains every network in guard: backbones, decoys, shadows and surrogates."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from guard.data import Batch
from guard.models.anatomy import device_of
from guard.seeding import seeded
from guard.training.optimizers import Schedule, warm_linear
from guard.training.progress import format_logs, progress_bar, say
from guard.training.ranks import ALONE, Ranks
from guard.training.replay import Replay
from guard.training.runner import channels_last_weights
from guard.training.steps import DeviceStep, Scalars, Step

Logs = dict[str, float]

READING_INTERVAL = 1.0  # Seconds. Reading the loss makes the host wait for the device.
DIVERGED = "The learning rate may be too high, or the pixels on too large a scale."


class Batches(Protocol):
    def __iter__(self) -> Iterator[Batch]: ...
    def __len__(self) -> int: ...
    def keys(self) -> list[list[int]]: ...


def train(
    module: nn.Module,
    step: Step,
    batches: Batches,
    optimizer: Optimizer,
    *,
    epochs: int,
    seed: int,
    schedule: Schedule | None = warm_linear,
    after_epoch: Callable[[], None] | None = None,
    validate: Callable[[], Logs] | None = None,
    callbacks: Any = None,
    history: dict[str, list[float]] | None = None,
    verbose: int = 0,
    title: str = "Epoch",
    scale_loss: bool = False,
    channels_last: bool = False,
    cuda_graphs: bool = False,
    ranks: Ranks = ALONE,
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
        after_epoch: Runs after each epoch's steps.
        validate: Measures the module after each epoch.
        callbacks: A Keras ``CallbackList``.
        history: Gains each epoch's logs.
        verbose: 0 is silent, 1 draws a bar and prints a line per epoch, 2 prints the lines only.
        title: What the bar and the lines call an epoch.
        scale_loss: Keeps float16 gradients from underflowing.
        channels_last: Lays convolutions' weights out so while they train, as their inputs are.
        cuda_graphs: Replays the step as a CUDA graph, where that is known to be safe.
        ranks: The processes that train together, each on its own ``batches``.
    """
    device, steps = device_of(module), len(batches)
    scaler = torch.GradScaler(device.type, enabled=scale_loss)
    watched, logs = bool(callbacks) and callbacks.model.watches_batches, {}

    def stopped() -> bool:
        return bool(callbacks) and any(ranks.gather(callbacks.model.stop_training))

    def own_streams(epoch: int) -> AbstractContextManager[None]:
        return seeded(seed, "epoch", epoch, *([] if ranks.leads else [ranks.index]))

    def backward(values: Scalars) -> Scalars:
        optimizer.zero_grad()
        scaler.scale(values["loss"]).backward()
        return {name: value.detach() if value.requires_grad else value for name, value in values.items()}

    def run_epoch(epoch: int, name: str, gradients: Step) -> Logs:
        tally, logs = _Tally(name), {}
        with own_streams(epoch), torch.enable_grad(), progress_bar(name, steps, verbose == 1) as bar:
            for index, batch in enumerate(batches):
                if watched:
                    callbacks.on_train_batch_begin(index)
                done = epoch + min(index + 0.5, steps - 0.5) / steps
                values = gradients(batch.to(device), done)
                with _scaled_rates(optimizer, schedule(done / epochs) if schedule else 1.0):
                    scaler.step(optimizer)
                scaler.update()
                tally.add(values, len(batch.y))
                if watched or tally.stale:
                    logs = tally.read(ALONE)
                bar(note=format_logs(dict(list(logs.items())[:2])))
                if watched:
                    callbacks.on_train_batch_end(index, logs)
                if (watched or ranks.size == 1) and stopped():  # Ranks would have to confer.
                    break
        return tally.read(ranks)

    if callbacks:
        callbacks.on_train_begin()
    first = callbacks.model.initial_epoch if callbacks else 0
    for epoch in range(first):  # A sampler with a generator of its own must catch up.
        with own_streams(epoch):
            batches.keys()
    with channels_last_weights(module, optimizer) if channels_last else nullcontext():
        shared, replay = ranks.parallel(module, step), None
        wanted = cuda_graphs and device.type == "cuda" and not watched
        if wanted and isinstance(shared, DeviceStep) and shared.replayable:
            replay = Replay(module, shared, backward)
        for epoch in range(first, epochs):
            if stopped():
                break
            if callbacks:
                callbacks.on_epoch_begin(epoch)
                if replay:
                    replay.forget()
            _set_training(module)
            name = f"{title} {epoch + 1}/{epochs}"
            logs = run_epoch(epoch, name, replay or (lambda batch, done: backward(shared(batch, done))))
            module.eval()
            ranks.align_statistics(module)
            require_finite(module)
            if after_epoch:
                after_epoch()
            if validate:
                logs |= {f"val_{key}": value for key, value in validate().items()}
            if history is not None:
                for key, value in logs.items():
                    history.setdefault(key, []).append(value)
            if verbose:
                say(f"{name} - {format_logs(logs)}")
            if callbacks:
                callbacks.on_epoch_end(epoch, logs)
        module.zero_grad()
    if callbacks:
        callbacks.on_train_end(logs)


class _Tally:
    """An epoch's running means, which stay on the device until they are read."""

    def __init__(self, name: str) -> None:
        self.name, self.batches, self.samples, self.last_read = name, 0, 0, time.monotonic()
        self.names: list[str] = []
        self.sums = torch.zeros(0)

    @property
    def stale(self) -> bool:
        return time.monotonic() - self.last_read > READING_INTERVAL

    def add(self, values: Scalars, samples: int) -> None:
        row = torch.stack(list(values.values()))
        self.sums = self.sums.add_(row, alpha=samples) if self.batches else row * samples
        self.names, self.batches, self.samples = list(values), self.batches + 1, self.samples + samples

    def read(self, ranks: Ranks) -> Logs:
        samples = sum(ranks.gather(self.samples))
        sums = dict(zip(self.names, self.sums.tolist(), strict=True))
        logs = {name: total / samples for name, total in ranks.total(sums).items()}
        if not math.isfinite(logs["loss"]):
            where = f"in {self.name.lower()}, by batch {self.batches}"
            raise FloatingPointError(f"The loss became {logs['loss']} {where}. {DIVERGED}")
        self.last_read = time.monotonic()
        return logs


def require_finite(module: nn.Module) -> None:
    """Refuse weights that the last update broke, before they can replace a good checkpoint."""
    weights, buffers = list(module.parameters()), [b for b in module.buffers() if b.is_floating_point()]
    largest = [
        torch.nn.utils.get_total_norm([t for t in each if t.numel()], math.inf) for each in (weights, buffers)
    ]
    if not largest[0].isfinite() or largest[1].isnan():  # A mask may hold infinities.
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
