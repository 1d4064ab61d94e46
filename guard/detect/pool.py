"""Train and question all the shadows: in parallel, and only those that the cache lacks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from guard import storage
from guard.blackbox import BlackBox, from_torch
from guard.data.convert import resize
from guard.detect.border import backpropagate_border
from guard.detect.forest import Forest
from guard.detect.probe import Probe
from guard.detect.shadows import ShadowRecipe
from guard.metrics import evaluate
from guard.seeding import derive, digest, seeded
from guard.version import __version__

LARGEST_SIDE = 48  # Larger images are shrunk for the shadows, until their shorter side is SHRUNK_SIDE.
SHRUNK_SIDE = 32
MOST_JOBS = 8

# Training seeds the global generators, so threads of one process must take turns.
_TURN = threading.Lock()


@dataclass(frozen=True)
class ShadowResults:
    """What the shadows showed.

    Attributes:
        backdoored: One bool for each shadow.
        accuracy: Each shadow's accuracy on the held-out images.
        reach: Shadows × stages × families × classes, with zeros for a family that has not begun.
        confidences: Shadows × BProm's features.
    """

    backdoored: Tensor
    accuracy: Tensor
    reach: Tensor
    confidences: Tensor

    def fit_forest(self, seed: int) -> tuple[Forest, Tensor]:
        """Return BProm's forest over the confidences, and each shadow's out-of-bag score."""
        return Forest.fit(self.confidences, self.backdoored, derive(seed, "bprom"))


@dataclass(frozen=True)
class ShadowPool:
    """All that a worker needs in order to make any one shadow. Odd indices are backdoored."""

    images: Tensor
    labels: Tensor
    probe: Probe
    seed: int
    device: torch.device
    cache: Path | None
    recipe: ShadowRecipe

    def shrunk(self) -> "ShadowPool":
        """Return a pool whose images, and the probe's, are small enough for guard's own shadows."""
        height, width = self.probe.shape[1:]
        if (side := min(height, width)) <= LARGEST_SIDE or self.recipe.published:
            return self
        size = round(height * SHRUNK_SIDE / side), round(width * SHRUNK_SIDE / side)
        return replace(self, images=resize(self.images, size), probe=self.probe.resized(size))

    def results(self, count: int, jobs: int | None, advance: Callable[[], None]) -> ShadowResults:
        """Make and question the first ``count`` shadows. ``advance`` is called after each."""
        backend, configured = joblib.parallel.get_active_backend()
        # A cluster's backend defaults to all of its own workers.
        if jobs is None and configured is None and backend.default_n_jobs == 1:
            jobs = min(torch.get_num_threads(), MOST_JOBS) if self.device.type == "cpu" else 1
        found = []
        streams = backend.supports_return_generator
        parallel = joblib.Parallel(jobs, return_as="generator" if streams else "list", max_nbytes=None)
        for result in parallel(joblib.delayed(self.result)(index) for index in range(count)):
            found.append(result)
            advance()
        return ShadowResults(
            torch.arange(count) % 2 == 1, **{k: torch.stack([f[k] for f in found]) for k in found[0]}
        )

    def result(self, index: int) -> dict[str, Tensor]:
        """Question one shadow, as a suspect would be, or else as BProm does."""
        probe, seed = self.probe, derive(self.seed, "shadow", index)

        def question() -> dict[str, Tensor]:
            box = BlackBox(from_torch(self.shadow(index)), probe.classes, logits=True)
            stages = list(probe.examine(box, box(probe.images), seed))
            assert stages[-1].confidences is not None
            return {
                "accuracy": torch.tensor(stages[-1].accuracy),
                "reach": pad_sequence([evidence.reach for evidence in stages], batch_first=True),
                "confidences": stages[-1].confidences,
            }

        def prompt_by_gradients() -> dict[str, Tensor]:
            shadow, start = self.shadow(index), probe.blank_border().to(self.device)
            border, ask = backpropagate_border(shadow, probe.external, start, seed), from_torch(shadow)
            return {
                "accuracy": torch.tensor(evaluate(shadow, (probe.images, probe.labels)).accuracy),
                "reach": torch.zeros(1, 0, probe.classes),
                "confidences": ask(border(probe.external.questions)).softmax(1).flatten().cpu(),
            }

        make = prompt_by_gradients if self.recipe.published else question
        with _TURN:
            return self._cached("answers", index, make, probe.stages, *vars(probe.external).values())

    def shadow(self, index: int) -> nn.Module:
        """Return one shadow, trained and in eval mode."""
        probe, seed = self.probe, derive(self.seed, "shadow", index)

        def weights() -> dict[str, Tensor]:
            if index % 2 == 0:
                return self.recipe.train(
                    self.images, self.labels, probe.classes, seed, self.device
                ).state_dict()
            sets = (self.images, self.labels), (probe.images, probe.labels)
            return self.recipe.train_backdoored(
                index // 2, *sets, probe.classes, seed, self.device
            ).state_dict()

        with seeded(seed):
            model = self.recipe.build(probe.shape, probe.classes)
        model.load_state_dict(self._cached("shadow", index, weights))
        return model.to(self.device).to(memory_format=torch.channels_last).eval().requires_grad_(False)

    def _cached(
        self, kind: str, index: int, make: Callable[[], dict[str, Tensor]], *inputs: object
    ) -> dict[str, Tensor]:
        if self.cache is None:
            return make()
        data = self.images, self.labels, self.probe.images, self.probe.labels, self.probe.classes
        path = (
            self.cache / f"{kind}-{digest(__version__, *data, self.recipe, self.seed, index, *inputs)}.guard"
        )
        if not path.exists():
            storage.save(path, kind, {}, make())
        return storage.load(path, kind)[1]
