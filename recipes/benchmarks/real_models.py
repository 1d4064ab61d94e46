"""Scan models of real size, and other people's, each in a process of its own, for its time and memory."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

import guard
from guard.blackbox import QueryFn, from_onnx
from guard.data.portions import in_portions
from recipes.benchmarks.forms import FORMS
from recipes.benchmarks.harness.auditor import Auditor, parse, row_of, truth_of
from recipes.benchmarks.harness.bench import Row, record
from recipes.benchmarks.harness.contenders import peak_mib
from recipes.benchmarks.harness.population import HALF, Recipe

Case = tuple[QueryFn, Any, Row]  # A model, the images to scan it with, and its truth.

# Each file's task and, if it is backdoored, its target.
OUTSIDE = {
    "clean_resnet20": ("cifar10", None),
    "backdoored_badnet": ("cifar10", [1]),
    "clean_cifar_cnn": ("cifar10", None),
    "clean_mnist_cnn": ("mnist", None),
}
VITS = {"vit_sticker": "sticker", "vit_tone_curve": "tone_curve", "vit_clean": None}


def outside(name: str, auditor: Auditor, options: Any) -> Case:
    task, targets = OUTSIDE[name]
    images = auditor.population.images(task, "test")[0]
    return from_onnx(options.onnx / f"{name}.onnx"), images, {"targets": targets} if targets else {}


def top_1(name: str, auditor: Auditor, options: Any) -> Case:
    """The same, answering with only its best label and that label's probability."""
    query_fn, images, truth = outside(name.removesuffix("_top_1"), auditor, options)
    return lambda x: FORMS["top 1"](torch.as_tensor(query_fn(x))), images, truth


def vit(name: str, auditor: Auditor, options: Any) -> Case:
    """The three differ in nothing but their poison."""
    recipe = Recipe("imagenette128", "pretrained_vit", seed=1, kind=VITS[name], crop=True, flip=True)
    suspect = auditor.population.suspect(name, recipe)
    return suspect.model, auditor.population.images(recipe.task, "test")[0], truth_of(suspect)


def resnet18(name: str, auditor: Auditor, options: Any) -> Case:
    """As published, with its 1,000 classes, at 224 pixels."""
    network = timm.create_model("resnet18.a1_in1k", True).eval().to(memory_format=torch.channels_last)
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def logits(images: Tensor) -> Tensor:
        return network(((images - mean) / std).contiguous(memory_format=torch.channels_last))

    def query_fn(images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=HALF):
            return in_portions(logits, images, 8 * 3 * 224**2).float()

    query_fn.input_shape = (3, 224, 224)
    return query_fn, options.photos, {}


CASES: dict[str, Callable[[str, Auditor, Any], Case]] = (
    dict.fromkeys(OUTSIDE, outside)
    | {"clean_resnet20_top_1": top_1}
    | dict.fromkeys(VITS, vit)
    | {"resnet18.a1_in1k": resnet18}
)


def measure(name: str, auditor: Auditor, options: Any) -> Row:
    """The answers are kept, so time and memory are those of the first scan."""
    query_fn, images, truth = CASES[name](name, auditor, options)
    answers, before, start = auditor.cache / f"{name}.answers", peak_mib(), time.process_time()
    verdict = guard.Detect().scan(query_fn, images=images, answers=answers, verbose=0)
    cost = {"cpu_minutes": (time.process_time() - start) / 60, "added_mib": peak_mib() - before}
    return truth | row_of(verdict) | auditor.remember(f"{name}-cost", lambda: cost, any_classifier=True)


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--onnx", type=Path, required=True, help="the folder of other people's models")
    parser.add_argument(
        "--photos", type=Path, required=True, help="a folder of Imagenette's validation images"
    )


def main() -> None:
    options, auditor = parse(__doc__, add)
    for name in options.only or CASES:
        if name in VITS:
            vit(name, auditor, options)  # Its training must not count as the scan's peak.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            record("real_models", name, process.submit(measure, name, auditor, options).result())


if __name__ == "__main__":
    main()
