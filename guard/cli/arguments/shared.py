"""Options that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path

DATA = "a folder of labelled images, a CSV manifest, an .npz file, or torchvision:NAME:FOLDER"
PARTS = ("train", "val", "test")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but got {text}")
        return int(text)

    return whole_number


def add_classes(command: argparse.ArgumentParser) -> None:
    text = "a text file with one class name per line, in the order of the outputs (default: sorted)"
    command.add_argument("--classes", type=Path, metavar="FILE", help=text)


def add_training(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="fixes all that is random (default: 0)")
    command.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_output(command: argparse.ArgumentParser, text: str, metavar: str = "DIR", **options: object) -> None:
    command.add_argument("--out", type=Path, metavar=metavar, help=text, **options)  # type: ignore[arg-type]
    command.add_argument("--overwrite", action="store_true", help="replace an earlier run's output")
