"""Every command's arguments. This module imports nothing heavy."""

import argparse
from collections.abc import Callable
from pathlib import Path

from guard import __version__

DATA = "class folders, a CSV manifest of paths and labels, an .npz file, or torchvision:NAME:FOLDER"
MODEL = "an .onnx file, a model saved by guard, or a URL that ends in /infer or :predict"
PARTS = ("train", "val", "test")


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but got {text}")
        return int(text)

    return whole_number


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="guard", description="Protect image classifiers from backdoors.")
    root.add_argument("--version", action="version", version=f"guard {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (defend, calibrate, scan, poison, evaluate, demo):
        summary, _, more = (add.__doc__ or "").partition("\n\n")
        command = commands.add_parser(add.__name__, help=summary, description=summary, epilog=more)
        add(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return root


def defend(command: argparse.ArgumentParser) -> None:
    """Train a classifier on untrusted images, and name the poisoned files.

    After an interruption, run the same command again to resume. The data is never changed.
    """
    add = command.add_argument
    add("data", metavar="DATA", help=DATA)
    add("--backbone", default="resnet18", metavar="NAME", help="any timm name (default: resnet18)")
    add(
        "--pretrained",
        action=argparse.BooleanOptionalAction,
        help="start from trained weights (default: only if NAME has a tag, as resnet18.a1_in1k does)",
    )
    add("--epochs", type=at_least(1), default=30, metavar="N", help="passes over the data (default: 30)")
    add("--batch-size", type=at_least(2), default=64, metavar="N", help="images per step (default: 64)")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the backbone's image side (default: to suit the data)",
    )
    add("--flip", action="store_true", help="also train on mirrored images; not for signs or text")
    add("--onnx", action="store_true", help="also export model.onnx; needs the export extra")
    _classes(command)
    _training(command)
    _output(command, "the folder for the model and the report", required=True)


def calibrate(command: argparse.ArgumentParser) -> None:
    """Fit a detector on a few hundred trusted images of the suspects' task.

    After an interruption, run the same command again to resume. The detector holds some of the images.
    """
    add = command.add_argument
    add("data", metavar="CLEAN_DATA", help=DATA)
    add("--part", choices=PARTS, help="which part to use (default: test, or else val, or else all there is)")
    add("--images", type=at_least(100), default=1000, metavar="N", help="the most to use (default: 1000)")
    add(
        "--size",
        type=at_least(12),
        metavar="PIXELS",
        help="the side that the suspects take (default: the data's)",
    )
    add("--grey", action="store_true", help="read image files with one channel, for suspects that take one")
    add("--external", metavar="DATA", help="labelled images of an unrelated task (default: drawn by guard)")
    add(
        "--shadows",
        type=at_least(4),
        default=20,
        metavar="N",
        help="of each kind (default: 20; 99 allow a 1%% rate)",
    )
    add(
        "--jobs",
        type=at_least(1),
        metavar="N",
        help="shadows to make at once (default: one per core, up to 8)",
    )
    _classes(command)
    _training(command)
    _output(command, "the file to write (default: detector.guard)", default="detector.guard", metavar="FILE")


def scan(command: argparse.ArgumentParser) -> None:
    """Tell from queries alone whether a model is backdoored.

    Exit codes: 0 no backdoor found, 1 backdoored, 2 error, 3 inconclusive.
    After an interruption, run the same command again: answers that were paid for are kept.
    """
    add = command.add_argument
    add("model", metavar="MODEL_OR_URL", help=f"{MODEL}; or an earlier scan's answers.db, to replay it")
    add(
        "--detector",
        type=Path,
        default="detector.guard",
        metavar="FILE",
        help="from guard calibrate (default: detector.guard)",
    )
    add(
        "--budget",
        type=at_least(0),
        default=100_000,
        metavar="N",
        help="the most images to send (default: 100000)",
    )
    add("--false-alarm-rate", type=float, metavar="RATE", help="of clean models (default: 0.05)")
    add("--seed", type=int, default=0, help="fixes the search (default: 0)")
    _black_box(command)
    _output(command, "the folder for the verdict and the report (default: guard-scan)", default="guard-scan")


def poison(command: argparse.ArgumentParser) -> None:
    """Write a poisoned copy of a data set, to test a defence with.

    The copy holds PNG files of one size in class folders. Only its training part is poisoned.
    """
    add = command.add_argument
    add("data", metavar="DATA", help=DATA)
    add("--attack", default="badnets", metavar="NAME", help="such as blend, sig or wanet (default: badnets)")
    add("--target", default="0", metavar="CLASS", help="its name or number (default: 0)")
    add("--rate", type=float, default=0.1, help="the share of the training part to poison (default: 0.1)")
    add("--cover-rate", type=float, metavar="RATE", help="the share of cover samples (default: the attack's)")
    add("--option", action="append", default=[], metavar="KEY=VALUE", help="for the attack, such as size=5")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the side of the copy's images (default: the data's)",
    )
    add("--seed", type=int, default=0, help="fixes the trigger and the samples (default: 0)")
    _classes(command)
    _output(command, "the folder for the copy", required=True)


def evaluate(command: argparse.ArgumentParser) -> None:
    """Measure a model's accuracy and, given an attack, how well its trigger works."""
    add = command.add_argument
    add("model", metavar="MODEL_OR_URL", help=MODEL)
    add("data", metavar="DATA", help=DATA)
    add("--part", choices=PARTS, default="test", help="which part to use (default: test, or else val)")
    add("--attack", type=Path, metavar="FILE", help="the attack.guard that guard poison wrote")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the side that the model takes, if guard did not train it",
    )
    _classes(command)
    _black_box(command)


def demo(command: argparse.ArgumentParser) -> None:
    """Poison scikit-learn's digits, train a plain and a defended model, and scan both. Runs offline."""
    add = command.add_argument
    add("--seed", type=int, default=0, help="fixes the split, the poison and all training")
    add("--epochs", type=at_least(1), default=15, help="for each of the two models (default: 15)")
    add("--shadows", type=at_least(4), default=20, help="of each kind, for the detector (default: 20)")


def _classes(command: argparse.ArgumentParser) -> None:
    text = "a text file with one class name per line, in the order of the outputs (default: sorted)"
    command.add_argument("--classes", type=Path, metavar="FILE", help=text)


def _training(command: argparse.ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="fixes all that is random (default: 0)")
    command.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def _output(command: argparse.ArgumentParser, text: str, metavar: str = "DIR", **options: object) -> None:
    command.add_argument("--out", type=Path, metavar=metavar, help=text, **options)  # type: ignore[arg-type]
    command.add_argument("--overwrite", action="store_true", help="replace an earlier run's output")


def _black_box(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what the model expects, beyond RGB pixels in [0, 1]").add_argument
    add("--bgr", action="store_true", help="blue first")
    add("--scale", type=float, default=1.0, help="multiply by this, such as 255; a uint8 input needs none")
    add("--mean", type=float, nargs="+", default=[0.0], help="then subtract this, per channel")
    add("--std", type=float, nargs="+", default=[1.0], help="then divide by this")
    add = command.add_argument_group("for a URL").add_argument
    add("--token-env", metavar="VARIABLE", help="the environment variable that holds a bearer token")
    add(
        "--header-env",
        action="append",
        default=[],
        metavar="HEADER=VARIABLE",
        help="any other header, likewise",
    )
    add("--layout", choices=("nchw", "nhwc"), help="if the server declares none")
    add("--batch-size", type=at_least(1), default=32, metavar="N", help="images per request (default: 32)")
    add("--timeout", type=float, default=60.0, metavar="SECONDS", help="per request (default: 60)")
