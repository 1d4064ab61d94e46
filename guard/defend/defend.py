"""The model that users train."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from guard import storage
from guard.data import Data, Feed, Preprocess, Survey
from guard.defaults import DEFAULT_ENCODER
from guard.defend.alpha import Alpha
from guard.defend.guided import GuidedStep
from guard.defend.paper import PaperStep
from guard.defend.purification import find_purifier
from guard.defend.second_line import SecondLine
from guard.defend.withholding import without
from guard.models.decoy import ConvDecoy, build_decoy
from guard.models.encoder import EncoderChoice, check_encoder
from guard.seeding import digest, seeded
from guard.training import Model, classification_step
from guard.training.plan import Plan, Setting
from guard.training.progress import say
from guard.trap.audit import context_for, examine
from guard.trap.context import Context
from guard.trap.findings import DOUBTFUL, POISONED
from guard.trap.identity import Identity
from guard.trap.report import Report
from guard.trap.trap import new_decoy
from guard.version import __version__

OBJECTIVES = ("guided", "paper")
MOST_WEIGHT = 4.0


class Defend(Model):
    """Train a classifier on untrusted data. A decoy absorbs any backdoor, and is then dropped.

    Args:
        backbone: Any module that maps N×C×H×W images to N×K logits. It is trained in place.
        objective: "guided" traps and confirms the poison first; where there is none, it is plain
            training. "paper" is a reconstruction of the decoy paper's joint training, for research:
            both branches train together, with no help from the search.
        alpha: The weight of the decoupling losses, or a function from the epoch to it.
        encoder: A pretrained network that the search consults, as in ``guard.audit``.
        preprocess: Resizing and normalisation that the model does for itself, and is saved with.
        output: Which of the backbone's outputs holds the logits, by name or position, if that is unclear.
        seed: Fixes the decoy, shuffling, augmentation and dropout.
        device: Where to train. By default CUDA or MPS, if present. The backbone returns to where it was.

    Example::

        model = guard.Defend(timm.create_model("resnet18", num_classes=10)).fit(loader)
        print(model.report)
        logits = model(images)
    """

    def __init__(
        self,
        backbone: nn.Module,
        *,
        objective: str = "guided",
        alpha: float | Alpha = 1.0,
        encoder: EncoderChoice = DEFAULT_ENCODER,
        preprocess: Preprocess | None = None,
        output: str | int | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__(backbone, preprocess=preprocess, output=output, seed=seed, device=device)
        if objective not in OBJECTIVES:
            raise ValueError(f"objective must be one of {OBJECTIVES}, but got {objective!r}.")
        if not (callable(alpha) or 0 <= alpha < torch.inf):
            raise ValueError(f"alpha must be at least 0, or a function of the epoch, but got {alpha!r}.")
        check_encoder(encoder)
        self._encoder = (encoder,)  # Wrapped, so that a module does not become part of this one.
        self.objective = objective
        self.alpha = alpha
        self._report: Report | None = None
        self._given: Report | None = None
        self._joint: PaperStep | None = None
        self._second: SecondLine | None = None

    def fit(self, data: Data, *, report: Report | None = None, **options: Any) -> Self:
        """Search the data, train the backbone in place around any poison, and return this model in eval mode.

        Args:
            data: A DataLoader, a Dataset, arrays ``(x, y)``, or a path that ``guard.data.read`` takes.
            report: What ``guard.audit`` found in the same data, which spares the search. The data may be
                augmented and normalised in another way. A report of other data is refused.
            options: ``epochs``, ``batch_size``, ``validation_data``, ``augment``, ``class_weight``,
                ``callbacks`` and ``verbose``, as in ``guard.Plain.fit``.
        """
        if not isinstance(report, Report | None):
            raise TypeError(f"report must come from guard.audit or guard.load, but got {report!r}.")
        self._given = report
        try:
            return super().fit(data, **options)
        finally:
            self._report = self._second.report if self._second else self._report
            self._joint = self._second = None

    def decoy_logits(self, images: Tensor) -> Tensor:
        """Return the decoy's logits, so that a callback can follow both branches of ``objective="paper"``."""
        if self._joint is None:
            raise RuntimeError("There is a decoy branch only while fit() runs with objective='paper'.")
        return self._joint.decoy_logits(self._joint.decoy.features(self._prepare(images)))

    @property
    def report(self) -> Report:
        """What was found in the data of the last ``fit``."""
        if self._report is None:
            raise RuntimeError("There is no report yet. Call fit() first.")
        return self._second.report if self._second else self._report

    def _alpha_at(self, epoch: float) -> float:
        return self.alpha(epoch) if callable(self.alpha) else self.alpha

    def _plan(self, setting: Setting) -> Plan:
        found, runner = setting.found, setting.runner
        context = context_for(found, runner.device, self.seed, setting.verbose, setting.ranks)
        criterion = setting.criterion(found.labels)
        plan = Plan(classification_step(runner, criterion))
        if self.objective == "paper":
            if setting.soft or not criterion.is_plain:
                raise ValueError(
                    "objective='paper' has a loss of its own, and takes no other, no class_weight, and no "
                    "soft or mixed labels. Use objective='guided'."
                )
            decoy = build_decoy(runner.anatomy, self._prepare(found.examples)).to(runner.device)
            self._joint = plan.step = step = PaperStep(runner, decoy, len(found.labels), self._alpha_at)
            plan.companions, plan.memory = [decoy], step.memory
        self._report = report = self._report_on(setting, context)
        # A second search of augmented data may differ a little, which must not prevent resuming.
        checksums = report.identity and report.identity.checksums
        plan.identity = digest(
            checksums, self._given and torch.from_numpy(report.kept), sorted(report.decisions)
        )
        if setting.verbose:
            say(str(report))
        elif report.inconclusive and setting.ranks.leads:
            warnings.warn(str(report), stacklevel=4)
        plan.trusted = partial(_untriggered, report, found, context)
        if (withheld := torch.from_numpy(report.withheld)).any():
            plan.feed, labels = without(setting.feed, withheld), found.labels.masked_fill(withheld, -1)
            setting = replace(setting, feed=plan.feed, found=replace(found, labels=labels))
            if self.objective == "guided":
                plan.step = classification_step(runner, setting.criterion(labels))
        if (
            self.objective == "guided"
            and ((setting.found.labels >= 0) & ~torch.from_numpy(report.kept)).any()
        ):
            plan.feed, guided = self._guide(setting, report, context)
            plan.step, plan.memory, plan.trapped = guided, guided.memory, guided.trapped
            plan.after_epoch = self._second = SecondLine(guided, report, setting.feed, setting.found, context)
        return plan

    def _report_on(self, setting: Setting, context: Context) -> Report:
        """Return the report that was given, or that an interrupted run left, or else search."""
        feed, found, ranks, path = setting.feed, setting.found, setting.ranks, setting.backup
        if self._given:
            if why := self._given.mismatch(found.labels, Identity.of(feed, found, ranks)):
                raise ValueError(
                    f"The report is not of this data: {why}. Audit this very data, or leave report= out."
                )
            return self._given
        run = digest(self.seed, found.examples.shape[1:], __version__, *map(str, self._encoder))
        saved = ranks.share(lambda: storage.load(path, "search") if path and path.exists() else None)
        if saved and saved[0]["run"] == run:
            report = Report._from_parts(*saved)
            if not report.mismatch(found.labels, Identity.of(feed, found, ranks)):
                return report
        report = self._audit(setting, context)
        if path and ranks.leads:
            fields, tensors = report._to_parts()
            storage.save(path, "search", fields | {"run": run}, tensors)
        return report

    def _audit(self, setting: Setting, context: Context) -> Report:
        return examine(setting.feed, setting.found, context, *self._encoder)

    def _guide(self, setting: Setting, report: Report, context: Context) -> tuple[Feed, GuidedStep]:
        """Purify the rightly labelled poison that comes clean, and leave the rest to the decoy."""
        feed, labels, runner = setting.feed, setting.found.labels, setting.runner
        beliefs, trapped = _decoy_beliefs(report), torch.from_numpy(report.status == POISONED)
        weights, purifiers = torch.ones(runner.anatomy.classes), []
        for target in report.clean_label_targets:
            members = labels == target
            with seeded(self.seed, "purification", target):
                decoy = _decoy_for(target, report, setting.found)
                purifier = find_purifier(decoy, feed, labels, trapped, target, context)
            if purifier:
                purifiers.append(purifier)
                beliefs[members & (trapped | torch.from_numpy(report.kept))] = 0
            else:  # The rest of the class stands in for what the decoy took.
                weights[target] = (
                    (members.sum() / (members & ~trapped).sum()).nan_to_num(1).clamp(max=MOST_WEIGHT)
                )
        mislabelled = sorted(set(report.targets) - set(report.clean_label_targets))
        criterion = setting.criterion(labels[beliefs <= 0.5])
        step = GuidedStep(runner, beliefs, mislabelled, weights, self._alpha_at, criterion)
        return replace(feed, edits=(*feed.edits, *purifiers)), step

    def _saved_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        report, tensors = self.report._to_parts()
        alpha = None if callable(self.alpha) else float(self.alpha)
        offline = {"offline": self._encoder == (None,)}  # A file never chooses what is downloaded.
        fields = {"defence": {"objective": self.objective, "alpha": alpha, **offline}, "report": report}
        return fields, storage.nest("report", tensors)

    def _restore(self, fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super()._restore(fields, tensors)
        self.objective, alpha = fields["defence"]["objective"], fields["defence"]["alpha"]
        self.alpha = self.alpha if alpha is None else alpha
        self._encoder = (None if fields["defence"].get("offline") else DEFAULT_ENCODER,)
        self._report = Report._from_parts(fields["report"], storage.unnest("report", tensors))


def _untriggered(report: Report, training: Survey, context: Context, feed: Feed, found: Survey) -> Tensor:
    """Return the validation samples that show no trigger, though the search saw another normalisation."""
    if report.identity and report.identity.rescaling(training.examples):
        feed = feed.mapped(report.identity.rescaling(found.examples))
    return report.untriggered(feed, found.labels, context)


def _decoy_for(target: int, report: Report, found: Survey) -> ConvDecoy:
    """Return the decoy that learned a target's trigger, or a new one if it saw pixels of another scale."""
    alike = report.identity and not report.identity.rescaling(found.examples)
    known = [screen.decoy for screen in report.screens if alike and target in screen.margins]
    return known[0] if known else new_decoy(found)


def _decoy_beliefs(report: Report) -> Tensor:
    """Return the decoy's probability that each sample carries a trigger.

    The report's decisions say which side of one half it lies on, and its scores say how far.
    """
    scores, status, kept = report.scores, report.status, report.kept
    near_poison = np.isin(report.labels, report.targets) & (status != DOUBTFUL)
    left_out = np.where(status == POISONED, np.maximum(scores, 0.501), 1)
    beliefs = np.where(kept, np.minimum(scores, 0.5) * near_poison, left_out)
    beliefs[[*report.decisions]] = [not keep for keep in report.decisions.values()]  # A person is sure.
    return torch.from_numpy(np.where(np.isnan(scores), scores, beliefs)).float()
