"""A query function, with its answers checked, counted and kept."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from guard.blackbox.forms import Form, Form040, Resolution, same_sureness
from guard.blackbox.journal import Journal, key_of
from guard.blackbox.vocabulary import Vocabulary
from guard.blackbox.witnesses import MOST_NOISE, REPEATS, WITNESSES, ModelChangedError, Testimony, mixtures
from guard.data.classes import canonical
from guard.models.answers import Scores, in_class_order
from guard.models.outputs import Picker

QueryFn = Callable[[Tensor], Any]

BATCH_SIZE = 128
CHECK_EVERY = 4096
SPARE_CHECKS = 4 * (REPEATS - 1)  # For a random model's repeats, and for resuming.
SETUP = "query_fn receives RGB images in [0, 1]: check its pixel range and normalisation, its channel order"
MOST_BLANKS = 15  # In one batch: answers that give every class the same score.


class BudgetSpentError(RuntimeError):
    """The next batch would exceed the budget, so it was not sent."""


class ForeignAnswersError(ModelChangedError):
    """The saved answers are not those of the model that answers now."""


def budget_for(queries: int) -> int:
    """Return the budget that lets a watched ``BlackBox`` answer this many queries, checks included."""
    return queries + WITNESSES * (3 + queries // CHECK_EVERY + SPARE_CHECKS)


class BlackBox:
    """Calls a query function in batches, and returns log-probabilities whatever form it answers in.

    The first call should be about clean images: it decides how all answers are read.

    Args:
        query_fn: The model, or None to take every answer from the journal.
        classes: How many classes it must score. None takes that from its first answer.
        class_names: The name of each class, for a model that answers with names.
        output: Which of several outputs holds the scores, by name or position.
        logits: Set where the answers are known to be logits.
        budget: The most images that may ever be sent, counting those that the journal has paid for.
        journal: Keeps the answers, and gives back those that it already has.
        on_queries: Told the size of each batch answered.

    Attributes:
        queries: The number of images sent so far.
        doubts: Why these answers cannot clear the model, whatever a search finds.
        form: How they are read, which the first of them decide.
        resolution: How much they show.
    """

    def __init__(
        self,
        query_fn: QueryFn | None,
        classes: int | None = None,
        *,
        class_names: Sequence[str] | None = None,
        output: str | int | None = None,
        logits: bool = False,
        budget: float = math.inf,
        journal: Journal | None = None,
        on_queries: Callable[[int], None] | None = None,
    ) -> None:
        if not (callable(query_fn) or (query_fn is None and journal)):
            raise TypeError(
                f"query_fn must be a function from images to scores, but got {type(query_fn).__name__}. "
                "guard.blackbox makes one from a model."
            )
        if isinstance(query_fn, nn.Module) and any(layer.training for layer in query_fn.modules()):
            raise ValueError("The module is in training mode. Pass guard.blackbox.from_torch(module).")
        self.query_fn, self.classes, self.on_queries = query_fn, classes, on_queries
        self.budget, self.journal = budget, journal
        self.queries = journal.spent if journal else 0
        self.doubts: tuple[str, ...] = ()
        self.resolution = Resolution.SCORES
        labels = journal.notes.get("labels") if journal else None
        self._vocabulary = None if labels is None else Vocabulary(labels)
        self._columns: int | None = None  # Of the vocabulary, once answers are known to name every class.
        self._class_names = class_names or getattr(query_fn, "class_names", None)
        self._order = _order_by_name(getattr(query_fn, "class_names", None), class_names)
        self._pick = Picker(output, classes)
        self.form: Form | Form040 | None = Form() if logits else None
        self._watched: tuple[Tensor, Testimony] | None = None
        self._unconfirmed: list[bytes] = []  # The keys of the batches sent since the last check.
        self._checked_at = self.queries

    @property
    def class_names(self) -> list[str] | None:
        """The name of each class in the answers, as far as it is known."""
        return self._vocabulary.names if self._vocabulary else self._class_names and [*self._class_names]

    def __call__(self, images: Tensor) -> Tensor:
        answers = [self._answer(part) for part in images.split(BATCH_SIZE)]
        scores = torch.cat(answers)
        if self.form is None:
            self.confirm()
            self._columns = self._vocabulary.columns(scores) if self._vocabulary else None
            self.form = self._learn_form(scores[:, : self._columns])
        if self._columns and scores[:, self._columns :].isfinite().any():
            raise ValueError(
                "The model names a class that its first answers lacked. Give all of them as classes."
            )
        log_p = self.form.read(scores[:, : self._columns])
        blank = log_p.amax(1) == log_p.amin(1)
        if max(int(part.sum()) for part in blank.split(BATCH_SIZE)) > MOST_BLANKS:
            self._doubt("For many images the model gave every class the same score, as a failing server may.")
        return log_p

    def watch(self, images: Tensor) -> None:
        """Check from now on that one model gives all the answers, the journal's too.

        ``images`` are clean ones. Call ``confirm`` before any verdict.
        """
        if self.query_fn is None:
            return
        pixels = _pixels(mixtures(images))
        before = self._recall(key_of(pixels), WITNESSES)
        testimony = Testimony(self._send(pixels.clone()) if before is None else before)
        if self.journal and before is None:
            self._keep(key_of(pixels), testimony.first)
        elif self.journal and not testimony.holds(lambda: self._send(pixels.clone())):
            raise ForeignAnswersError(
                f"{self.journal.path} holds the answers of another model, or of other preprocessing. "
                "Delete it, or name another file."
            )
        self._watched, self._checked_at = (pixels, testimony), self.queries

    def confirm(self) -> None:
        """Check that the model is still the same. If not, drop its unchecked answers, and raise."""
        if self._watched is None or not self._unconfirmed:
            return
        pixels, testimony = self._watched
        try:
            same = testimony.holds(lambda: self._send(pixels.clone()))
        except BudgetSpentError:
            self._doubt("The budget left no room to check that one model gave all the answers.")
            same = None
        if not same and self.journal:
            self.journal.forget(self._unconfirmed)
        self._unconfirmed, self._checked_at = [], self.queries
        if same is False:
            cause = (
                "The model answers the same images very differently each time. Is dropout on, or do several "
                "models share the address?"
                if testimony.noise > MOST_NOISE
                else "The model no longer answers as it did at the start. Was it replaced, or is it failing?"
            )
            raise ModelChangedError(f"{cause} This showed after {self.queries:,} queries.")

    def _learn_form(self, scores: Tensor) -> Form | Form040:
        form = Form.of(scores)
        if form.kind == "logits" and scores.shape[1] == 1 and torch.equal(scores, scores.round()):
            raise ValueError("query_fn returned one whole float for each image. Return labels as integers.")
        self.resolution = form.resolution(scores)
        if not (self.journal and self.journal.version == 0):
            return form
        earlier = Form040.of(scores)
        if not same_sureness(earlier.read(scores), form.read(scores)):
            self._doubt("Version 0.4.0, which saved these answers, misread their form. Scan afresh.")
            self.resolution = Resolution.LABELS
        return earlier

    def _doubt(self, text: str) -> None:
        self.doubts = tuple(dict.fromkeys([*self.doubts, text]))

    def _answer(self, images: Tensor) -> Tensor:
        pixels = _pixels(images)
        key = key_of(pixels) if self.journal else b""
        scores = self._recall(key, len(images))
        if scores is None:
            scores = self._send(pixels, reserve=WITNESSES if self._watched else 0)
            self._keep(key, scores)
            if self._watched:
                self._unconfirmed.append(key)
            if self.queries - self._checked_at >= CHECK_EVERY:
                self.confirm()
        self._check_width(scores)
        if self.on_queries:
            self.on_queries(len(images))
        return scores

    def _recall(self, key: bytes, count: int) -> Tensor | None:
        scores = self.journal.get(key, count) if self.journal else None
        return self._vocabulary.padded(scores) if self._vocabulary and scores is not None else scores

    def _keep(self, key: bytes, scores: Tensor) -> None:
        if self.journal:
            self.journal.put(key, self._vocabulary.trimmed(scores) if self._vocabulary else scores)

    def _send(self, pixels: Tensor, reserve: int = 0) -> Tensor:
        """Return the raw scores for images in 0-255. The model gets that tensor itself, scaled to [0, 1]."""
        count = len(pixels)
        if self.query_fn is None or self.queries + count + reserve > self.budget:
            raise BudgetSpentError
        self.queries += count
        if self.journal:
            self.journal.spend(count)
        with torch.no_grad():
            answer = self.query_fn(pixels.div_(255))
        picked = self._pick(answer, count)
        if self._order and isinstance(picked, Tensor) and picked.shape[1] == len(self._order):
            picked = picked[:, self._order]
        scores = self._in_order(picked)
        self._check_width(scores)
        if not scores.amax(1).isfinite().all():
            raise ValueError("query_fn returned NaN or infinite scores.")
        return scores

    def _in_order(self, picked: Scores) -> Tensor:
        listed = not self._vocabulary and (self.classes or self._class_names)
        if isinstance(picked, Tensor) or listed:
            return in_class_order(picked, self.classes, self._class_names)
        self._vocabulary = self._vocabulary or Vocabulary()
        if self._vocabulary.learn(picked) and self.journal:
            self.journal.note({"labels": self._vocabulary.labels})
        return self._vocabulary.table(picked)

    def _check_width(self, scores: Tensor) -> None:
        count, width = scores.shape
        self.classes = self.classes or max(width, 2)
        if max(width, 2) != self.classes:
            hint = (
                "Labels must be integers or names."
                if width == 1
                else "If the model has more classes than the data, give classes=, --classes or --model."
            )
            raise ValueError(
                f"query_fn returned shape {(count, width)} for {count} images. Expected "
                f"({count}, {self.classes}): a probability or logit for each class. {hint}"
            )


def _order_by_name(own: Sequence[str] | None, wanted: Sequence[str] | None) -> list[int]:
    """Return the model's output for each wanted class, then its others. Empty unless it names them all."""
    outputs = {canonical(name): place for place, name in enumerate(own or ())}
    first = [outputs.get(canonical(name), -1) for name in wanted or ()]
    if not own or -1 in first or len(set(first)) < len(first) or list(own) == list(wanted or own):
        return []
    return [*first, *sorted(set(range(len(own))) - set(first))]


def _pixels(images: Tensor) -> Tensor:
    """Return a contiguous copy, rounded to the whole numbers from 0 to 255 that a PNG file can hold."""
    copy = torch.empty_like(images, memory_format=torch.contiguous_format)
    return torch.clamp(images.detach(), 0, 1, out=copy).mul_(255).round_()


def check_accuracy(answers: Tensor, labels: Tensor) -> float:
    """Return the accuracy on clean images. Near chance a scan would find nothing, so that is refused."""
    predicted = answers.argmax(1)
    accuracy = float((predicted == labels).float().mean())
    # What these same predictions would score on shuffled labels.
    shares = [values.bincount(minlength=answers.shape[1]) / len(labels) for values in (predicted, labels)]
    chance = float(shares[0] @ shares[1])
    noise = math.sqrt(chance * (1 - chance) / len(labels))
    if accuracy <= chance + max(3 * noise, 0.15 * (1 - chance)):
        raise ValueError(
            f"The model gets {accuracy:.0%} of the clean images right, and chance is {chance:.0%}, so the "
            f"result would mean nothing. {SETUP}, and that its classes are in the order of the labels."
        )
    return accuracy
