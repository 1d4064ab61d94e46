"""The arguments of the commands that question someone else's model."""

import argparse
from pathlib import Path

from guard.cli.arguments.shared import (
    DATA,
    PARTS,
    add_attack,
    add_classes,
    add_output,
    add_training,
    at_least,
)
from guard.defaults import METHODS

MODEL = (
    "an .onnx, .keras or .tflite file, a timm or transformers folder, hf://OWNER/NAME on the Hugging Face "
    "Hub, a model saved by guard, or a server's URL"
)


def calibrate(command: argparse.ArgumentParser) -> None:
    """Refine the detector for one task, on a few hundred trusted, labelled images. A scan works without.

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
    add("--model", help="a suspect, other than a URL, to take the image shape and the class names from")
    add("--grey", action="store_true", help="read image files with one channel, for suspects that take one")
    add("--external", metavar="DATA", help="labelled images of an unrelated task (default: drawn by guard)")
    add("--method", choices=METHODS, default="guard", help="BProm's are for research (default: guard)")
    add("--backbone", metavar="NAME", help="for BProm, the suspects' timm name (default: resnet18_small)")
    add(
        "--shadows",
        type=at_least(4),
        default=20,
        metavar="N",
        help="of each kind (default: 20)",
    )
    add(
        "--jobs",
        type=at_least(1),
        metavar="N",
        help="shadows to make at once (default: one per core, up to 8)",
    )
    add_classes(command)
    add_training(command)
    add_output(
        command, "the file to write (default: detector.guard)", default="detector.guard", metavar="FILE"
    )


def scan(command: argparse.ArgumentParser) -> None:
    """Tell from queries alone whether a model is backdoored.

    Exit codes: 0 no backdoor found, 1 backdoored, 2 error, 3 inconclusive.
    After an interruption, run the same command again: answers that were paid for are kept.
    They are kept too if you repeat a finished scan with a larger --budget.
    """
    add = command.add_argument
    add("model", metavar="MODEL_OR_URL", help=f"{MODEL}; or an earlier scan's answers.db, to replay it")
    add("--images", metavar="FOLDER", help="50 or more images of the model's task, which need no labels")
    add(
        "--size",
        type=at_least(12),
        metavar="PIXELS",
        help="the side to read them at, if the model does not say",
    )
    add("--grey", action="store_true", help="read them with one channel, likewise")
    add(
        "--detector",
        type=Path,
        metavar="FILE",
        help="from guard calibrate (without --images: detector.guard)",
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
    add_classes(command)
    add_black_box(command)
    add_output(
        command, "the folder for the verdict and the report (default: guard-scan)", default="guard-scan"
    )


def evaluate(command: argparse.ArgumentParser) -> None:
    """Measure a model's accuracy and, given an attack, how well its trigger works."""
    add = command.add_argument
    add("model", metavar="MODEL_OR_URL", help=MODEL)
    add("data", metavar="DATA", help=DATA)
    add("--part", choices=PARTS, default="test", help="which part to use (default: test, or else val)")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the side that the model takes, if it does not say",
    )
    add_attack(command)
    add_classes(command)
    add_black_box(command)


def add_reading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group(
        "what the model expects, beyond RGB pixels in [0, 1]",
        "Any of these replaces the normalisation that a folder or a TFLite file records.",
    ).add_argument
    add("--bgr", action="store_true", help="blue first")
    add("--scale", type=float, default=1.0, help="multiply by this, such as 255; a uint8 input needs none")
    add("--mean", type=float, nargs="+", default=[0.0], help="then subtract this, per channel")
    add("--std", type=float, nargs="+", default=[1.0], help="then divide by this")
    command.add_argument(
        "--output", metavar="NAME", help="which of the model's outputs holds the scores, if that is unclear"
    )


def add_black_box(command: argparse.ArgumentParser) -> None:
    add_reading(command)
    add = command.add_argument_group("for a URL").add_argument
    add("--token-env", metavar="VARIABLE", help="the environment variable that holds a bearer token")
    add(
        "--header-env",
        action="append",
        default=[],
        metavar="HEADER=VARIABLE",
        help="any other header, likewise",
    )
    add(
        "--upload",
        metavar="HOW",
        help="send PNG files: body, json (Hugging Face's, with every score), or a form field's name",
    )
    add("--layout", choices=("nchw", "nhwc"), help="if the server declares none")
    add("--batch-size", type=at_least(1), default=32, metavar="N", help="images per request (default: 32)")
    add("--timeout", type=float, default=60.0, metavar="SECONDS", help="for a whole request (default: 60)")
