"""Train and question all the shadows: in parallel, and only those that the cache lacks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import torch
from torch import Tensor, nn

from guard import storage
from guard.blackbox import BlackBox, from_torch
from guard.blackbox.forms import Resolution
from guard.data.convert import resize
from guard.detect.border import backpropagate_border
from guard.detect.classifier import Case
from guard.detect.families import FAMILIES
from guard.detect.features import SIGNS, TASKS, Reading
from guard.detect.plan import Stage
from guard.detect.probe import Probe
from guard.detect.shadows import ShadowRecipe, measure
from guard.seeding import derive, digest, seeded
from guard.version import __version__

LARGEST_SIDE = 48  # Larger images are shrunk for the shadows, until their shorter side is SHRUNK_SIDE.
SHRUNK_SIDE = 32
MOST_JOBS = 8

# Training seeds the global generators, so threads of one process must take turns.
_TURN = threading.Lock()


Result = dict[str, Tensor]  # A shadow's "accuracy", and its "confidences" or the parts of its ``Case``s.


def case_of(result: Result, backdoored: bool, resolution: Resolution) -> Case:
    """Return what a shadow's result holds for the meta-classifier."""
    families = [sorted(FAMILIES)[index] for index in result["families"].tolist()]
    return Case(
        result["features"][resolution], families, TASKS[int(result["task"])], backdoored, result["telling"]
    )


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
    stages: tuple[Stage, ...]

    def shrunk(self) -> "ShadowPool":
        """Return a pool whose images, and the probe's, are small enough for guard's own shadows."""
        height, width = self.probe.shape[1:]
        if (side := min(height, width)) <= LARGEST_SIDE or self.recipe.published:
            return self
        size = round(height * SHRUNK_SIDE / side), round(width * SHRUNK_SIDE / side)
        return replace(self, images=resize(self.images, size), probe=self.probe.resized(size))

    def results(self, count: int, jobs: int | None, advance: Callable[[], None]) -> list[Result]:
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
        return found

    def result(self, index: int) -> Result:
        """Question one shadow, as a suspect would be, or else as BProm does."""
        probe, seed = self.probe, derive(self.seed, "shadow", index)
        assert probe.external is not None
        external = probe.external

        def question(shadow: nn.Module, targets: list[int] | None) -> Result:
            box = BlackBox(from_torch(shadow), probe.classes, logits=True)
            *_, evidence = probe.examine(box, box(probe.images), self.stages, seed)
            cases = [Case.of(Reading(evidence, resolution), targets) for resolution in Resolution]
            return {
                "features": torch.stack([case.features for case in cases]),
                "families": torch.tensor([sorted(FAMILIES).index(key) for key in cases[0].families]),
                "task": torch.tensor(TASKS.index(cases[0].task)),
                "telling": cases[0].telling,
            }

        def prompt_by_gradients(shadow: nn.Module, _: list[int] | None) -> Result:
            border = backpropagate_border(shadow, external, probe.blank_border().to(self.device), seed)
            return {"confidences": from_torch(shadow)(border(external.questions)).softmax(1).cpu()}

        def make() -> Result:
            shadow, targets = self.shadow(index)
            assert probe.classes and probe.labels is not None
            accuracy = torch.tensor(measure(shadow, (probe.images, probe.labels), probe.classes).accuracy)
            return {"accuracy": accuracy} | (prompt_by_gradients if self.recipe.published else question)(
                shadow, targets
            )

        with _TURN:
            return self._cached("answers", index, make, self.stages, [*SIGNS], *vars(external).values())

    def shadow(self, index: int) -> tuple[nn.Module, list[int] | None]:
        """Return one shadow, trained and in eval mode, and its backdoor's targets if it has one."""
        probe, seed = self.probe, derive(self.seed, "shadow", index)
        assert probe.classes and probe.labels is not None
        training, held_out, classes = (self.images, self.labels), (probe.images, probe.labels), probe.classes

        def weights() -> Result:
            if index % 2 == 0:
                return self.recipe.train(*training, classes, seed, self.device).state_dict()
            model, targets = self.recipe.train_backdoored(training, held_out, classes, seed, self.device)
            return model.state_dict() | {"targets": torch.tensor(targets, dtype=torch.long)}

        with seeded(seed):
            model = self.recipe.build(probe.shape, classes)
        state = dict(self._cached("shadow", index, weights))
        targets = state.pop("targets").tolist() if index % 2 else None
        model.load_state_dict(state)
        return model.to(self.device).to(memory_format=torch.channels_last).eval().requires_grad_(
            False
        ), targets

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
