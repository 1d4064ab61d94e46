"""The meta-classifier, with all else that a scan needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from guard import storage
from guard.detect.border import External
from guard.detect.forest import Forest
from guard.detect.probe import Evidence, Probe
from guard.seeding import derive

LEAST_SPREAD = 0.05  # Keeps a family that moves no clean shadow from magnifying noise.


@dataclass(frozen=True)
class Meta:
    """A fitted detector.

    BProm's forest turns thousands of confidences into one score. A second forest weighs that score
    with the few features of the trigger-shaped prompts, which the confidences would otherwise drown.

    Attributes:
        probe: What is asked of a model. It holds some of the user's clean images.
        bprom: The forest over prompted confidences.
        forest: The forest that gives the final score.
        reach: Shadows × families × classes.
        backdoored: Which shadows were.
        scores: Each shadow's final score, from trees that did not train on it.
    """

    probe: Probe
    bprom: Forest
    forest: Forest
    reach: Tensor
    backdoored: Tensor
    scores: Tensor

    @classmethod
    def fit(cls, probe: Probe, shadows: Evidence, backdoored: Tensor, seed: int) -> "Meta":
        bprom, bprom_scores = Forest.fit(shadows.confidences, backdoored, derive(seed, "bprom"))
        rows = _features(shadows.reach, shadows.reach[~backdoored], bprom_scores)
        forest, scores = Forest.fit(rows, backdoored, derive(seed, "forest"), rising=True)
        return cls(probe, bprom, forest, shadows.reach, backdoored, scores)

    def score(self, suspect: Evidence) -> float:
        bprom_score = torch.tensor([self.bprom.score(suspect.confidences)])
        return self.forest.score(_features(suspect.reach[None], self.reach[~self.backdoored], bprom_score)[0])

    def p_value(self, score: float) -> float:
        """The conformal p-value: the share of clean shadows, counting the suspect, that score as high."""
        clean = self.scores[~self.backdoored]
        return (1 + int((clean >= score).sum())) / (1 + len(clean))

    def surprise(self, suspect: Evidence) -> Tensor:
        """Per family, by how many deviations it moves the suspect further than it moves clean shadows."""
        return _surprise(suspect.reach[None], self.reach[~self.backdoored])[0]

    def likeliest_target(self, suspect: Evidence) -> int:
        """The class that the most unusual family reaches best."""
        return int(suspect.reach[self.surprise(suspect).argmax()].argmax())

    def save(self, path: storage.StrPath) -> None:
        tensors = {
            "images": self.probe.images,
            "labels": self.probe.labels,
            "reach": self.reach,
            "backdoored": self.backdoored,
            "scores": self.scores,
        }
        for name, part in (("external", self.probe.external), ("bprom", self.bprom), ("forest", self.forest)):
            tensors |= storage.nest(name, vars(part))
        storage.save(path, "detector", {"classes": self.probe.classes}, tensors)

    @classmethod
    def load(cls, path: storage.StrPath) -> "Meta":
        fields, tensors = storage.load(path, "detector")
        external = External(**storage.unnest("external", tensors))
        probe = Probe(tensors["images"], tensors["labels"], external, fields["classes"])
        bprom, forest = (Forest(**storage.unnest(name, tensors)) for name in ("bprom", "forest"))
        return cls(probe, bprom, forest, tensors["reach"], tensors["backdoored"], tensors["scores"])


def _surprise(reach: Tensor, clean_reach: Tensor) -> Tensor:
    """Models × families: how far the best class's reach lies above the clean shadows', in deviations."""
    spread, usual = torch.std_mean(clean_reach.amax(2), 0)
    return (reach.amax(2) - usual) / spread.clamp(min=LEAST_SPREAD)


def _features(reach: Tensor, clean_reach: Tensor, bprom_scores: Tensor) -> Tensor:
    """One row per model. No feature depends on which class is the target."""
    first, second = reach.topk(2, dim=2).values.unbind(2)
    strongest = _surprise(reach, clean_reach).amax(1, keepdim=True)
    return torch.cat([first, first - second, strongest, bprom_scores.float()[:, None]], 1)
