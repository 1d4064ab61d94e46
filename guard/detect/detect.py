"""The detector: fit it on clean images, then scan models with it."""

from typing import Self

import torch
from torch import Tensor

from guard.blackbox import BlackBox, QueryFn, from_torch
from guard.data import Batch, Data, as_tensors, require_unit_range
from guard.data.checks import check_batch
from guard.detect.border import External, learn_by_gradient, learn_by_queries
from guard.detect.families import families
from guard.detect.meta import Meta
from guard.detect.probe import Evidence, Probe
from guard.detect.shadows import train_backdoored_shadow, train_shadow
from guard.detect.verdict import Verdict
from guard.seeding import derive, generator, seeded
from guard.storage import StrPath
from guard.training import pick_device
from guard.training.progress import progress_bar

FALSE_ALARM_LEVEL = 0.05
MOST_SURPRISE = 5.0
FEWEST_IMAGES = 100
FEWEST_SHADOWS = 4
SMALLEST_SIDE = 12
MOST_HELD_OUT = 240


class Detect:
    """Tell from queries alone whether a classifier is backdoored.

    Args:
        meta: A saved detector's path, or another detector's ``meta``. Leave it out in order to ``fit``.
        shadows: How many clean shadows ``fit`` trains, and as many backdoored ones. With fewer than
            19 no p-value can reach 0.05, so the false-alarm level rises to 1 / (shadows + 1).
        seed: Fixes the shadows and every search.
        device: Where the shadows train. By default CUDA if there is one.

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
        verbose: int | str = "auto",
    ) -> Self:
        """Train the shadows, prompt them, and fit the meta-classifier.

        Args:
            clean_data: At least 100 trusted, labelled images of the suspects' task, in [0, 1].
            external: Labelled images of an unrelated task, in [0, 1]. By default guard draws its own.
            classes: The suspects' number of outputs, if that exceeds the largest label plus one.
            verbose: 0 hides the progress bar.
        """
        if not isinstance(self.shadows, int) or self.shadows < FEWEST_SHADOWS:
            raise ValueError(
                f"shadows must be a whole number of at least {FEWEST_SHADOWS}, not {self.shadows!r}."
            )
        with seeded(self.seed, "read"):
            images, labels = as_tensors(clean_data)
            classes = _check_clean_data(images, labels, classes)
            _, channels, height, width = images.shape
            outside = External.prepare(external, (channels, height, width), classes, self.seed)
        order = torch.randperm(len(labels), generator=generator(self.seed, "split"))
        held_out, rest = order.tensor_split([min(MOST_HELD_OUT, len(order) * 2 // 5)])
        probe = Probe(images[held_out], labels[held_out], outside, classes)
        training, device = (images[rest], labels[rest]), pick_device(self.device)

        backdoored = torch.arange(2 * self.shadows) % 2 == 1
        found = []
        with progress_bar("Shadows", len(backdoored), bool(verbose)) as advance:
            for index, poisoned in enumerate(backdoored):
                seed = derive(self.seed, "shadow", index)
                if poisoned:
                    test = probe.images, probe.labels
                    model = train_backdoored_shadow(index // 2, training, test, classes, seed, device)
                else:
                    model = train_shadow(*training, classes, seed, device)
                border = learn_by_gradient(model, outside, probe.shape, seed)
                found.append(probe.examine(BlackBox(from_torch(model), classes, logits=True), border, seed))
                advance()
        evidence = Evidence(
            torch.stack([e.confidences for e in found]), torch.stack([e.reach for e in found])
        )
        self.meta = Meta.fit(probe, evidence, backdoored, self.seed)
        return self

    def scan(self, query_fn: QueryFn, *, verbose: int | str = "auto") -> Verdict:
        """Question a model, and return the verdict.

        Args:
            query_fn: Takes a float32 N×C×H×W tensor in [0, 1], and returns N×K probabilities or
                logits, as a tensor or an array. ``guard.blackbox`` makes one from a model.
            verbose: 0 hides the progress bar.
        """
        meta = self._fitted("scan")
        probe = meta.probe
        with progress_bar("Queries", probe.scan_queries(), bool(verbose)) as advance:
            box = BlackBox(query_fn, probe.classes, on_queries=advance)
            accuracy = box.check_accuracy(probe.images, probe.labels)
            evidence = probe.examine(
                box, learn_by_queries(box, probe.external, probe.shape, self.seed), self.seed
            )
        score = meta.score(evidence)
        p_value = meta.p_value(score)
        likely, unusual = score >= 0.5, p_value <= max(FALSE_ALARM_LEVEL, meta.p_value(torch.inf))
        # A weak backdoor can fall between the two kinds of shadow, and must not pass for a clean one.
        suspicious = likely or unusual or bool(meta.surprise(evidence).max() >= MOST_SURPRISE)
        searched = families(probe.shape)
        return Verdict(
            backdoored=likely and unusual,
            inconclusive=suspicious and not (likely and unusual),
            score=score,
            p_value=p_value,
            target=meta.likeliest_target(evidence) if suspicious else None,
            queries=box.queries,
            accuracy=accuracy,
            reach=dict(zip(searched, evidence.reach.amax(1).tolist(), strict=True)),
            searched=("border prompts", *(family.description for family in searched.values())),
        )

    def save(self, path: StrPath) -> None:
        """Write the detector to one file. It holds up to 240 of the clean images, and the external ones."""
        self._fitted("save").save(path)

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
