"""The ``guard`` command: arguments in, exit codes out."""

import argparse
from collections.abc import Sequence

from guard import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="guard", description="Protect image classifiers from backdoors.")
    parser.add_argument("--version", action="version", version=f"guard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "Poison scikit-learn's digits, train a plain and a defended model, and scan both. Runs offline."
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--seed", type=int, default=0, help="fixes the split, the poison and all training")
    demo.add_argument("--epochs", type=int, default=15, help="for each of the two models (default: 15)")
    demo.add_argument("--shadows", type=int, default=20, help="of each kind, for the detector (default: 20)")
    options = parser.parse_args(arguments)
    if options.epochs < 1 or options.shadows < 4:
        demo.error("--epochs must be at least 1, and --shadows at least 4")

    from guard.cli.demo import run  # Imports torch, which --help should not wait for.

    try:
        run(options.seed, options.epochs, options.shadows)
    except KeyboardInterrupt:
        return 130
    return 0
