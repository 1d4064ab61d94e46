"""Score how likely an image is to carry a trigger, from three kinds of sign.

It looks edited, it does not look like the class that the model gave it, and the model is very sure.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard import storage
from guard.remedy.features import PIXEL_VIEWS, Affine, Features, folds, ridge, whitening
from guard.remedy.search import margins

# The views that each regression reads. Without an encoder, only those of pixels are fitted.
EDITED = {"edited": ("meaning", "style", "peaks", "spectrum", "colours"), "edited_pixels": PIXEL_VIEWS}
CLASSES = {"class": ("meaning", "style"), "class_pixels": PIXEL_VIEWS}
PENALTY, WHITENING_PENALTY = 0.3, 0.05
STRONGEST = 12.0  # The most that one sign counts. A clean image's 95th percentile is 3.


@dataclass(frozen=True)
class Suspicion:
    """The fitted score.

    Attributes:
        maps: A whitening of each view, and the regressions.
        usual: Each sign's median and 95th percentile on clean images.
        prior: What is added for each class that the model may answer.
    """

    maps: dict[str, Affine]
    usual: dict[str, Tensor]
    prior: Tensor

    @classmethod
    def fit(
        cls, clean: Features, edited: Features, labels: Tensor, log_p: Tensor, prior: Tensor
    ) -> tuple["Suspicion", Tensor]:
        """Also returns each clean image's score under maps that were fitted without it and its edit."""
        targets = F.one_hot(labels, len(prior)).float()
        parts = []
        for held in folds(len(labels)):
            maps = _maps(_rows(clean, ~held), _rows(edited, ~held), targets[~held])
            parts.append(_signs(maps, _rows(clean, held), log_p[held]))
        signs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        usual = {name: values.quantile(torch.tensor([0.5, 0.95])) for name, values in signs.items()}
        fitted = cls(_maps(clean, edited, targets), usual, prior)
        return fitted, fitted._combined(signs, log_p)

    def __call__(self, features: Features, log_p: Tensor) -> Tensor:
        return self._combined(_signs(self.maps, features, log_p), log_p)

    def _combined(self, signs: dict[str, Tensor], log_p: Tensor) -> Tensor:
        strengths = {
            name: F.softplus(3 * (signs[name] - middle) / (high - middle + 1e-3)).clamp(max=STRONGEST)
            for name, (middle, high) in self.usual.items()
        }
        sure = strengths.pop("sure")
        unlike = torch.stack([strengths.pop(name) for name in CLASSES if name in strengths]).mean(0)
        odd = torch.stack(list(strengths.values())).logsumexp(0)
        return (odd + strengths.get("edited", odd)) / 2 + unlike + sure + self.prior[log_p.argmax(1)]

    def to_tensors(self) -> dict[str, Tensor]:
        tensors = {"prior": self.prior} | storage.nest("usual", self.usual)
        for part in Affine._fields:
            tensors |= storage.nest(part, {name: getattr(each, part) for name, each in self.maps.items()})
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Suspicion":
        names = storage.unnest("matrix", tensors)
        maps = {name: Affine(*(tensors[f"{part}/{name}"] for part in Affine._fields)) for name in names}
        return cls(maps, storage.unnest("usual", tensors), tensors["prior"])


def _rows(features: Features, mask: Tensor) -> Features:
    return {name: values[mask] for name, values in features.items()}


def _inputs(features: Features) -> Features:
    """Return what each map reads. Meaning is not whitened, because unusual subjects are no trigger."""
    joined = {
        name: torch.cat([features[view] for view in views if view in features], 1)
        for name, views in (EDITED | CLASSES).items()
        if views[0] in features
    }
    return joined | {name: values for name, values in features.items() if name != "meaning"}


def _maps(clean: Features, edited: Features, targets: Tensor) -> dict[str, Affine]:
    maps, edited = {}, _inputs(edited)
    is_edited = torch.arange(2.0).repeat_interleave(len(targets))[:, None]
    for name, x in _inputs(clean).items():
        if name in EDITED | CLASSES:
            wanted = is_edited if name in EDITED else targets.repeat(2, 1)
            maps[name] = ridge(torch.cat([x, edited[name]]), wanted, PENALTY)
        else:
            maps[name] = whitening(x, WHITENING_PENALTY)
    return maps


def _signs(maps: dict[str, Affine], features: Features, log_p: Tensor) -> dict[str, Tensor]:
    answers = log_p.argmax(1, keepdim=True)
    signs = {"sure": margins(log_p).gather(1, answers)[:, 0]}
    for name, x in _inputs(features).items():
        values = maps[name](x)
        if name in CLASSES:
            signs[name] = -values.gather(1, answers)[:, 0]
        else:
            signs[name] = values[:, 0] if name in EDITED else (values.norm(dim=1) + 1e-6).log()
    return signs
