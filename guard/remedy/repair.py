"""Train a backdoor out of a model."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guard.blackbox.box import check_accuracy
from guard.data import ArrayDataset, Data, Preprocess
from guard.data.portions import in_portions
from guard.data.stored import opened
from guard.defaults import DEFAULT_ENCODER
from guard.models.anatomy import Anatomy, device_of, evaluating
from guard.models.encoder import EncoderChoice, check_encoder
from guard.models.keras_backbone import KerasBackbone
from guard.remedy.features import describe, disputed
from guard.remedy.hints import Finding, Hint
from guard.remedy.rates import relative_adam, tolerated_rate
from guard.remedy.report import RepairReport
from guard.remedy.search import search
from guard.remedy.trusted import Trusted, encoder_if_available
from guard.remedy.unlearning import Unlearning
from guard.seeding import digest, seeded
from guard.text import name_class
from guard.training import Model
from guard.training.plan import Plan, Setting
from guard.training.progress import say
from guard.training.runner import Runner

EPOCHS, BATCH_SIZE = 7, 32
EPOCH_LENGTH, SUSPECT_LENGTH = 1760, 160  # In images, however many there are.
FEWEST = 100
HELD_OUT, FEWEST_HELD_OUT = 0.15, 50
TRIGGER_SHARE = 0.3  # Against 1 for all the edits that the search found.


class Repair(Model):
    """Train a backdoor out of a copy of a model, with a few hundred trusted images.

    Args:
        model: A torch module that maps N×C×H×W images to N×K logits, a Keras model on the torch backend, or
            a model of guard's. It is not changed. Every weight of the copy trains, frozen or not.
        encoder: A pretrained network that checks the trusted images' labels: a timm name, a module or None.
        preprocess: Takes images in [0, 1] to what the model expects. A model of guard's has its own.
        output: Which of the model's outputs holds the logits, by name or position, if that is unclear.
        seed: Fixes the split, the search and the training.
        device: Where to train. By default CUDA or MPS, if present.

    Example::

        repaired = guard.Repair(model).fit("clean", verdict=verdict)
        print(repaired.report)
        repaired.save("repaired.guard")
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        encoder: EncoderChoice = DEFAULT_ENCODER,
        preprocess: Preprocess | None = None,
        output: str | int | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        backbone = model
        if isinstance(model, Model):
            backbone, preprocess = model.backbone, preprocess or model.preprocess
            output = model._readout.output if output is None else output
        elif callable(model) and not isinstance(model, nn.Module) and not hasattr(model, "layers"):
            raise TypeError("Repair needs a model's weights. For a query function, use guard.Filter.")
        super().__init__(backbone, preprocess=preprocess, output=output, seed=seed, device=device)
        check_encoder(encoder)
        self.backbone = _trainable_copy(self.backbone)
        self.image_shape, self.class_names, self.pixel_range = (
            getattr(model, name, None) for name in ("image_shape", "class_names", "pixel_range")
        )
        self._encoder = (encoder,)  # Wrapped, so that a module does not become part of this one.
        self._report: RepairReport | None = None
        self._split: tuple[Trusted, Trusted] | None = None
        self._hint = Hint()

    def fit(
        self,
        data: Data,
        *,
        verdict: Finding = None,
        epochs: int = EPOCHS,
        batch_size: int | None = BATCH_SIZE,
        **options: Any,
    ) -> Self:
        """Search for triggers, train against them, and return this model in eval mode.

        Args:
            data: At least 100 labelled images that you trust, in [0, 1]: a DataLoader, a Dataset, arrays
                ``(x, y)`` or a path. Up to 2,000 are used, and some are held out for the report.
            verdict: A scan's verdict on this model, or its trigger. The search runs with or without one.
            epochs: Each shows about 2,000 images, however many there are.
            batch_size: The clean images in a step. Three quarters as many edited ones join them.
            options: ``validation_data``, ``callbacks`` and ``verbose``, as in ``guard.Plain.fit``.
        """
        if unknown := set(options) - {"validation_data", "callbacks", "verbose"}:
            raise TypeError(f"Repair.fit takes no argument {min(unknown)!r}.")
        with seeded(self.seed, "trusted images"):
            trusted = Trusted.read(opened(data, "test", self), self.class_names, FEWEST)
        self._hint = Hint.of(verdict, trusted.class_names)
        count = max(FEWEST_HELD_OUT, round(HELD_OUT * len(trusted)))
        self._split = training, held_out = trusted[:-count], trusted[-count:]
        self._report = None
        super().fit(training.dataset(), epochs=epochs, batch_size=batch_size or BATCH_SIZE, **options)
        self._report = replace(self.report, accuracy_after=_accuracy(self.predict(held_out.images), held_out))
        return self

    @property
    def report(self) -> RepairReport:
        """The accuracy before and after the last ``fit``, and what it trained against."""
        if self._report is None:
            raise RuntimeError("There is no report yet. Call fit() first.")
        return self._report

    @property
    def held_out(self) -> ArrayDataset:
        """The clean images that the repair never trained on, which suit a new scan. They are not saved."""
        if self._split is None:
            raise RuntimeError("There are no held-out images. Call fit() first.")
        return self._split[1].dataset()

    def _vetted(self, trusted: Trusted, suspect: int) -> Tensor:
        """Return the indices to train on. A poisoned image would teach the backdoor again."""
        encoder = encoder_if_available(*self._encoder, "The trusted images' labels go unchecked.")
        if encoder is None:
            return torch.arange(len(trusted))
        meaning = describe(trusted.images, encoder, device_of(self.backbone))["meaning"]
        return (~disputed(meaning, trusted.labels == suspect)).nonzero()[:, 0]

    def _default_optimizer(self, anatomy: Anatomy) -> Optimizer:
        assert self._split is not None
        some, device = self._split[0], device_of(self.backbone)
        with seeded(self.seed, "rate"):
            some = some[torch.randperm(len(some))[: 2 * BATCH_SIZE]]
            rate = tolerated_rate(self, some.images.to(device), some.labels.to(device))
        return relative_adam(self.backbone, rate)

    def _plan(self, setting: Setting) -> Plan:
        assert self._split is not None
        (training, held_out), hint, runner = self._split, self._hint, setting.runner
        device, examples = runner.device, self._prepare(setting.found.examples)
        original = _trainable_copy(self.backbone).eval().requires_grad_(False)
        if isinstance(original, KerasBackbone):
            original.adapt(examples)
        frozen = Runner(original.to(device), replace(runner.anatomy, head=None), examples, runner.dtype)

        def teacher(images: Tensor) -> Tensor:
            return in_portions(lambda part: frozen(self._prepare(part)), images.to(device))

        def student(images: Tensor) -> Tensor:
            with evaluating(self.backbone):  # Few images, many of them edited, would spoil its statistics.
                return in_portions(lambda part: runner(self._prepare(part)), images)

        check_accuracy(self.predict(training.images), training.labels)
        hint.check(training.images, runner.anatomy.classes)
        if setting.verbose:
            say("Searching for triggers...")
        trials, suspects = search(
            teacher, training.images.to(device), training.labels.to(device), hint.target
        )
        absent = sorted(set(range(runner.anatomy.classes)) - set(training.labels.tolist()))
        if suspects[0] in absent:
            raise ValueError(
                f"The model is most easily led to class {name_class(suspects[0], self.class_names)}, of "
                "which the clean data has no image. The repair would lose that class. Add some."
            )
        before = _accuracy(self.predict(held_out.images), held_out)
        kept = self._vetted(training, suspects[0])
        sizes = len(held_out), len(kept), len(training) - len(kept)
        self._report = RepairReport(
            before, before, *sizes, suspects, bool(hint.trigger), absent, self.class_names
        )
        trials += hint.trials(TRIGGER_SHARE, device)
        step = Unlearning(student, teacher, trials, setting.criterion(training.labels), len(training))
        feed = setting.feed.select(kept[_epoch(training.labels[kept], suspects[0])], shuffle=True)
        return Plan(step, feed=feed, memory=step.memory, identity=digest(hint, kept), prepares=True)

    def _saved_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        fields, tensors = super()._saved_parts()
        offline = self._encoder == (None,)  # A file never chooses what is downloaded.
        return fields | {"repair": {"report": self.report.to_dict(), "offline": offline}}, tensors

    def _restore(self, fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super()._restore(fields, tensors)
        self._encoder = (None if fields["repair"]["offline"] else DEFAULT_ENCODER,)
        try:
            self._report = RepairReport(**fields["repair"]["report"])
        except TypeError as error:
            raise ValueError("The file's report of the repair is damaged.") from error


def _epoch(labels: Tensor, suspect: int) -> Tensor:
    """Return an epoch's indices. Training pushes away from the suspect, so its own images come more often."""

    def repeated(ids: Tensor, length: int) -> Tensor:
        return ids[torch.randperm(len(ids))].repeat(length // len(ids) + 1)[:length]

    everything = repeated(torch.arange(len(labels)), max(EPOCH_LENGTH, len(labels)))
    return torch.cat([everything, repeated((labels == suspect).nonzero()[:, 0], SUSPECT_LENGTH)])


def _accuracy(scores: Tensor, data: Trusted) -> float:
    return float((scores.argmax(1) == data.labels).float().mean())


def _trainable_copy(backbone: nn.Module) -> nn.Module:
    """A backdoor can lie in any layer, so none stays frozen."""
    if isinstance(backbone, KerasBackbone):
        model = copy.deepcopy(backbone.model)
        model.trainable = True
        return KerasBackbone(model)
    twin = copy.deepcopy(backbone).float()
    for weight in twin.parameters():
        weight.requires_grad_(weight.is_floating_point())
    return twin
