"""Every command's arguments. This package imports nothing heavy."""

import argparse

from guard.cli.arguments.auditor import calibrate, evaluate, scan
from guard.cli.arguments.engineer import audit, defend
from guard.cli.arguments.remedy import repair
from guard.cli.arguments.researcher import demo, poison
from guard.version import __version__


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="guard", description="Protect image classifiers from backdoors.")
    root.add_argument("--version", action="version", version=f"guard {__version__}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (audit, defend, calibrate, scan, repair, poison, evaluate, demo):
        summary, _, more = (add.__doc__ or "").partition("\n\n")
        command = commands.add_parser(add.__name__, help=summary, description=summary, epilog=more)
        add(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
        command.add_argument("--debug", action="store_true", help="show the traceback of an error")
    return root
