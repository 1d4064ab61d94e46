"""Options that several commands take."""

import argparse
from collections.abc import Callable
from pathlib import Path

DATA = "a folder of images, a CSV manifest, parquet or tar shards, an .npz file, or torchvision:NAME:FOLDER"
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


def add_attack(command: argparse.ArgumentParser, default: str | None = None) -> None:
    add = command.add_argument_group("the attack").add_argument
    text = "a name such as blend or wanet, your own module:Class, or a saved attack.guard"
    add("--attack", default=default, metavar="ATTACK", help=f"{text} (default: {default or 'none'})")
    add("--target", metavar="CLASS", help="its name or number (default: 0)")
    text = "such as CleanLabel, 'AllToAll(shift=2)' or your own module:Class (default: the attack's)"
    add("--labels", metavar="RULE", help=text)
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="such as size=5 or image=FILE")
    add("--seed", type=int, help="fixes the trigger and the samples (default: 0)")
    text = "your own attack or rule, which a saved attack needs"
    add("--import", dest="own", action="append", default=[], metavar="MODULE:CLASS", help=text)


def add_training(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="fixes all that is random (default: 0)")
    command.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_output(command: argparse.ArgumentParser, text: str, metavar: str = "DIR", **options: object) -> None:
    command.add_argument("--out", type=Path, metavar=metavar, help=text, **options)  # type: ignore[arg-type]
    command.add_argument("--overwrite", action="store_true", help="replace an earlier run's output")
