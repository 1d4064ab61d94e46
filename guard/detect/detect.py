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
from guard.data.checks import check_batch
from guard.data.classes import class_names_of
from guard.data.stored import opened
from guard.detect.border import External
from guard.detect.meta import Meta
from guard.detect.probe import STAGES, Probe, for_shape
from guard.detect.scan import scan
from guard.detect.study import School
from guard.detect.verdict import Verdict
from guard.seeding import generator, seeded
from guard.storage import StrPath, require_writable
from guard.training import pick_device
from guard.training.devices import without_mps
from guard.training.progress import progress_bar

FALSE_ALARM_RATE = 0.05
BUDGET = 100_000
FEWEST_IMAGES = 100
FEWEST_SHADOWS = 4
SMALLEST_SIDE = 12
MOST_HELD_OUT = 240


class Detect:
    """Tell from queries alone whether a classifier is backdoored.

    Args:
        meta: A saved detector's path, or another detector's ``meta``. Leave it out in order to ``fit``.
        shadows: How many clean shadows ``fit`` trains, and as many backdoored ones. No p-value
            can fall below 1 / (shadows + 1), so a false-alarm rate of 1% needs 99.
        seed: Fixes the shadows and every search.
        device: Where the shadows train. By default CUDA if there is one, and never MPS.

    Example::

        guard.Detect().fit(clean_data).save("detector.guard")
        verdict = guard.Detect("detector.guard").scan(guard.blackbox.from_onnx("vendor.onnx"))
    """

    def __init__(
        self,
        meta: Meta | StrPath | None = None,
        *,
        shadows: int = 20,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        self.meta = meta if meta is None or isinstance(meta, Meta) else Meta.load(meta)
        self.shadows = shadows
        self.seed = seed
        self.device = device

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
        school, probe = self._prepare(clean_data, external, classes, cache)
        if cache is not None:
            require_writable(cache)
        with progress_bar("Shadows", 2 * self.shadows, bool(verbose)) as advance:
            studies = school.study_all(2 * self.shadows, jobs, advance)
        self.meta = Meta.fit(probe, studies, self.seed, class_names_of(clean_data))
        return self

    def scan(
        self,
        query_fn: QueryFn,
        *,
        budget: int = BUDGET,
        false_alarm_rate: float | None = None,
        answers: StrPath | None = None,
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
            verbose: 0 hides the progress bar.
        """
        meta, rate = self._fitted("scan"), self._rate(false_alarm_rate)
        if not budget >= 0:
            raise ValueError(f"budget must be a number of images, at least 0, but got {budget!r}.")
        if query_fn is None:
            raise TypeError("query_fn is None. To judge saved answers alone, call replay().")
        with nullcontext() if answers is None else closing(Journal(answers)) as journal:
            return scan(
                meta, query_fn, journal, budget=budget, rate=rate, seed=self.seed, verbose=bool(verbose)
            )

    def replay(
        self, answers: StrPath, *, budget: int = BUDGET, false_alarm_rate: float | None = None
    ) -> Verdict:
        """Reach a verdict from the file that ``scan(answers=...)`` wrote, with no model and no query."""
        meta, rate = self._fitted("replay"), self._rate(false_alarm_rate)
        Path(answers).stat()
        with closing(Journal(answers)) as journal:
            return scan(meta, None, journal, budget=budget, rate=rate, seed=self.seed, verbose=False)

    def save(self, path: StrPath) -> None:
        """Write the detector to one file. It holds up to 240 of the clean images, and the external ones."""
        self._fitted("save").save(path)

    def _prepare(
        self, clean_data: Data, external: Data | None, classes: int | None, cache: StrPath | None
    ) -> tuple[School, Probe]:
        """Split the clean images into those that shadows train on and those that question every model."""
        with seeded(self.seed, "read"):
            images, labels = as_tensors(clean_data)
            classes = _check_clean_data(images, labels, classes)
            shape = images.shape[1], images.shape[2], images.shape[3]
            outside = External.prepare(external, shape, classes, self.seed)
        order = torch.randperm(len(labels), generator=generator(self.seed, "split"))
        held_out, rest = order.tensor_split([min(MOST_HELD_OUT, len(order) * 2 // 5)])
        probe = Probe(images[held_out], labels[held_out], outside, classes, for_shape(STAGES, shape))
        folder, device = (
            None if cache is None else Path(cache).absolute(),
            without_mps(pick_device(self.device)),
        )
        return School.open(images[rest], labels[rest], probe, self.seed, device, folder), probe

    def _rate(self, wanted: float | None) -> float:
        shadows = self._fitted("scan").clean_shadows
        if wanted is None:
            return max(FALSE_ALARM_RATE, 1 / (shadows + 1))
        if not 0 < wanted < 1:
            raise ValueError(f"false_alarm_rate must lie between 0 and 1, as 0.05 does, but got {wanted!r}.")
        if (needed := math.ceil(1 / wanted - 1 - 1e-9)) > shadows:
            raise ValueError(
                f"A false-alarm rate of {wanted:g} needs a detector with at least {needed} shadows, but this "
                f"one has {shadows}. Fit one with more."
            )
        return wanted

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
    if min(images.shape[2:]) < SMALLEST_SIDE:
        raise ValueError(
            f"The images are {tuple(images.shape[2:])}, but each side must be {SMALLEST_SIDE} or more."
        )
    if classes is not None and labels.max() >= classes:
        raise ValueError(f"The clean data has label {int(labels.max())}, outside 0..{classes - 1}.")
    return classes or int(labels.max()) + 1
