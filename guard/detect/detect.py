"""The detector: fit it on clean images, then scan models with it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch

from guard.blackbox import BlackBox, QueryFn
from guard.blackbox.journal import Journal
from guard.data import Data, as_tensors
from guard.data.classes import class_names_of
from guard.data.stored import opened
from guard.defaults import METHODS
from guard.detect import plan
from guard.detect.border import External
from guard.detect.decision import decide
from guard.detect.evidence import Evidence
from guard.detect.format4.replay import replay as replay_format4
from guard.detect.inputs import Classes, check_clean_data, declared_by, with_inputs
from guard.detect.meta import Meta
from guard.detect.pool import ShadowPool
from guard.detect.probe import Probe
from guard.detect.saving import load_detector, save_detector
from guard.detect.scan import gather
from guard.detect.shadows import ShadowRecipe
from guard.detect.verdict import Verdict
from guard.seeding import generator, seeded
from guard.storage import StrPath, require_writable
from guard.training import pick_device
from guard.training.devices import without_mps
from guard.training.progress import progress_bar

BUDGET = 100_000
FEWEST_SHADOWS = 4
MOST_HELD_OUT = 240


class Detect:
    """Tell from queries alone whether a classifier is backdoored.

    ``scan`` searches for *prompts*, trial triggers that send any image to one class. A meta-classifier, which
    ships with guard and was fitted on 200 models, judges the best of them. It extends BProm (arXiv
    2411.09540). ``fit`` is optional: it trains *shadows*, small models of your task that are known to be
    clean or backdoored, and refines the meta-classifier on them.

    Args:
        meta: A saved detector's path, or another detector's ``meta``.
        method: What ``fit`` makes. "bprom" is BProm as published, for research: it searches for no trigger,
            and never passes a model. "bprom_order_free" is the same, on features that ignore the order of
            the classes. A saved detector remembers its own.
        backbone: For BProm, the timm name of the suspects' architecture. By default "resnet18_small".
        shadows: How many clean shadows ``fit`` trains, and as many backdoored ones.
        seed: Fixes the shadows and every search.
        device: Where the shadows train. By default CUDA if there is one, and never MPS.

    Attributes:
        meta: What ``fit`` made, and ``save`` writes. None until then.

    Example::

        verdict = guard.Detect().scan(guard.blackbox.from_onnx("vendor.onnx"), images="photos")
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
        if backbone and method == "guard":
            raise ValueError("Only BProm's methods take a backbone. guard's own needs none.")
        self.method = method
        self.recipe = (
            ShadowRecipe() if method == "guard" else ShadowRecipe(backbone or "resnet18_small", True)
        )
        self.meta = meta if meta is None or isinstance(meta, Meta) else load_detector(meta)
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
        """Train the shadows, prompt them, and refine the meta-classifier on them.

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
            shadows = pool.results(2 * self.shadows, jobs, advance)
        self.meta = Meta.fit(self.method, probe, shadows, self.seed, class_names_of(clean_data))
        return self

    def scan(
        self,
        query_fn: QueryFn,
        *,
        images: Any = None,
        classes: Classes | None = None,
        budget: int = BUDGET,
        false_alarm_rate: float | None = None,
        answers: StrPath | None = None,
        output: str | int | None = None,
        verbose: int | str = "auto",
    ) -> Verdict:
        """Question a model until the verdict is settled, and return it.

        Args:
            query_fn: Takes a float32 N×C×H×W tensor in [0, 1], and returns each image's scores, its best few
                or its label. ``guard.blackbox`` makes one from a model.
            images: 50 or more images of the model's task, of several classes: a folder, an array or a data
                set, in [0, 1] or uint8. Any labels are ignored. A fitted detector has its own.
            classes: Each output's name, or their number, if neither the model nor the detector says.
            budget: The most images to send. A scan that it cuts short can flag a model, but not pass it.
            false_alarm_rate: The share of clean models that you accept being flagged. By default 0.05.
            answers: A file that keeps every answer. Another scan resumes from it, and ``replay`` reads it.
            output: Which of the model's outputs holds the scores, by name or position, if that is unclear.
            verbose: 0 hides the progress bar.
        """
        if not budget >= 0:
            raise ValueError(f"budget must be a number of images, at least 0, but got {budget!r}.")
        if query_fn is None:
            raise TypeError("query_fn is None. To judge saved answers alone, call replay().")
        meta = with_inputs(self.meta, images, classes, declared_by(query_fn), self.seed)
        with _box(meta, query_fn, answers, budget, output, bool(verbose)) as box:
            return self._judge(meta, box, false_alarm_rate, "budget")

    def replay(
        self,
        answers: StrPath,
        *,
        images: Any = None,
        classes: Classes | None = None,
        budget: int = BUDGET,
        false_alarm_rate: float | None = None,
    ) -> Verdict:
        """Reach a verdict from the file that ``scan(answers=...)`` wrote, with no model and no query.

        It takes the scan's own detector, seed, ``images`` and ``classes``.
        """
        Path(answers).stat()  # A journal would make the file.
        with closing(Journal(answers)) as journal:
            meta = with_inputs(self.meta, images, classes, journal.declared, self.seed)
        with _box(meta, None, answers, budget) as box:
            return self._judge(meta, box, false_alarm_rate, "saved answers")

    def examine(
        self, query_fn: QueryFn, *, images: Any = None, classes: Classes | None = None
    ) -> list[Evidence]:
        """Put every question to a model, whatever it shows, and return the evidence after each stage."""
        meta = with_inputs(self.meta, images, classes, declared_by(query_fn), self.seed)
        with _box(meta, query_fn, None, math.inf) as box:
            return gather(meta.probe, box, meta.stages, self.seed, lambda _: False)

    def decide(
        self, stages: Sequence[Evidence], *, images: Any = None, false_alarm_rate: float | None = None
    ) -> Verdict:
        """Return the verdict of a scan that met with what ``examine`` returned, with no query."""
        meta = with_inputs(self.meta, images, None, {}, self.seed)
        rate = meta.false_alarm_rate(false_alarm_rate)
        for evidence in stages:
            if (verdict := decide(meta, evidence, rate, evidence.queries, "budget")).backdoored:
                break
        return verdict

    def save(self, path: StrPath) -> None:
        """Write the detector to one file. It holds up to 240 of the clean images, and the external ones."""
        if self.meta is None or self.meta.probe.labels is None:
            raise RuntimeError(
                "Call fit() before save(). A detector that has no shadows has nothing to save."
            )
        save_detector(self.meta, path)

    def _judge(self, meta: Meta, box: BlackBox, wanted: float | None, limit: str) -> Verdict:
        if box.journal and box.journal.version == 0:
            return replay_format4(meta, box, self.seed, wanted, limit)
        rate = meta.false_alarm_rate(wanted)

        def verdict(evidence: Evidence | None) -> Verdict:
            return decide(meta, evidence, rate, box.queries, limit)

        stages = gather(meta.probe, box, meta.stages, self.seed, lambda each: verdict(each).backdoored)
        return verdict(stages[-1] if stages else None)

    def _prepare(
        self, clean_data: Data, external: Data | None, classes: int | None, cache: StrPath | None
    ) -> tuple[ShadowPool, Probe]:
        """Split the clean images into those that shadows train on and those that question every model."""
        with seeded(self.seed, "read"):
            images, labels = as_tensors(clean_data)
            classes = check_clean_data(images, labels, classes)
            shape = images.shape[1], images.shape[2], images.shape[3]
            outside = External.prepare(external, shape, classes, self.seed)
        order = torch.randperm(len(labels), generator=generator(self.seed, "split"))
        held_out, rest = order.tensor_split([min(MOST_HELD_OUT, len(order) * 2 // 5)])
        stages = plan.BPROM_STAGES if self.recipe.published else plan.STAGES
        probe = Probe(images[held_out], labels[held_out], outside, classes)
        folder, device = (
            None if cache is None else Path(cache).absolute(),
            without_mps(pick_device(self.device)),
        )
        return ShadowPool(
            images[rest], labels[rest], probe, self.seed, device, folder, self.recipe, stages
        ).shrunk(), probe


@contextmanager
def _box(
    meta: Meta,
    query_fn: QueryFn | None,
    answers: StrPath | None,
    budget: float,
    output: str | int | None = None,
    verbose: bool = False,
) -> Iterator[BlackBox]:
    most = min(budget, meta.probe.most_queries(meta.stages))
    with (
        nullcontext() if answers is None else closing(Journal(answers)) as journal,
        progress_bar("Queries", int(most), verbose) as advance,
    ):
        if journal and query_fn is not None and not journal.spent:
            journal.note({"declared": declared_by(query_fn)})
        own = journal.declared.get("class_names") if journal else None
        reading: dict[str, Any] = {
            "class_names": meta.class_names or own,
            "output": output,
            "on_queries": advance,
        }
        yield BlackBox(query_fn, meta.probe.classes, budget=budget, journal=journal, **reading)
