"""One training run of the joint objective, or of a rival, with its course."""

from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import guard
from guard.attacks import Attack
from guard.callbacks import LambdaCallback, LearningRateScheduler
from guard.data import ArrayDataset, crop_flip
from guard.defend import paper
from guard.models.decoy import build_decoy
from guard.seeding import digest
from guard.training import Model, pick_device
from recipes.benchmarks.harness.bench import Bench, Row, is_pretrained, record
from recipes.benchmarks.harness.settings import ATTACKS, INSET, PRECISION, PREPROCESS, Case

SEED = 2  # The constants were chosen on seed 100.
CASES = {name: ATTACKS[name] for name in ("badnets", "blend", "sig")}
CASES["badnets_inset"] = replace(ATTACKS["badnets"], options=INSET)
WATCHED = 1000  # Images of each kind, in the course of training.

# Each reading takes one part away from the one that ships.
READINGS: dict[str, dict[str, Any]] = {
    "paper": {},
    "no_cost_of_errors": {"WRONG": 0.0},
    "no_memory": {"MEMORY": 0.0},
    "no_stand_ins": {"MOST_WEIGHT": 1.0},
    "no_parting": {"PARTING": 0.0},
    "no_push": {"PUSH": 0.0},
    "plain_decoy": {},
}


@dataclass(frozen=True)
class Run:
    case: Case
    method: str
    backbone: str
    epochs: int


class Course:
    """Notes both branches' figures, and the decoy's weight on poisoned and on honest samples."""

    def __init__(
        self, model: guard.Defend, bench: Bench, attack: Attack, data: ArrayDataset, poison: Tensor
    ) -> None:
        self.model, self.attack, self.rows = model, attack, []
        self.test = bench.test.images[:WATCHED], bench.test.labels[:WATCHED]
        self.samples = {"poisoned": data.images[poison][:WATCHED], "honest": data.images[~poison][:WATCHED]}

    @torch.no_grad()
    def note(self, epoch: int, logs: Any) -> None:
        if epoch >= 10 and (epoch + 1) % 10:
            return
        device, row = pick_device(None), {"epoch": epoch + 1}
        branches = {"backbone": self.model, "decoy": self.model.decoy_logits}
        for name, branch in branches.items():
            on_device = partial(lambda each, x: each(x.to(device)), branch)
            result = guard.evaluate(on_device, self.test, attack=self.attack, batch_size=250)
            row |= {f"{name}_accuracy": result.accuracy, f"{name}_attack_success": result.attack_success}
        for name, images in self.samples.items():
            log_p = (branch(images.to(device) / 255).log_softmax(1) for branch in branches.values())
            row[f"{name}_weight"] = float(paper.entropy_weight(*log_p).mean())
        self.rows.append(row)


def fit(model: Model, data: ArrayDataset, run: Run, callbacks: list[Any], **options: Any) -> None:
    """A pretrained backbone gets guard's optimiser, and any other the paper's schedule, to scale."""
    batch_size = 64 if is_pretrained(run.backbone) else 128
    if not is_pretrained(run.backbone):
        model.compile(
            partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=1e-4, fused=True),
            precision=PRECISION,
        )
        callbacks = [*callbacks, LearningRateScheduler(lambda epoch: 0.1 * 0.1 ** (4 * epoch // run.epochs))]
    augment = partial(crop_flip, padding=data.images.shape[-1] // 8)
    model.fit(
        data,
        epochs=run.epochs,
        batch_size=batch_size,
        augment=augment,
        callbacks=callbacks,
        verbose=0,
        **options,
    )


def measure(options: Namespace, run: Run) -> Row:
    bench = Bench(options.data, options.cache)
    attack, data, poison = bench.poison(run.case, SEED)
    data = bench.oracle_data(attack, data, poison) if run.method == "oracle" else data
    key = f"joint-{run.method}-{run.backbone}-{run.epochs}-{digest(data.images, data.labels)}"
    path, network = bench.cache / f"{key}.guard", bench.backbone(run.backbone, SEED)

    def train() -> Row:
        course = None
        if run.method in READINGS:
            # Training ignores the audit, so that is spared its encoder.
            model: Model = guard.Defend(
                network, objective="paper", encoder=None, preprocess=PREPROCESS, seed=SEED
            )
            course = Course(model, bench, attack, data, poison)
            decoy = partial(build_decoy, sensitive=run.method != "plain_decoy")
            with (
                patch.dict(vars(paper), READINGS[run.method]),
                patch("guard.defend.defend.build_decoy", decoy),
            ):
                fit(model, data, run, [LambdaCallback(on_epoch_end=course.note)])
        else:
            kind = guard.Defend if run.method == "guided" else guard.Plain
            fit(model := kind(network, preprocess=PREPROCESS, seed=SEED), data, run, [])
        model.save(path)
        return {"course": course.rows} if course and run.method == "paper" else {}

    return bench.remember(key, train) | bench.measure(guard.load(path).backbone, attack)


def record_run(options: Namespace, name: str, run: Run) -> None:
    record(
        f"joint-{run.backbone.partition('.')[0]}-{run.epochs}", f"{name}/{run.method}", measure(options, run)
    )
