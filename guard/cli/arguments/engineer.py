"""The arguments of the commands that work on untrusted data."""

import argparse
from pathlib import Path

from guard.cli.arguments.shared import DATA, add_classes, add_output, add_training, at_least
from guard.defaults import DEFAULT_ENCODER


def audit(command: argparse.ArgumentParser) -> None:
    """Find the poisoned files among untrusted images, with no training.

    It exits with 0 for no backdoor found, 1 for poisoned, 2 for an error and 3 for inconclusive. The data is
    never changed.
    """
    add = command.add_argument
    add("data", metavar="DATA", help=DATA)
    add("--copy-to", type=Path, metavar="DIR", help="a new folder, for a copy of the data without the poison")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="shrink larger files to this short side (default: 224)",
    )
    _add_review(command)
    add_encoder(command)
    add_classes(command)
    add_training(command)
    add_output(command, "the folder for the report and the lists of files", required=True)


def defend(command: argparse.ArgumentParser) -> None:
    """Train a classifier on untrusted images, and name the poisoned files.

    After an interruption, run the same command again to resume. The data is never changed.
    """
    add = command.add_argument
    add("data", metavar="DATA", help=DATA)
    text = "a timm name, a hub name such as microsoft/resnet-50, or a model's folder (default: resnet18)"
    add("--backbone", default="resnet18", metavar="NAME", help=text)
    add(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        help="start from trained weights (default: unless NAME is a timm name with no tag, as resnet18 is)",
    )
    add("--epochs", type=at_least(1), default=30, metavar="N", help="passes over the data (default: 30)")
    add("--batch-size", type=at_least(2), default=64, metavar="N", help="images per step (default: 64)")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the backbone's image side (default: to suit the data)",
    )
    _add_review(command)
    add("--flip", action="store_true", help="also train on mirrored images; not for signs or text")
    add("--onnx", action="store_true", help="also export model.onnx; needs the export extra")
    add_encoder(command)
    add_classes(command)
    add_training(command)
    add_output(command, "the folder for the model and the report", required=True)


def _add_review(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--report", type=Path, metavar="FILE", help="the report.guard of an audit of DATA; skips its search")
    add(
        "--decisions",
        type=Path,
        metavar="CSV",
        help="samples to keep or drop: the file that report.html saves, or an edited suspects.csv",
    )


def add_encoder(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--encoder",
        type=lambda name: None if name.lower() == "none" else name,
        default=DEFAULT_ENCODER,
        metavar="NAME",
        help="a pretrained timm model for a second opinion on labels, or none (default: DINOv2 small)",
    )
