"""The meta-classifier: a logistic regression over findings, of which any one can make a model backdoored.

``python -m recipes.benchmarks.fitting.classifier`` fits the one that ships, in classifier.json.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from guard.blackbox.forms import Resolution
from guard.detect.features import SIGNS, Reading

RIDGE = 2.0  # On a family's offset, and twice this on the weight of a standardised feature.
FOLDS = 10
SOFTNESS = 0.3  # Of the maximum over a model's findings.
# The maximum teaches only a model's best finding. So each that takes 95% of the images to a true target also
# counts on its own, at this weight over the root of their number.
SURE_HITS, SURE_WEIGHT = 3.0, 0.5
LEAST_SPREAD = 0.3  # It is added to that of clean models' hits.
BAR = 0.85  # The quantile at which the clean models of each sort of task are lined up.
HITS, UNUSUAL = [*SIGNS].index("hits"), [*SIGNS].index("unusual")
SCATTERS = [*SIGNS].index("scatters")
EXCLUDED = -1e4  # The score of a finding that must not count.
EVERY = "every"  # The offset that all families share.
TABLES, LISTS = ("means", "weights", "offsets", "usual_hits", "spreads", "bars"), ("clean", "backdoored")


@dataclass(frozen=True)
class Case:
    """A model's findings, and its truth if that is known.

    Attributes:
        features: Findings × ``SIGNS``.
        families: Each finding's.
        task: The sort of task, as in ``Reading``.
        backdoored: The truth.
        telling: The findings that may account for it: all, or those at the backdoor's target.
    """

    features: Tensor
    families: list[str]
    task: str
    backdoored: bool
    telling: Tensor

    @classmethod
    def of(cls, reading: Reading, targets: Sequence[int] | None = None) -> "Case":
        """``targets`` are None for a clean model, and empty for a backdoor that has no set target."""
        findings = reading.evidence.findings
        aimed = torch.tensor([each.target is None or each.target in (targets or ()) for each in findings])
        telling = aimed if targets is not None and aimed.any() else torch.ones_like(aimed)
        families = [finding.family for finding in findings]
        return cls(reading.table(), families, reading.task, targets is not None, telling)

    @property
    def sorts(self) -> list[str]:
        """For each finding, the name of those that it is compared with."""
        pairs = zip(self.families, self.features[:, SCATTERS].tolist(), strict=True)
        return [f"{self.task}/{'scatter' if scatters else family}" for family, scatters in pairs]


@dataclass(frozen=True)
class Classifier:
    """Scores the findings of answers of one resolution. All scores here are log-odds.

    Attributes:
        means: Each feature's, by name. It stands in for a feature that was not measured.
        weights: Each feature's.
        offsets: Each family's, and one for ``EVERY``.
        clean: The clean models' scores after a whole scan, each from a fit that did not see that model, and
            less the bar of its task.
        backdoored: The backdoored models' scores, as they are.
        usual_hits: The mean of clean models' hits, for each of a case's ``sorts``.
        spreads: Their standard deviation.
        bars: How high clean models score, for each sort of task.
    """

    means: dict[str, float]
    weights: dict[str, float]
    offsets: dict[str, float]
    clean: tuple[float, ...] = ()
    backdoored: tuple[float, ...] = ()
    usual_hits: dict[str, float] = field(default_factory=dict)
    spreads: dict[str, float] = field(default_factory=dict)
    bars: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, cases: Sequence[Case]) -> "Classifier":
        """Fit to a population."""
        means = torch.cat([case.features for case in cases]).nanmean(0).nan_to_num().tolist()
        return cls(dict(zip(SIGNS, means, strict=True)), dict.fromkeys(SIGNS, 0.0), {})._tested(cases, True)

    def refinement(self, shadows: Sequence[Case]) -> "Classifier":
        """Return what one task's shadows add to this classifier: offsets, and their own scores."""
        refined = self._tested(shadows, False)
        offsets = {key: value - self.offsets.get(key, 0) for key, value in refined.offsets.items()}
        return Classifier(
            {}, {}, offsets, refined.clean[len(self.clean) :], refined.backdoored[len(self.backdoored) :]
        )

    def refined(self, by: "Classifier") -> "Classifier":
        """Return this classifier with a ``refinement`` added."""
        offsets = {
            key: self.offsets.get(key, 0) + by.offsets.get(key, 0) for key in self.offsets | by.offsets
        }
        return replace(
            self, offsets=offsets, clean=self.clean + by.clean, backdoored=self.backdoored + by.backdoored
        )

    def scores(self, case: Case) -> Tensor:
        """Return each finding's score. ``overall`` makes the model's of them."""
        offsets = [self.offsets.get(EVERY, 0) + self.offsets.get(key, 0) for key in case.families]
        return self._centred(case) @ _vector(self.weights) + case.features.new_tensor(offsets)

    def clean_scores(self, task: str) -> tuple[float, ...]:
        """Return the clean models' scores, as they would be had all been of this sort of task."""
        return tuple(score + self.bars.get(task, 0) for score in self.clean)

    def _centred(self, case: Case) -> Tensor:
        usual, spreads = (
            case.features.new_tensor([table.get(sort, torch.nan) for sort in case.sorts])
            for table in (self.usual_hits, self.spreads)
        )
        centred = case.features - _vector(self.means)
        centred[:, UNUSUAL] = (case.features[:, HITS] - usual) / (spreads + LEAST_SPREAD)
        return centred.nan_to_num()

    def _accustomed(self, cases: Sequence[Case]) -> "Classifier":
        """Learn how far each family moves the clean models of each sort of task."""
        hits: dict[str, list[float]] = defaultdict(list)
        for case in (case for case in cases if not case.backdoored):
            for sort, value in zip(case.sorts, case.features[:, HITS].tolist(), strict=True):
                hits[sort].append(value)
        known = {sort: values for sort, values in sorted(hits.items()) if len(values) > 1}
        usual, spreads = ({key: float(of(each)) for key, each in known.items()} for of in (np.mean, np.std))
        return replace(self, usual_hits=usual, spreads=spreads)

    def _tested(self, cases: Sequence[Case], weights: bool) -> "Classifier":
        """Fit further to these cases, and score each by a fit to the other folds."""
        folds = [at // 2 % FOLDS for at in range(len(cases))]  # Neighbours are of each kind.
        fits = {
            fold: self._improved(
                [case for case, own in zip(cases, folds, strict=True) if own != fold], weights
            )
            for fold in set(folds)
        }
        held = [
            (case, float(overall(fits[fold].scores(case)))) for case, fold in zip(cases, folds, strict=True)
        ]
        clean = [(case.task, score) for case, score in held if not case.backdoored]
        bars = self.bars or {
            task: float(np.quantile([score for own, score in clean if own == task], BAR))
            for task in sorted(dict(clean))
        }
        lined_up = tuple(score - bars.get(task, 0) for task, score in clean)
        scores = Classifier({}, {}, {}, lined_up, tuple(score for case, score in held if case.backdoored))
        return replace(self._improved(cases, weights).refined(scores), bars=bars)

    def _improved(self, cases: Sequence[Case], weights: bool) -> "Classifier":
        """Change the offsets, and perhaps the weights, to fit these cases under a ridge penalty."""
        from scipy.optimize import minimize

        known = self._accustomed(cases) if weights else self
        keys = sorted({key for case in cases for key in case.families})
        scales = torch.cat([known._centred(case) for case in cases]).std(0).clamp(min=0.05) * 2**0.5
        shared = 10 if weights else 1  # The first fit's bias is nearly free.

        def inputs(case: Case) -> Tensor:
            which = F.one_hot(torch.tensor([keys.index(key) for key in case.families]), len(keys))
            return F.pad(torch.cat([weights * known._centred(case) / scales, which], 1), [0, 1], value=shared)

        rows = pad_sequence([inputs(case) for case in cases], batch_first=True)
        starts = [known.scores(case).where(case.telling, EXCLUDED) for case in cases]
        start = pad_sequence(starts, batch_first=True, padding_value=EXCLUDED)
        truth = rows.new_tensor([case.backdoored for case in cases])

        hits = [(case.features[:, HITS] > SURE_HITS) & case.telling for case in cases]
        sure = pad_sequence(hits, batch_first=True) * truth[:, None]
        sure = SURE_WEIGHT * sure / sure.sum(1, keepdim=True).clamp(min=1).sqrt()

        @torch.enable_grad()
        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            change = torch.tensor(values, requires_grad=True)
            scores = start + rows @ change
            misfit = F.binary_cross_entropy_with_logits(overall(scores), truth, reduction="sum")
            total = misfit + (sure * F.softplus(-scores)).sum() + RIDGE * change @ change / 2
            return float(total.detach()), torch.autograd.grad(total, change)[0].numpy()

        signs = [*SIGNS.values(), *[0] * (len(keys) + 1)]
        bounds = [(0 if sign > 0 else None, 0 if sign < 0 else None) for sign in signs]
        change = torch.from_numpy(minimize(loss, np.zeros(len(signs)), jac=True, bounds=bounds).x)
        new = (_vector(self.weights) + change[: len(SIGNS)] / scales).tolist()
        offsets = dict(zip(keys, change[len(SIGNS) : -1].tolist(), strict=True))
        moved = known.refined(Classifier({}, {}, offsets | {EVERY: shared * float(change[-1])}))
        return replace(moved, weights=dict(zip(SIGNS, new, strict=True)))


def overall(scores: Tensor) -> Tensor:
    """Return a model's score: a soft maximum of its findings', which no further finding lowers."""
    return (scores / SOFTNESS).logsumexp(-1) * SOFTNESS


def _vector(values: dict[str, float]) -> Tensor:
    return torch.tensor([values[name] for name in SIGNS], dtype=torch.double)


def from_fields(fields: dict[str, Any]) -> dict[Resolution, Classifier]:
    """Read a classifier for each resolution, as ``to_fields`` wrote them."""

    def read(each: dict[str, Any]) -> Classifier:
        tables = {name: {str(key): float(value) for key, value in each[name].items()} for name in TABLES}
        return Classifier(**tables, **{name: tuple(map(float, each[name])) for name in LISTS})  # type: ignore[arg-type]

    return {resolution: read(fields[resolution.name.lower()]) for resolution in Resolution}


def to_fields(classifiers: dict[Resolution, Classifier]) -> dict[str, Any]:
    return {
        key.name.lower(): {name: getattr(each, name) for name in (*TABLES, *LISTS)}
        for key, each in classifiers.items()
    }


@cache
def shipped() -> dict[Resolution, Classifier]:
    """Return the classifiers that were fitted on the population in zoo/."""
    return from_fields(json.loads(files("guard.detect").joinpath("classifier.json").read_bytes()))
