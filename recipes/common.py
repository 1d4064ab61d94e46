"""What the recipes share: their options, the papers' schedule, and the table at the end."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset, Subset

import guard
import guard.models
from guard.attacks.poisoned import PoisonedDataset
from guard.reports import comparison
from guard.training import Model

Settings = Mapping[str, Any]

# The decoy paper trains for 200 epochs with SGD. BProm has ten shadows of each kind, and STL-10.
PAPERS = {"epochs": 200, "batch_size": 128, "sgd": True, "target": 0, "shadows": 10}
PAPERS |= {"external": "torchvision:STL10:data"}

# Crops often cut off BadNets's corner patch, so a quick run would end before it implants.
INSET = {"pattern": "random", "size": 4, "position": (23, 23)}


def parse(about: str | None, usual: Settings, quick: Settings, paper: Settings, **cases: Settings) -> Any:
    """Read the command line. ``--quick``, ``--paper`` and each case change defaults; other options win.

    A case is a flag, with its own "usual", "quick" and "paper" changes.
    """
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    scale = parser.add_mutually_exclusive_group()
    scale.add_argument("--quick", action="store_true", help="minutes on a laptop")
    scale.add_argument("--paper", action="store_true", help="the papers' architectures, rates and schedules")
    for name in cases:
        parser.add_argument(f"--{name}", action="store_true", help="fine-tune that pretrained network")
    published = "also train by the decoy paper's joint objective, and scan by BProm alone"
    parser.add_argument("--published", action="store_true", help=published)
    parser.add_argument("--data", type=Path, required="data" not in usual)
    parser.add_argument("--images", type=int, help="train on no more than this many")
    parser.add_argument("--size", type=int, default=32, help="the side that image files are stretched to")
    parser.add_argument("--backbone", default="convnet6", help="any timm model that takes such images")
    parser.add_argument(
        "--attack", default="badnets", choices=sorted(set(guard.attacks.names()) - {"custom"})
    )
    parser.add_argument("--pattern", help="the attack's pattern, such as BadNets's white or line")
    parser.add_argument("--target", type=int, default=3)
    parser.add_argument("--rate", type=float, default=0.1, help="the share of all training images to poison")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--shadows", type=int, default=20)
    parser.add_argument("--external", help="unrelated images for the detector; by default it draws some")
    parser.add_argument("--budget", type=int, default=100_000, help="the most queries for each scan")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the shadows for another run")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(sgd=False, patch={}, **usual)

    asked = parser.parse_args()
    scale_name = "quick" if asked.quick else "paper" if asked.paper else "usual"
    parser.set_defaults(**{"quick": quick, "paper": {**PAPERS, **paper}}.get(scale_name, {}))
    for name, case in cases.items():
        if getattr(asked, name):
            parser.set_defaults(**{**case["usual"], **case.get(scale_name, {})})
    return parser.parse_args()


def attack_of(options: Any) -> guard.attacks.Attack:
    settings = dict(options.patch) if options.attack == "badnets" else {}
    settings |= {"pattern": options.pattern} if options.pattern else {}
    return guard.attacks.get(options.attack, target=options.target, seed=options.seed, **settings)


def some(data: Any, count: int | None) -> Dataset[Any]:
    """Return a fixed random subset, since folders come sorted by class."""
    return Subset(
        data, torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:count].tolist()
    )


def kinds(options: Any, **settings: Any) -> dict[str, Callable[..., Model]]:
    """Return each way of training to compare, by its column's name. ``settings`` go to the defences."""
    defend = partial(guard.Defend, **settings)
    joint = {"Joint": partial(defend, objective="paper")} if options.published else {}
    return {"Plain": guard.Plain, "Defended": defend, **joint}


def scans(models: Mapping[str, Model], test: Any, classes: int, options: Any) -> dict[str, dict[str, Any]]:
    """Return each detector's verdict on each model. An auditor has a few clean images, and only queries."""
    bprom = {"BProm": {"method": "bprom", "backbone": options.backbone}} if options.published else {}
    verdicts = {}
    for title, method in {"Scan": {}, **bprom}.items():
        detector = guard.Detect(shadows=options.shadows, seed=options.seed, **method)
        detector.fit(some(test, 1000), options.external, classes=classes, cache=options.cache)
        verdicts[title] = {
            name: detector.scan(model, budget=options.budget) for name, model in models.items()
        }
    return verdicts


def train(model: Model, data: Any, augment: Any, options: Any) -> Model:
    """Fit with guard's own optimiser, or with the paper's: SGD at 0.1, cut tenfold after each quarter."""
    callbacks = []
    if options.sgd:
        model.compile(partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4))
        cuts = guard.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 0.1 ** (4 * epoch // options.epochs))
        callbacks.append(cuts)
    return model.fit(
        data, epochs=options.epochs, batch_size=options.batch_size, augment=augment, callbacks=callbacks
    )


def table(
    title: str,
    poisoned: PoisonedDataset,
    report: Any,
    results: Mapping[str, Any],
    verdicts: Mapping[str, Any],
) -> str:
    columns = {
        name: {
            "Accuracy": result.accuracy,
            "Target class's accuracy": result.target_accuracy,
            "Attack success": result.attack_success,
            "Recovery": result.recovery,
            **{title: each[name].outcome for title, each in verdicts.items()},
            "Scan's target": verdicts["Scan"][name].target,
        }
        for name, result in results.items()
    }
    suspects, poison = set(report.suspects), set(poisoned.indices)
    columns["Defended"]["Poison named"] = f"{len(suspects & poison)} of {len(poison)}"
    columns["Defended"]["Honest samples named"] = len(suspects - poison)
    return comparison(title, columns)
