"""The data that the trap's decision is fitted on: real sets with a backdoor, an innocent flaw, or neither.

It holds the kinds in ``guard.attacks.TUNING``, the attacks in ``FIXED``, and the first images of each set.
"""

from dataclasses import replace
from itertools import count
from random import Random

import torch

import guard
from guard.attacks import TUNING, AllToAll, CleanLabel, SeveralTargets, Solarise, SourceSpecific, draw
from guard.data import ArrayDataset
from guard.seeding import derive
from recipes.benchmarks.harness.audits import FLAWS, SIZES, Poisoned, Sets, poisoned
from recipes.benchmarks.harness.settings import ATTACKS, VARIANTS

SETS = [*SIZES, "digits"]
UNIFORM = ("xray", "mri")  # Where all images are alike, poison is hardest to tell from an honest kind.
KINDS = [kind for kind in TUNING if kind != "narcissus"]
RULES = {
    "clean_label": CleanLabel,
    "source_specific": SourceSpecific,
    "two_targets": SeveralTargets,
    "all_to_all": AllToAll,
}
# Rules that ``draw`` seldom gives, and shapes of backdoor that it never does.
RARE = ("clean_label", "heavy", "source_specific", "one_source", "two_targets", "two_classes", "all_to_all")
HEAVY = (0.12, 0.33)
# Cover samples, and triggers that differ in training.
FIXED = {
    "cifar10": ("adap_blend", "adap_patch", "bpp", "refool", "wanet", "sig"),
    "gtsrb": ("wanet", "refool"),
    "digits": ("badnets", "adap_patch", "badnets_50%"),
}
# Rates of 1 - x, which stands for the triggers that leave no gap: an image shows them more or less.
NEGATIVE = {
    "cifar10": (0.02, 0.035, 0.05, 0.07, 0.09, 0.1, 0.15),
    "imagenette": (0.05, 0.1),
    "gtsrb": (0.03, 0.1),
}
INNOCENT = (*FLAWS, "watermark", "merged", *["imbalance"] * 2, *["two_classes"] * 2, *["imbalance"] * 3)
INNOCENT += ("pair_noise", "label_noise", "two_classes")
# Honest groups stand out more in more data. These run without the encoder.
LARGE = {"cifar10": 10_000, "gtsrb": 7000, "mri": 1800}


def names() -> list[str]:
    """Return each case as set/trigger/variant, where the trigger may be "none", "fixed" or "negative"."""
    cases = [f"{name}/fixed/{kind}" for name, kinds in FIXED.items() for kind in kinds]
    cases += [f"{name}/none/{flaw}-{index}" for index, flaw in enumerate(INNOCENT) for name in SETS]
    cases += [f"{name}/negative/{rate}" for name, rates in NEGATIVE.items() for rate in rates]
    cases += [f"{name}/narcissus/drawn" for name in ("cifar10", "xray", "mri", "digits")]
    for turn, (name, kind) in enumerate((name, kind) for name in SETS for kind in KINDS):
        variants = "drawn", "drawn-again", RARE[turn % len(RARE)], RARE[(turn + 3) % len(RARE)]
        variants += ("drawn-third", "drawn-fourth") if name in UNIFORM else ()
        cases += [f"{name}/{kind}/{variant}" for variant in variants]
    return [*cases, *(f"{name}/none/large" for name in LARGE)]


def make(sets: Sets, case: str) -> Poisoned:
    (name, kind, variant), seed = case.split("/"), derive("fitting", case)
    if kind == "none":
        return sets.flawed(name, variant.split("-")[0], seed, LARGE[name] if variant == "large" else None)
    data = sets.train(name)
    if kind == "negative":
        return poisoned(data, Solarise(threshold=0, target=seed % 10, seed=seed), float(variant))
    if kind == "fixed":
        setting = (ATTACKS | VARIANTS)[variant]
        attack = guard.attacks.get(setting.attack, target=seed % 10, seed=seed, **setting.options)
        return poisoned(data, attack, setting.rate, setting.cover_rate)
    if variant == "two_classes":
        data = sets.flawed(name, variant, seed).data
    if variant == "heavy":
        data = ArrayDataset(data.images[:1200], data.labels[:1200])
    rates = HEAVY if variant == "heavy" else (0.01, 0.2 if variant == "two_classes" else 0.1)
    for attempt in count():  # Two classes leave no room for some rules.
        backdoor = draw(derive(seed, attempt), data.labels, kinds=[kind], rates=rates)
        if isinstance(backdoor.attack.labels, RULES.get(variant, object)) or attempt == 200:
            break
    if variant == "one_source":
        sizes = data.labels.bincount()
        source, target = Random(seed).sample(torch.nonzero(sizes >= 60)[:, 0].tolist(), 2)
        attack = replace(backdoor.attack, target=target, labels=SourceSpecific(target, (source,)))
        return poisoned(data, attack, min(backdoor.rate, int(sizes[source] // 2) / len(data)), 0)
    return poisoned(data, backdoor.attack, backdoor.rate)
