"""The ``guard`` command: arguments in, exit codes out."""

import json
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from typing import Any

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
    options = parser().parse_args(arguments)
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for the result, whatever a library prints.
            # Imported only now, because --help should not wait for torch.
            result = import_module(f"guard.cli.{options.command}").run(options)
        text = json.dumps(result.data, allow_nan=False) if options.json else printable_lines(result.text)
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except KeyboardInterrupt:
        return _fail("Interrupted. Run the same command again to go on.", options.json, INTERRUPTED)
    except Exception as error:  # Python's own exit code, 1, would mean "backdoored".
        if options.debug:
            traceback.print_exc()
        unexpected = f"{type(error).__name__}: {error}\nAdd --debug to see where it happened."
        return _fail(str(error) if isinstance(error, MISTAKES) else unexpected, options.json, ERROR)
    return result.code


def _fail(message: str, as_json: bool, code: int) -> int:
    print(f"guard: {printable_lines(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    return code
