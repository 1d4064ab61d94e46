"""Screen the inputs of a model that must stay in use."""

import os
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Binomial
from torch.nn import functional as F

from guard import storage
from guard.blackbox import BlackBox, QueryFn
from guard.blackbox.box import check_accuracy
from guard.blackbox.forms import Form
from guard.blackbox.ports import Adapter
from guard.data import Data, read_batches, require_unit_range
from guard.data.stored import Stored, opened
from guard.data.synthetic import scenes
from guard.defaults import DEFAULT_ENCODER
from guard.models.encoder import Encoder, EncoderChoice, check_encoder, load_encoder
from guard.remedy.edits import FAMILIES, at_random
from guard.remedy.features import describe
from guard.remedy.hints import Finding, Hint
from guard.remedy.search import sample, standing_out
from guard.remedy.suspicion import Suspicion
from guard.remedy.trusted import MOST_IMAGES, Trusted, encoder_if_available
from guard.seeding import seeded
from guard.training import pick_device

CONFIDENCE = 0.9  # That the true false-alarm rate is within the one asked for.
FEWEST = 100
NAMED, GUESSED = 2.0, 1.0  # Added to the score in the verdict's target class, or in the one that is guessed.
TRIGGERED = 5  # One in this many edited examples shows the verdict's trigger.
WITNESSES = 8
ABSTAIN = "abstain"


@dataclass(frozen=True)
class _Fitted:
    suspicion: Suspicion
    threshold: float
    witnesses: dict[str, Tensor]  # What the model and the encoder make of some drawn images.


class Filter:
    """Reject the inputs that may carry a trigger, at one query each. The model's weights are not needed.

    Args:
        query_fn: The model, as a function from images in [0, 1] to scores. See ``guard.blackbox``.
        false_alarm_rate: The most of the clean images that it may reject.
        encoder: A pretrained network that describes the images: a timm name, a module, or None for
            statistics of the pixels alone.
        seed: Fixes the fit.
        device: Where the encoder runs. By default CUDA or MPS, if present.

    Attributes:
        target: The class whose inputs are held to a stricter standard.
        image_shape: The C×H×W of the images that it was fitted on, and takes.
        class_names: The name of each of the model's outputs, if known.

    Example::

        screen = guard.Filter(query_fn).fit("clean", verdict=verdict)
        screen.rejects(images)          # one bool for each
        guarded = screen.wrap()         # the model, with a last class for abstaining
    """

    def __init__(
        self,
        query_fn: QueryFn,
        *,
        false_alarm_rate: float = 0.02,
        encoder: EncoderChoice = DEFAULT_ENCODER,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        least = 1 - (1 - CONFIDENCE) ** (1 / MOST_IMAGES)
        if not least < false_alarm_rate <= 0.5:
            raise ValueError(
                f"false_alarm_rate must lie between {least:.4f} and 0.5, not {false_alarm_rate!r}."
            )
        check_encoder(encoder)
        self.query_fn, self.false_alarm_rate, self.seed = query_fn, false_alarm_rate, seed
        self._choice, self._device, self._box = encoder, pick_device(device), BlackBox(query_fn)
        self._encoder: Encoder | None = None
        self._fitted: _Fitted | None = None
        self.target: int | None = None
        self.image_shape: list[int] | None = None
        self.class_names: list[str] | None = getattr(query_fn, "class_names", None)
        self.pixel_range: Any = getattr(query_fn, "pixel_range", None)

    def fit(self, data: Data, *, verdict: Finding = None) -> Self:
        """Learn what clean inputs look like, and set the threshold on images that were held out in turn.

        Args:
            data: Labelled images that you trust, from the same source as the inputs to come: a DataLoader,
                a Dataset, arrays ``(x, y)`` or a path. 2% takes at least 114, and up to 2,000 are used.
            verdict: A scan's verdict on this model, or its trigger. Without one, the target is guessed.
        """
        self._fitted, names = None, getattr(self.query_fn, "class_names", None)
        with seeded(self.seed, "filter"), torch.no_grad():
            fewest = next(
                n for n in range(FEWEST, MOST_IMAGES + 1) if _allowed(n, self.false_alarm_rate) >= 0
            )
            trusted = Trusted.read(self._opened(data, names), names, fewest)
            images, labels, hint = (
                _eight_bit(trusted.images),
                trusted.labels,
                Hint.of(verdict, trusted.class_names),
            )
            self._box = BlackBox(self.query_fn, class_names=trusted.class_names)
            log_p = self._box(images)
            if labels.max() >= (classes := log_p.shape[1]):
                raise ValueError(
                    f"The data has label {int(labels.max())}, but the model has {classes} outputs."
                )
            check_accuracy(log_p, labels)
            hint.check(images, classes)
            self._encoder = encoder_if_available(self._choice, "The filter goes without, and is weaker.")
            self.target = self._guess(images, labels) if hint.target is None else hint.target
            prior = F.one_hot(torch.tensor(self.target), classes) * (
                GUESSED if hint.target is None else NAMED
            )
            shuffled, edited = torch.randperm(len(images)), torch.empty_like(images)
            edited[shuffled] = at_random(images[shuffled], group=max(1, len(images) // 128))
            if hint.trigger:
                edited[shuffled[::TRIGGERED]] = hint.apply(images[shuffled[::TRIGGERED]])
            clean, changed = (describe(x, self._encoder, self._device) for x in (images, _eight_bit(edited)))
            suspicion, scores = Suspicion.fit(clean, changed, labels, log_p, prior)
        threshold = scores.sort(descending=True).values[_allowed(len(scores), self.false_alarm_rate)]
        self.image_shape, self.class_names = list(images.shape[1:]), trusted.class_names
        self.pixel_range = trusted.pixel_range or self.pixel_range
        self._fitted = _Fitted(suspicion, float(threshold), self._witnesses())
        return self

    def rejects(self, images: Data) -> Tensor:
        """Return one bool for each image, in order. They are uint8 or in [0, 1], and need no labels."""
        return self.scores(images) > 0

    def scores(self, images: Data) -> Tensor:
        """Return how suspect each image is. Those above 0 are rejected."""
        self._require_fitted()
        return torch.cat([self._judge(batch.x)[0] for batch in read_batches(opened(images, "test", self))])

    def wrap(self) -> Adapter:
        """Return the model as a query function that abstains, still at one query for each image.

        It gives N×(K + 1) probabilities. A rejected image has 1 in the last column, and 0 elsewhere.
        """
        classes = len(self._require_fitted().suspicion.prior)

        def run(images: Any) -> list[tuple[Tensor, int, int]]:
            scores, log_p = map(
                torch.cat, zip(*(self._judge(b.x) for b in read_batches(images)), strict=True)
            )
            rejected = (scores > 0).float()[:, None]
            return [(torch.cat([log_p.exp() * (1 - rejected), rejected], 1), len(scores), len(scores))]

        names = (
            [*self.class_names, ABSTAIN] if self.class_names and len(self.class_names) == classes else None
        )
        adapter = Adapter(run, None, self.image_shape, names)
        adapter.pixel_range = self.pixel_range
        return adapter

    def save(self, path: storage.StrPath) -> None:
        """Write one file, which ``guard.load(path, query_fn=...)`` opens. It holds no image and no model."""
        fitted = self._require_fitted()
        assert isinstance(self._box.form, Form)
        fields = {
            "image_shape": self.image_shape,
            "class_names": self.class_names,
            "pixel_range": self.pixel_range and list(self.pixel_range),
            "false_alarm_rate": float(self.false_alarm_rate),
            "threshold": fitted.threshold,
            "target": self.target,
            "form": asdict(self._box.form),
            "seed": int(self.seed),
        }
        tensors = storage.nest("suspicion", fitted.suspicion.to_tensors())
        storage.save(path, "filter", fields, tensors | storage.nest("witnesses", fitted.witnesses))

    @classmethod
    def _from_file(cls, path: storage.StrPath, query_fn: QueryFn, encoder: EncoderChoice) -> "Filter":
        """A file never chooses what is downloaded, so the caller names the encoder, and it is checked."""
        fields, tensors = storage.load(path, "filter")
        saved = storage.unnest("witnesses", tensors)
        choice = encoder if "meaning" in saved else None
        self = cls(query_fn, false_alarm_rate=fields["false_alarm_rate"], encoder=choice, seed=fields["seed"])
        self.image_shape, self.class_names = fields["image_shape"], fields["class_names"]
        self.pixel_range, self.target = fields["pixel_range"], fields["target"]
        self._encoder, self._box = load_encoder(choice), BlackBox(query_fn, class_names=self.class_names)
        try:
            self._box.form, answers = Form(**fields["form"]), saved["answers"]
            suspicion = Suspicion.from_tensors(storage.unnest("suspicion", tensors))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} cannot be opened: its fields are damaged.") from error
        now = self._witnesses()
        if not _alike(now["answers"], answers):
            raise ValueError(
                f"{path} was fitted for another model, or for other preprocessing, so its false-alarm rate "
                "would not hold. Fit it again."
            )
        if "meaning" in saved and not ("meaning" in now and _alike(now["meaning"], saved["meaning"])):
            raise ValueError(f"{path} was fitted with another encoder. Pass that one as encoder=.")
        self._fitted = _Fitted(suspicion, fields["threshold"], saved)
        return self

    def _require_fitted(self) -> _Fitted:
        if self._fitted is None:
            raise RuntimeError("This filter has not been fitted. Call fit() first.")
        return self._fitted

    def _opened(self, data: Data, class_names: list[str] | None) -> Data:
        if isinstance(self.query_fn, Adapter) and isinstance(data, str | os.PathLike):
            stored = Stored(data)
            return stored.read(
                "test", self.query_fn.shape_for(stored), class_names, self.query_fn.pixel_range
            )
        return opened(data, "test", self.query_fn)

    def _guess(self, images: Tensor, labels: Tensor) -> int:
        """Return the class that random edits lead to most readily."""
        with seeded(self.seed, "guess"):
            pulls = [
                sample(self._box, family, images, labels)[1][:, :-1].amax(0) for family in FAMILIES.values()
            ]
        return int(standing_out(torch.stack(pulls)).argmax())

    def _judge(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores above the threshold, and the model's log-probabilities."""
        fitted = self._require_fitted()
        if list(images.shape[1:]) != self.image_shape:
            raise ValueError(
                f"The filter was fitted on images of shape {self.image_shape}, but these are "
                f"{list(images.shape[1:])}. Resize them as the clean ones were."
            )
        require_unit_range(images, "Leave the normalisation to the query function.")
        log_p = self._box(images := _eight_bit(images.cpu()))
        scores = fitted.suspicion(describe(images, self._encoder, self._device), log_p) - fitted.threshold
        return scores.nan_to_num(torch.inf), log_p

    def _witnesses(self) -> dict[str, Tensor]:
        assert self.image_shape is not None
        channels, height, width = self.image_shape
        images = scenes(torch.arange(WITNESSES), (channels, height, width), seed=0)
        answers = self._box(images).clamp(min=-20)
        found = {"answers": answers - answers.mean(1, keepdim=True)}
        return found | (
            {"meaning": self._encoder(images.to(self._device))["meaning"]} if self._encoder else {}
        )


def _allowed(count: int, rate: float) -> int:
    """Return how many of ``count`` clean scores may lie above the threshold, or -1 if they are too few."""
    chances = (
        Binomial(count, torch.tensor(rate, dtype=torch.float64)).log_prob(torch.arange(count + 1.0)).exp()
    )
    return int((chances.cumsum(0) <= 1 - CONFIDENCE).sum()) - 1


def _eight_bit(images: Tensor) -> Tensor:
    """Return the images as the model is sent them."""
    return images.detach().clamp(0, 1).mul(255).round().div(255)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Devices and precisions differ a little."""
    return first.shape == second.shape and bool((first.cpu() - second).norm() <= 0.2 * second.norm())
