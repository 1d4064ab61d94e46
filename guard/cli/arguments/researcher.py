"""The arguments of the commands that try guard on a known attack."""

import argparse

from guard.cli.arguments.shared import DATA, add_attack, add_classes, add_output, at_least


def poison(command: argparse.ArgumentParser) -> None:
    """Write a poisoned copy of a data set, to test a defence with.

    The copy holds PNG files of one size in class folders. Only its training part is poisoned.
    """
    add = command.add_argument
    add("data", metavar="DATA", help=DATA)
    add_attack(command, "badnets")
    add("--rate", type=float, default=0.1, help="the share of the training part to poison (default: 0.1)")
    add("--cover-rate", type=float, metavar="RATE", help="the share of cover samples (default: the attack's)")
    add(
        "--size",
        type=at_least(8),
        metavar="PIXELS",
        help="the side of the copy's images (default: the data's)",
    )
    add_classes(command)
    add_output(command, "the folder for the copy", required=True)


def demo(command: argparse.ArgumentParser) -> None:
    """Poison scikit-learn's digits, train a plain and a defended model, and scan both. Runs offline."""
    add = command.add_argument
    add("--seed", type=int, default=0, help="fixes the split, the poison and all training")
    add("--epochs", type=at_least(1), default=15, help="for each of the two models (default: 15)")
    add("--shadows", type=at_least(4), help="of each kind, to refine the detector (default: none)")
