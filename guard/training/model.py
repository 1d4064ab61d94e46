"""The Keras-style face of a backbone: compile, fit, predict, evaluate and save."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from guard import metrics, storage
from guard.data import Data, Feed, Preprocess, Survey, as_feed, as_images, read_batches
from guard.data.classes import class_names_of, relabelling
from guard.data.portions import in_portions
from guard.data.scale import pixel_range_of
from guard.data.soft import soft_labels
from guard.data.stored import opened
from guard.models import blueprint
from guard.models.anatomy import Anatomy, device_of, dissect, evaluating
from guard.models.keras_backbone import KerasBackbone, as_module
from guard.models.precision import PRECISIONS, pick_precision
from guard.models.readout import Readout
from guard.seeding import digest, seeded
from guard.training import export
from guard.training.criterion import ClassWeight, Criterion, Loss, per_sample
from guard.training.devices import pick_device
from guard.training.loop import train
from guard.training.mixing import augmented, takes_labels
from guard.training.optimizers import default_optimizer, warm_linear
from guard.training.plan import Plan, Setting, also_training
from guard.training.ranks import Hand, Ranks, join, joined
from guard.training.runner import Runner
from guard.training.validation import validate

if TYPE_CHECKING:
    from guard.callbacks import History

EPOCHS = 30


class Model(nn.Module):
    """A backbone with Keras's methods. Subclasses say how it trains, in ``_plan``."""

    def __init__(
        self,
        backbone: nn.Module,
        *,
        preprocess: Preprocess | None = None,
        output: str | int | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        backbone = as_module(backbone)
        if not isinstance(backbone, nn.Module):
            raise TypeError(
                f"backbone must be a torch.nn.Module, such as timm.create_model(...), but got {backbone!r}."
            )
        if not isinstance(preprocess, Preprocess | None):
            raise TypeError(f"preprocess must be a guard.data.Preprocess, but got {preprocess!r}.")
        self.backbone = backbone
        self.preprocess = preprocess
        self._readout = Readout(output)
        self.seed = seed
        self.device = device
        self._history: History | dict[str, list[float]] | None = None
        self._optimizer: Optimizer | Callable[..., Optimizer] | None = None
        self._precision, self._jit_compile, self._cuda_graphs = "auto", False, True
        self._loss: Loss | None = None
        self.image_shape: list[int] | None = None
        self.class_names: list[str] | None = None
        self.pixel_range: list[float] | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return the backbone's logits."""
        images = self._prepare(images if images.is_floating_point() else as_images(images))
        return self._readout(self.backbone(images), self.backbone.training)

    @property
    def history(self) -> "History | None":
        """Keras's record of the last ``fit``. Keras is large, so it is imported only on demand."""
        if isinstance(self._history, dict):
            from guard.training.keras_bridge import history_from

            self._history = history_from(self._history)
        return self._history

    @property
    def backbone_shape(self) -> list[int]:
        """The C×H×W that the backbone was trained on: ``image_shape``, after any resizing."""
        if self.image_shape is None:
            raise RuntimeError("This model has not been trained. Call fit() first.")
        return [self.image_shape[0], *((self.preprocess and self.preprocess.size) or self.image_shape[1:])]

    def compile(  # type: ignore[override]
        self,
        optimizer: Optimizer | Callable[..., Optimizer] | None = None,
        *,
        loss: Loss | None = None,
        label_smoothing: float = 0.0,
        precision: str = "auto",
        jit_compile: bool = False,
        cuda_graphs: bool = True,
    ) -> Self:
        """Choose how ``fit`` trains.

        Args:
            optimizer: A torch optimiser over the backbone's parameters, or a function that makes one
                from them. Its rate stays constant unless a callback changes it. None is the default:
                AdamW, with a warm-up and a linear decay.
            loss: A torch loss, or a function of the logits and the targets. None is cross-entropy. The
                targets are class indices, or rows of probabilities where labels are soft or mixed.
            label_smoothing: That of the default loss.
            precision: "float32", or "bfloat16" or "float16" for mixed precision. "auto" is mixed on a
                GPU, and float32 on a CPU.
            jit_compile: Whether to train through ``torch.compile``.
            cuda_graphs: Whether to record the step as a CUDA graph and replay it, where that is safe.
        """
        if precision not in ("auto", *PRECISIONS):
            raise ValueError(f"precision must be one of {('auto', *PRECISIONS)}, but got {precision!r}.")
        if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise TypeError(
                "optimizer must be a torch.optim.Optimizer, or a function from parameters to one, "
                f"but got {optimizer!r}."
            )
        vars(self)["_loss"] = per_sample(
            loss, label_smoothing
        )  # Not a submodule, whose state would be saved.
        self._optimizer, self._precision, self._jit_compile = optimizer, precision, jit_compile
        self._cuda_graphs = cuda_graphs
        return self

    def fit(
        self,
        data: Data,
        *,
        epochs: int = EPOCHS,
        batch_size: int | None = None,
        validation_data: Data | None = None,
        augment: Callable[..., Any] | None = None,
        class_weight: ClassWeight | None = None,
        callbacks: Sequence[Any] | None = None,
        verbose: int | str = "auto",
    ) -> Self:
        """Train the backbone in place, and return this model in eval mode.

        Args:
            data: A DataLoader, a Dataset, arrays ``(x, y)``, or a path that ``guard.data.read`` takes.
            epochs: The number of passes over the data.
            batch_size: 64 by default. A DataLoader keeps its own.
            validation_data: Measured after each epoch, as ``val_loss`` and ``val_accuracy``.
            augment: Applied to each training batch of images, such as ``guard.data.crop_flip``. One that
                takes the labels too, such as torchvision's or timm's MixUp, returns both.
            class_weight: A dict from a class's index or name to its weight, a sequence, or "balanced".
            callbacks: Keras callbacks, from ``guard.callbacks``.
            verbose: 0 is silent, 1 or "auto" draws progress bars, 2 prints one line per epoch.
        """
        if not isinstance(epochs, int) or epochs < 1:
            raise ValueError(f"epochs must be a whole number of at least 1, but got {epochs!r}.")
        device = pick_device(self.device)
        ranks = join(device)
        level = ranks.verbosity(verbose)
        callbacks = list(callbacks or ())
        kept = None
        if hooked := any(ranks.gather(bool(callbacks))):
            from guard.training import backup, keras_bridge

            callbacks, kept = keras_bridge.checked(callbacks, ranks), backup.plan_file(callbacks)
        with seeded(self.seed, "read"):
            feed = as_feed(data, batch_size=batch_size, shuffle=True)
        with seeded(self.seed, "survey"):
            found = ranks.survey(feed)
            found.require_variety()
            examples = self._prepare(found.examples[:2])
            if isinstance(self.backbone, KerasBackbone):
                self.backbone.adapt(self._prepare(found.examples))
            anatomy = dissect(self.backbone, examples, self._readout.output, int(found.labels.max()) + 1)
            self._readout = anatomy.readout
            found.require_head(anatomy.classes)
            self.image_shape, self.class_names = list(found.examples.shape[1:]), class_names_of(feed)
            self.pixel_range, soft = pixel_range_of(feed), soft_labels(feed)
            if soft is not None and soft.shape[1] != anatomy.classes:
                raise ValueError(f"The labels have {soft.shape[1]} columns, for {anatomy.classes} outputs.")
            held_out = (
                None if validation_data is None else self._check_validation(validation_data, anatomy, ranks)
            )

        home = device_of(self.backbone)
        self.backbone.to(device)
        try:
            optimizer = self._make_optimizer(anatomy)
            with seeded(self.seed, "runner"):
                dtype = pick_precision(self._precision, device)
                runner = Runner(self.backbone, anatomy, examples, dtype, self._jit_compile)
            loss = self._loss.to(device) if isinstance(self._loss, nn.Module) else self._loss
            mixed = soft is not None or takes_labels(augment)
            setting = Setting(feed, found, runner, ranks, level, kept, loss, class_weight, mixed)
            with seeded(self.seed, "plan"):
                plan = self._plan(setting)
            with seeded(self.seed, "trusted"):
                trusted = held_out[0].select(plan.trusted(*held_out)) if held_out else None
            source = (feed if plan.feed is None else plan.feed).on(device)
            prepare = None if plan.prepares else self.preprocess
            batches = Hand(augmented(source, soft, augment, plan.trapped).mapped(prepare), ranks)
            with also_training(optimizer, plan.companions):
                self._train(setting, plan, optimizer, batches, trusted, callbacks if hooked else None, epochs)
        finally:
            self.backbone.to(home)
        return self.eval()

    def predict(self, data: Data, *, batch_size: int | None = None) -> Tensor:
        """Return N×K class probabilities, in the order that ``data`` gives its images."""
        device = device_of(self.backbone)
        with evaluating(self), torch.no_grad():
            batches = read_batches(opened(data, "test", self), batch_size=batch_size)
            return torch.cat([in_portions(self, batch.x.to(device)).softmax(1).cpu() for batch in batches])

    def evaluate(self, data: Data, **options: Any) -> metrics.Evaluation:
        """Measure this model on labelled data. The options are those of ``guard.evaluate``."""
        return metrics.evaluate(self, data, **options)

    def save(self, path: storage.StrPath) -> None:
        """Write the weights, the history and any report to one file, which ``guard.load`` opens."""
        joined().write_once(path, lambda: self._write(path))

    def export_onnx(self, path: storage.StrPath) -> None:
        """Write an ONNX file that maps images of ``backbone_shape`` to logits. It holds any normalisation."""
        joined().write_once(path, lambda: export.to_onnx(self, path))

    def export_timm(self, folder: storage.StrPath) -> None:
        """Write a folder for ``timm.create_model("local-dir:FOLDER", pretrained=True)``."""
        joined().write_once(folder, lambda: export.to_timm(self, folder))

    def export_transformers(self, folder: storage.StrPath) -> None:
        """Write a ``transformers`` backbone as a folder for ``from_pretrained``, with an image processor."""
        joined().write_once(folder, lambda: export.to_transformers(self, folder))

    def export_keras(self, path: storage.StrPath) -> None:
        """Write a Keras backbone as a ``.keras`` file. It holds any resizing and normalisation."""
        joined().write_once(path, lambda: export.to_keras(self, path))

    def _train(
        self,
        setting: Setting,
        plan: Plan,
        optimizer: Optimizer,
        batches: Hand,
        validation: Feed | None,
        callbacks: list[Any] | None,
        epochs: int,
    ) -> None:
        ranks, runner = setting.ranks, setting.runner
        measure = partial(validate, self, criterion=Criterion(setting.loss), seed=self.seed, ranks=ranks)
        networks = nn.ModuleList([self.backbone, *plan.companions])
        history: dict[str, list[float]] = {}
        self._history, hooks, scheduled = history, None, self._optimizer is None
        if callbacks is not None:
            from guard.training import keras_bridge
            from guard.training.backup import Backup

            kinds = [type(part).__name__ for part in (self, plan.step, optimizer, *callbacks)]
            sizes = [(name, weight.shape) for name, weight in networks.state_dict().items()]
            data = setting.found.labels, self.image_shape, self.preprocess, len(setting.feed)
            state = (
                networks,
                optimizer,
                plan.memory,
                ranks.share(lambda: digest(*data, self.seed, kinds, sizes, plan.identity)),
            )
            hooks = keras_bridge.connect(
                callbacks,
                keras_bridge.ModelView(self.backbone, optimizer, self._write if ranks.leads else None),
                lambda request, others: Backup(request, others, *state, ranks),
                epochs=epochs,
                steps=len(batches),
                verbose=setting.verbose,
            )
            hooks.model.watches_batches = any(ranks.gather(keras_bridge.watch_batches(callbacks)))
            self._history = hooks.model.history
            scheduled = scheduled and not keras_bridge.sets_learning_rate(callbacks)
        train(
            networks,
            plan.step,
            batches,
            optimizer,
            epochs=epochs,
            seed=self.seed,
            schedule=warm_linear if scheduled else None,
            after_epoch=plan.after_epoch,
            validate=None if validation is None else partial(measure, validation),
            callbacks=hooks,
            history=history,
            verbose=setting.verbose,
            scale_loss=runner.dtype == torch.float16,
            channels_last=runner.channels_last,
            cuda_graphs=self._cuda_graphs,
            ranks=ranks,
        )

    def _write(self, path: storage.StrPath) -> None:
        if self._history is None:
            raise RuntimeError("This model has not been trained. Call fit() before save().")
        logits = blueprint.fingerprint(self.backbone, self.backbone_shape, self._readout.name)
        fields, tensors = self._saved_parts()
        history = self._history if isinstance(self._history, dict) else self._history.history
        fields |= {
            "class": next(k.__name__ for k in type(self).__mro__ if k.__module__.startswith("guard.")),
            "seed": int(self.seed),
            "image_shape": self.image_shape,
            "class_names": self.class_names,
            "pixel_range": self.pixel_range,
            "preprocess": self.preprocess and asdict(self.preprocess),
            "blueprint": blueprint.describe(self.backbone, self.backbone_shape, logits),
            "history": {key: [float(v) for v in values] for key, values in history.items()},
        }
        tensors |= {"fingerprint": logits} | storage.nest("backbone", self.backbone.state_dict())
        storage.save(path, "model", fields, tensors)

    def _prepare(self, images: Tensor) -> Tensor:
        return self.preprocess(images) if self.preprocess else images

    def _check_validation(self, data: Data, anatomy: Anatomy, ranks: Ranks) -> tuple[Feed, Survey]:
        """Return the validation data in the training data's class order, and its survey."""
        feed = as_feed(opened(data, "val", self))
        feed = feed.mapped(labels=relabelling(feed, self.class_names))
        found = ranks.survey(feed, "validation data")
        found.require_head(anatomy.classes, "validation data")
        dissect(self.backbone, self._prepare(found.examples[:2]), self._readout.output, anatomy.classes)
        return feed, found

    def _restore(self, fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Take back what ``save`` wrote."""
        weights = storage.unnest("backbone", tensors)
        self.seed, self.image_shape = fields["seed"], fields["image_shape"]
        self.class_names, self.pixel_range = fields["class_names"], fields["pixel_range"]
        self.preprocess = Preprocess(**fields["preprocess"]) if fields["preprocess"] else None
        self._readout = blueprint.restore(self.backbone, weights, self.backbone_shape, tensors["fingerprint"])
        self._history = dict(fields["history"])

    def _saved_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fields and tensors that a subclass adds to its file."""
        return {"defence": None, "report": None}, {}

    def _plan(self, setting: Setting) -> Plan:
        raise NotImplementedError

    def _default_optimizer(self, anatomy: Anatomy) -> Optimizer:
        return default_optimizer(self.backbone, anatomy)

    def _make_optimizer(self, anatomy: Anatomy) -> Optimizer:
        free = [p for p in self.backbone.parameters() if p.requires_grad]
        if not free:
            raise ValueError("The backbone has no trainable parameters: all of them are frozen.")
        if self._optimizer is None:
            return self._default_optimizer(anatomy)
        optimizer = self._optimizer if isinstance(self._optimizer, Optimizer) else self._optimizer(free)
        if set(free).isdisjoint(p for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("The optimizer holds none of the backbone's parameters, so nothing would train.")
        return optimizer
