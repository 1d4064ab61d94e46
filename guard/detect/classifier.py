"""The meta-classifier: a logistic regression over findings, of which any one can make a model backdoored.

``python -m recipes.benchmarks.fitting.classifier`` fits the one that ships, in classifier.json.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from guard.blackbox.forms import Resolution
from guard.detect.evidence import Evidence
from guard.detect.features import SIGNS, Reading

RIDGE = 1.0  # On a family's offset, and twice this on the weight of a standardised feature.
FOLDS = 10
SOFTNESS = 0.3  # Of the maximum over a model's findings.
# The maximum teaches only a model's best finding. So each that takes 95% of the images to a true target also
# counts on its own, at this weight over the root of their number.
SURE_HITS, SURE_WEIGHT = 3.0, 0.5
EXCLUDED = -1e4  # The score of a finding that must not count.
EVERY = "every"  # The offset that all families share.


@dataclass(frozen=True)
class Case:
    """A model whose truth is known.

    Attributes:
        features: Findings × ``SIGNS``.
        families: Each finding's.
        backdoored: The truth.
        telling: The findings that may account for it: all, or those at the backdoor's target.
    """

    features: Tensor
    families: list[str]
    backdoored: bool
    telling: Tensor

    @classmethod
    def of(cls, evidence: Evidence, resolution: Resolution, targets: Sequence[int] | None) -> "Case":
        """``targets`` are None for a clean model, and empty for a backdoor that has no set target."""
        aimed = torch.tensor(
            [each.target is None or each.target in (targets or ()) for each in evidence.findings]
        )
        telling = aimed if targets is not None and aimed.any() else torch.ones_like(aimed)
        families = [finding.family for finding in evidence.findings]
        return cls(Reading(evidence, resolution).table(), families, targets is not None, telling)


@dataclass(frozen=True)
class Classifier:
    """Scores the findings of answers of one resolution. All scores here are log-odds.

    Attributes:
        means: Each feature's, by name. It stands in for a feature that was not measured.
        weights: Each feature's.
        offsets: Each family's, and one for ``EVERY``.
        clean: The clean models' scores after a whole scan, each from a fit that did not see that model.
        backdoored: The backdoored models'.
    """

    means: dict[str, float]
    weights: dict[str, float]
    offsets: dict[str, float]
    clean: tuple[float, ...] = ()
    backdoored: tuple[float, ...] = ()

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

    def scores(self, features: Tensor, families: Sequence[str]) -> Tensor:
        """Return each finding's score. ``overall`` makes the model's of them."""
        offsets = [self.offsets.get(EVERY, 0) + self.offsets.get(key, 0) for key in families]
        return self._centred(features) @ _vector(self.weights) + features.new_tensor(offsets)

    def _centred(self, features: Tensor) -> Tensor:
        return (features - _vector(self.means)).nan_to_num()

    def _tested(self, cases: Sequence[Case], weights: bool) -> "Classifier":
        """Fit further to these cases, and score each by a fit to the other folds."""
        folds = [at // 2 % FOLDS for at in range(len(cases))]  # Neighbours are of each kind.
        fits = {
            fold: self._improved(
                [case for case, own in zip(cases, folds, strict=True) if own != fold], weights
            )
            for fold in set(folds)
        }
        held: dict[bool, list[float]] = {False: [], True: []}
        for case, fold in zip(cases, folds, strict=True):
            held[case.backdoored].append(float(overall(fits[fold].scores(case.features, case.families))))
        scores = Classifier({}, {}, {}, tuple(held[False]), tuple(held[True]))
        return self._improved(cases, weights).refined(scores)

    def _improved(self, cases: Sequence[Case], weights: bool) -> "Classifier":
        """Change the offsets, and perhaps the weights, to fit these cases under a ridge penalty."""
        from scipy.optimize import minimize

        keys = sorted({key for case in cases for key in case.families})
        scales = self._centred(torch.cat([case.features for case in cases])).std(0).clamp(min=0.05) * 2**0.5
        shared = 10 if weights else 1  # The first fit's bias is nearly free.

        def inputs(case: Case) -> Tensor:
            which = F.one_hot(torch.tensor([keys.index(key) for key in case.families]), len(keys))
            return F.pad(
                torch.cat([weights * self._centred(case.features) / scales, which], 1), [0, 1], value=shared
            )

        rows = pad_sequence([inputs(case) for case in cases], batch_first=True)
        starts = [self.scores(case.features, case.families).where(case.telling, EXCLUDED) for case in cases]
        start = pad_sequence(starts, batch_first=True, padding_value=EXCLUDED)
        truth = rows.new_tensor([case.backdoored for case in cases])

        hits = [(case.features[:, [*SIGNS].index("hits")] > SURE_HITS) & case.telling for case in cases]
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
        moved = self.refined(Classifier({}, {}, offsets | {EVERY: shared * float(change[-1])}))
        return replace(moved, weights=dict(zip(SIGNS, new, strict=True)))


def overall(scores: Tensor) -> Tensor:
    """Return a model's score: a soft maximum of its findings', which no further finding lowers."""
    return (scores / SOFTNESS).logsumexp(-1) * SOFTNESS


def _vector(values: dict[str, float]) -> Tensor:
    return torch.tensor([values[name] for name in SIGNS], dtype=torch.double)


def from_fields(fields: dict[str, Any]) -> dict[Resolution, Classifier]:
    """Read a classifier for each resolution, as ``to_fields`` wrote them."""

    def read(each: dict[str, Any]) -> Classifier:
        tables = (
            {str(k): float(v) for k, v in each[name].items()} for name in ("means", "weights", "offsets")
        )
        return Classifier(*tables, *(tuple(map(float, each[name])) for name in ("clean", "backdoored")))  # type: ignore[arg-type]

    return {resolution: read(fields[resolution.name.lower()]) for resolution in Resolution}


def to_fields(classifiers: dict[Resolution, Classifier]) -> dict[str, Any]:
    names = "means", "weights", "offsets", "clean", "backdoored"
    return {
        key.name.lower(): {name: getattr(each, name) for name in names} for key, each in classifiers.items()
    }


@cache
def shipped() -> dict[Resolution, Classifier]:
    """Return the classifiers that were fitted on the population in zoo/."""
    return from_fields(json.loads(files("guard.detect").joinpath("classifier.json").read_bytes()))
