"""The arguments of the command that mends a model."""

import argparse
from pathlib import Path

from guard.cli.arguments.auditor import add_reading
from guard.cli.arguments.engineer import add_encoder
from guard.cli.arguments.shared import DATA, PARTS, add_classes, add_output, add_training, at_least


def repair(command: argparse.ArgumentParser) -> None:
    """Train a backdoor out of a model with a few hundred trusted images, and scan the result.

    The exit code is that scan's: 0 no backdoor found, 1 backdoored, 2 error, 3 inconclusive. The model itself
    is never changed.
    """
    add = command.add_argument
    text = "a timm or transformers folder, hf://OWNER/NAME, a .keras file, or a model saved by guard"
    add("model", metavar="MODEL", help=text)
    add("data", metavar="CLEAN_DATA", help=DATA)
    add("--trigger", type=Path, metavar="FILE", help="the trigger.guard that guard scan wrote for this model")
    add("--part", choices=PARTS, default="test", help="which part to use (default: test, or else val)")
    add("--epochs", type=at_least(1), default=7, metavar="N", help="of about 2,000 images each (default: 7)")
    add("--budget", type=at_least(0), metavar="N", help="the most images that the scan afterwards may send")
    add_reading(command)
    add_encoder(command)
    add_classes(command)
    add_training(command)
    add_output(command, "the folder for the repaired model and its scan", required=True)
