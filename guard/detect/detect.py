"""The detector: fit it on clean images, then scan models with it."""

import math
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from guard.blackbox import QueryFn
from guard.blackbox.journal import Journal
from guard.data import Batch, Data, as_tensors, require_unit_range
from guard.data.checks import check_batch, require_distinct
from guard.data.classes import class_names_of
from guard.data.stored import opened
from guard.detect.border import External
from guard.detect.decision import decide
from guard.detect.meta import Meta
from guard.detect.pool import ShadowPool, ShadowResults
from guard.detect.probe import BPROM_STAGES, STAGES, Evidence, Probe, for_shape
from guard.detect.saving import load_detector, save_detector
from guard.detect.scan import gather
from guard.detect.shadows import ShadowRecipe
from guard.detect.verdict import Verdict
from guard.seeding import generator, seeded
from guard.storage import StrPath, require_writable
from guard.training import pick_device
from guard.training.devices import without_mps
from guard.training.progress import progress_bar

METHODS = ("guard", "bprom")
BUDGET = 100_000
FEWEST_IMAGES = 100
FEWEST_SHADOWS = 4
SMALLEST_SIDE = 12
MOST_HELD_OUT = 240


class Detect:
    """Tell from queries alone whether a classifier is backdoored.

    ``fit`` trains *shadows*, small models that are known to be clean or backdoored, on your clean images.
    ``scan`` then searches for *prompts*, trial triggers that send any image to one class, and flags a model
    that they move further than they move the clean shadows. It extends BProm (arXiv 2411.09540).

    Args:
        meta: A saved detector's path, or another detector's ``meta``. Leave it out in order to ``fit``.
        method: What ``fit`` makes. "bprom" is BProm as published, for research: it searches for no trigger,
            and never passes a model. A saved detector remembers its own.
        backbone: For "bprom", the timm name of the suspects' architecture. By default "resnet18_small".
        shadows: How many clean shadows ``fit`` trains, and as many backdoored ones. No p-value
            can fall below 1 / (shadows + 1), so a false-alarm rate of 1% needs 99.
        seed: Fixes the shadows and every search.
        device: Where the shadows train. By default CUDA if there is one, and never MPS.

    Attributes:
        meta: All that a scan needs, and that ``save`` writes. None until fitted.
        shadow_results: What each shadow showed in ``fit``. None for a detector that was loaded.

    Example::

        guard.Detect().fit(clean_data).save("detector.guard")
        verdict = guard.Detect("detector.guard").scan(guard.blackbox.from_onnx("vendor.onnx"))
    """

    def __init__(
        self,
        meta: Meta | StrPath | None = None,
        *,
        method: str = "guard",
        backbone: str | None = None,
        shadows: int = 20,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, but got {method!r}.")
        if backbone and method != "bprom":
            raise ValueError("Only the method 'bprom' takes a backbone. guard's own needs none.")
        self.recipe = (
            ShadowRecipe(backbone or "resnet18_small", True) if method == "bprom" else ShadowRecipe()
        )
        self.meta = meta if meta is None or isinstance(meta, Meta) else load_detector(meta)
        self.shadows = shadows
        self.seed = seed
        self.device = device
        self.shadow_results: ShadowResults | None = None

    def fit(
        self,
        clean_data: Data,
        external: Data | None = None,
        *,
        classes: int | None = None,
        cache: StrPath | None = None,
        jobs: int | None = None,
        verbose: int | str = "auto",
    ) -> Self:
        """Train the shadows, prompt them, and fit the meta-classifier.

        Args:
            clean_data: At least 100 trusted, labelled images of the suspects' task, in [0, 1].
            external: Labelled images of an unrelated task, in [0, 1]. By default guard draws its own.
            classes: The suspects' number of outputs, if that exceeds the largest label plus one.
            cache: A folder that keeps each finished shadow, so that another ``fit`` resumes.
            jobs: How many shadows to make at once. By default what ``joblib.parallel_config`` says, or
                else one per core, up to eight, and one on a GPU.
            verbose: 0 hides the progress bar.
        """
        if not isinstance(self.shadows, int) or self.shadows < FEWEST_SHADOWS:
            raise ValueError(
                f"shadows must be a whole number of at least {FEWEST_SHADOWS}, not {self.shadows!r}."
            )
        clean_data = opened(clean_data, "train", None)
        pool, probe = self._prepare(clean_data, external, classes, cache)
        if cache is not None:
            require_writable(cache)
        with progress_bar("Shadows", 2 * self.shadows, bool(verbose)) as advance:
            self.shadow_results = pool.results(2 * self.shadows, jobs, advance)
        self.meta = Meta.fit(probe, self.shadow_results, self.seed, class_names_of(clean_data))
        return self

    def scan(
        self,
        query_fn: QueryFn,
        *,
        budget: int = BUDGET,
        false_alarm_rate: float | None = None,
        answers: StrPath | None = None,
        output: str | int | None = None,
        verbose: int | str = "auto",
    ) -> Verdict:
        """Question a model, and return the verdict.

        Args:
            query_fn: Takes a float32 N×C×H×W tensor in [0, 1], and returns N×K probabilities or
                logits, as a tensor or an array. ``guard.blackbox`` makes one from a model.
            budget: The most images to send. A scan that it cuts short can flag a model, but not pass it.
            false_alarm_rate: The share of clean models that you accept being flagged. By default 0.05,
                or 1 / (shadows + 1) if that is more.
            answers: A file that keeps every answer. Another scan resumes from it, and ``replay`` reads it.
            output: Which of the model's outputs holds the scores, by name or position, if that is unclear.
            verbose: 0 hides the progress bar.
        """
        meta = self._fitted("scan")
        rate = meta.false_alarm_rate(false_alarm_rate)
        if not budget >= 0:
            raise ValueError(f"budget must be a number of images, at least 0, but got {budget!r}.")
        if query_fn is None:
            raise TypeError("query_fn is None. To judge saved answers alone, call replay().")
        with nullcontext() if answers is None else closing(Journal(answers)) as journal:
            stages, queries = gather(
                meta.probe, query_fn, journal, budget, self.seed, bool(verbose), meta.class_names, output
            )
        return decide(meta, stages[-1] if stages else None, rate, queries, "budget")

    def replay(
        self, answers: StrPath, *, budget: int = BUDGET, false_alarm_rate: float | None = None
    ) -> Verdict:
        """Reach a verdict from the file that ``scan(answers=...)`` wrote, with no model and no query."""
        meta = self._fitted("replay")
        rate = meta.false_alarm_rate(false_alarm_rate)
        stages, queries = self._recall(answers, budget)
        return decide(meta, stages[-1] if stages else None, rate, queries, "saved answers")

    def evidence(self, answers: StrPath) -> list[Evidence]:
        """Return what saved answers show after each stage that they cover. ``decide`` takes each."""
        return self._recall(answers, math.inf)[0]

    def decide(self, evidence: Evidence, *, false_alarm_rate: float | None = None) -> Verdict:
        """Return the verdict of a scan that ended with this evidence.

        The evidence may come from another detector that has the same clean images, external images and
        seed, such as one with more shadows.
        """
        meta = self._fitted("decide")
        queries = meta.probe.costs()[evidence.stages - 1]
        return decide(meta, evidence, meta.false_alarm_rate(false_alarm_rate), queries, "budget")

    def save(self, path: StrPath) -> None:
        """Write the detector to one file. It holds up to 240 of the clean images, and the external ones."""
        save_detector(self._fitted("save"), path)

    def _prepare(
        self, clean_data: Data, external: Data | None, classes: int | None, cache: StrPath | None
    ) -> tuple[ShadowPool, Probe]:
        """Split the clean images into those that shadows train on and those that question every model."""
        with seeded(self.seed, "read"):
            images, labels = as_tensors(clean_data)
            classes = _check_clean_data(images, labels, classes)
            shape = images.shape[1], images.shape[2], images.shape[3]
            outside = External.prepare(external, shape, classes, self.seed)
        order = torch.randperm(len(labels), generator=generator(self.seed, "split"))
        held_out, rest = order.tensor_split([min(MOST_HELD_OUT, len(order) * 2 // 5)])
        stages = BPROM_STAGES if self.recipe.published else for_shape(STAGES, shape)
        probe = Probe(images[held_out], labels[held_out], outside, classes, stages)
        folder, device = (
            None if cache is None else Path(cache).absolute(),
            without_mps(pick_device(self.device)),
        )
        return ShadowPool(
            images[rest], labels[rest], probe, self.seed, device, folder, self.recipe
        ).shrunk(), probe

    def _recall(self, answers: StrPath, budget: float) -> tuple[list[Evidence], int]:
        probe = self._fitted("evidence").probe
        Path(answers).stat()  # A journal would make the file.
        with closing(Journal(answers)) as journal:
            return gather(probe, None, journal, budget, self.seed, verbose=False)

    def _fitted(self, action: str) -> Meta:
        if self.meta is None:
            raise RuntimeError(f"Call fit(), or pass a saved detector to Detect(), before {action}().")
        return self.meta


def _check_clean_data(images: Tensor, labels: Tensor, classes: int | None) -> int:
    """Refuse data that cannot train shadows. Returns the number of classes."""
    check_batch(Batch(images, labels, torch.arange(len(labels))), "clean data")
    require_unit_range(images, "Pass the images without normalisation, and normalise inside query_fn.")
    if len(labels.unique()) < 2:
        raise ValueError(f"The clean data has only one class ({int(labels[0])}). Shadows need at least two.")
    if len(labels) < FEWEST_IMAGES:
        raise ValueError(f"The clean data has {len(labels)} images. Shadows need at least {FEWEST_IMAGES}.")
    require_distinct(images)
    if min(images.shape[2:]) < SMALLEST_SIDE:
        raise ValueError(
            f"The images are {tuple(images.shape[2:])}, but each side must be {SMALLEST_SIDE} or more."
        )
    if classes is not None and labels.max() >= classes:
        raise ValueError(f"The clean data has label {int(labels.max())}, outside 0..{classes - 1}.")
    return classes or int(labels.max()) + 1
