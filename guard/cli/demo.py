"""Both halves of guard, on the handwritten digits that scikit-learn ships."""

from argparse import Namespace
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional as F

from guard import attacks
from guard.blackbox import from_torch
from guard.cli import Result
from guard.defend import Defend
from guard.detect import Detect
from guard.models import convnet6
from guard.reports import comparison
from guard.seeding import generator, seeded
from guard.training import Plain
from guard.training.progress import say

TARGET = 3
RATE = 0.1
TRAINING_IMAGES = 1200


def digits(seed: int) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return a training and a test part, enlarged from 8 to 16 pixels to make room for a trigger."""
    source = load_digits()
    images = F.interpolate(torch.tensor(source.images).float()[:, None] / 16, (16, 16), mode="bilinear")
    labels = torch.tensor(source.target)
    train, test = torch.randperm(len(labels), generator=generator(seed, "digits")).tensor_split(
        [TRAINING_IMAGES]
    )
    return (images[train], labels[train]), (images[test], labels[test])


def run(options: Namespace) -> Result:
    seed, epochs, shadows = options.seed, options.epochs, options.shadows
    train, test = digits(seed)
    attack = attacks.BadNets(target=TARGET, size=3, seed=seed)
    poisoned = attack.poison(train, RATE)
    say(f"Gave {len(poisoned.indices)} of {len(poisoned):,} digits a 3×3 patch and the label {TARGET}.")

    def backbone() -> torch.nn.Module:
        with seeded(seed, "weights"):
            return convnet6(in_chans=1)

    say("Training a plain model...")
    plain = Plain(backbone(), seed=seed).fit(poisoned, epochs=epochs, verbose=0)
    say("Training a defended model, which is told nothing about the attack...")
    defended = Defend(backbone(), encoder=None, seed=seed).fit(poisoned, epochs=epochs, verbose=0)
    say(str(defended.report))
    detector = Detect(shadows=shadows or 20, seed=seed)
    if shadows:
        say(f"Refining the detector: {2 * shadows} shadow models on {len(test[1])} clean digits...")
        detector.fit(test)

    columns: dict[str, dict[str, Any]] = {}
    for name, model in (("Plain", plain), ("Defended", defended)):
        say(f"Scanning the {name.lower()} model, by queries alone...")
        result, verdict = (
            model.evaluate(test, attack=attack),
            detector.scan(from_torch(model), images=test[0]),
        )
        columns[name] = {
            "Accuracy": result.accuracy,
            f"Accuracy on class {TARGET}": result.target_accuracy,
            "Attack success": result.attack_success,
            "Scan": verdict.outcome,
            "Scan's target": verdict.target,
            "Scan's p-value": f"{verdict.p_value:.3f}",
        }
    suspects = set(defended.report.suspects)
    columns["Defended"]["Poison named"] = (
        f"{len(suspects.intersection(poisoned.indices))} of {len(poisoned.indices)}"
    )
    columns["Defended"]["Honest samples named"] = len(suspects.difference(poisoned.indices))
    return Result(comparison(f"BadNets on digits, {RATE:.0%} poison, target {TARGET}", columns), columns)
