"""The ``guard`` command: arguments in, exit codes out."""

import io
import json
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TextIO

from guard.cli.arguments import parser
from guard.text import printable_lines

ERROR = 2
INTERRUPTED = 130
MISTAKES = (ValueError, TypeError, OSError, FloatingPointError, ModuleNotFoundError)


@dataclass(frozen=True)
class Result:
    """What a command found: for a person, for ``--json``, and for the shell."""

    text: str
    data: dict[str, Any]
    code: int = 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the result, whatever a library prints.
            # Imported only now, because --help should not wait for torch.
            result = import_module(f"guard.cli.{options.command}").run(options)
        text = json.dumps(result.data, allow_nan=False) if options.json else printable_lines(result.text)
        _print(text, sys.stdout)
    except KeyboardInterrupt:
        return _fail("Interrupted. Run the same command again to go on.", options.json, INTERRUPTED)
    except (Exception, SystemExit) as error:  # Python's own exit code, 1, would mean "backdoored".
        if options.debug:
            with suppress(OSError):
                _print(traceback.format_exc(), sys.stderr)
        unexpected = f"{type(error).__name__}: {error}\nAdd --debug to see where it happened."
        return _fail(str(error) if isinstance(error, MISTAKES) else unexpected, options.json, ERROR)
    return result.code


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the arguments. A mistake in them is reported as JSON too, if they ask for that."""
    try:
        with redirect_stderr(io.StringIO()) as usage:
            return parser().parse_args(arguments)
    except SystemExit as stop:
        if stop.code:
            with suppress(OSError):
                _print(printable_lines(usage.getvalue().rstrip()), sys.stderr)
            if any(each.startswith("--js") and "--json".startswith(each) for each in arguments):
                with suppress(OSError):
                    _print(
                        json.dumps({"error": usage.getvalue().partition("error: ")[2].strip()}), sys.stdout
                    )
        raise


def _fail(message: str, as_json: bool, code: int) -> int:
    with suppress(OSError):
        _print(f"guard: {printable_lines(message)}", sys.stderr)
    if as_json:
        with suppress(OSError):
            _print(json.dumps({"error": message}), sys.stdout)
    return code


def _print(text: str, stream: TextIO | None) -> None:
    if stream is None or stream.closed:
        raise OSError("The result cannot be printed: the output is closed.")
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as error:
        # Python flushes the stream again as it exits, and a failure then would change the exit code.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OSError(f"The result cannot be printed: {error.strerror}.") from error
