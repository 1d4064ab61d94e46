"""Build the attack that a command line names: a built-in one, the user's own class, or a saved file."""

import ast
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guard import attacks, storage
from guard.attacks.labels import RULES, LabelRule
from guard.data.classes import canonical
from guard.data.decode import decode, read_bytes, why_unreadable
from guard.data.scale import choose_range, scaled
from guard.text import printable

IMAGE_OPTIONS = ("image", "mask")
CLASS_FIELDS = ("target", "sources", "classes")  # A rule's arguments that may name classes.
OWN_CLASS = re.compile(r"(\w+(?:\.\w+)*):(\w+)")


def attack_of(options: Namespace, names: list[str]) -> attacks.Attack:
    """Return the attack that the options give. ``names`` are the classes, in the order of the outputs."""
    for each in options.own:
        import_own(each, attacks.Attack, LabelRule)
    text, seed = options.attack, options.seed
    if Path(text).is_file() or not (OWN_CLASS.fullmatch(text) or re.fullmatch(r"[\w-]+", text)):
        if options.option or any(each is not None for each in (options.target, options.labels, seed)):
            raise ValueError(f"{text} holds its own settings. Drop --target, --labels, --option and --seed.")
        return _load(text)
    settings = dict(map(_option, options.option))
    if text.lower() == "custom" and "image" not in settings:
        raise ValueError("--attack custom needs its trigger. Add --option image=FILE.")
    target = None if options.target is None else _find_class(options.target, names)
    if options.labels:
        settings["labels"] = _rule(options.labels, target or 0, names)
    name = import_own(text, attacks.Attack).name if ":" in text else text
    return attacks.get(name, target=target, seed=seed or 0, **settings)


def import_own(text: str, *bases: type) -> Any:
    """Import the class that the user typed as ``module:Class``, and register it so that it can be saved."""
    if not (found := OWN_CLASS.fullmatch(text)):
        raise ValueError(f"Name your own class as module:Class, not as {text!r}.")
    sys.path.append(os.getcwd())  # Last, so that no file in this folder replaces a library.
    try:
        kind: Any = getattr(import_module(found[1]), found[2], None)
    finally:
        sys.path.remove(os.getcwd())
    if not any(each in getattr(kind, "__mro__", ()) for each in bases):
        expected = " or ".join(each.__name__ for each in bases)
        raise ValueError(f"{text} must be a subclass of guard.attacks.{expected}.")
    if LabelRule in kind.__mro__:
        if RULES.setdefault(kind.__name__, kind) is not kind:
            raise ValueError(f"There is already a label rule called {kind.__name__}. Rename yours.")
    elif "name" not in vars(kind) or kind.name not in attacks.names():
        attacks.register(text.lower())(kind)
    return kind


def _load(path: str) -> attacks.Attack:
    """Open a saved attack, or a scan's trigger. Whatever it names, it imports nothing."""
    if storage.kind_of(path) == "trigger":
        from guard.detect.trigger import load_trigger

        return load_trigger(path).as_attack()
    if unknown := sorted(set(_unknown(storage.load(path, "attack")[0]["attack"]))):
        raise ValueError(
            f"{path} was made with {printable(', '.join(unknown))}, which is not guard's own. A file never "
            "causes an import: if you trust that code, name it with --import module:Class."
        )
    return attacks.load(path)


def _unknown(saved: Any) -> Iterator[str]:
    """Yield the names of the attacks and rules in a saved attack that are not registered."""
    if isinstance(saved, dict) and "options" in saved:
        if (name := saved.get("attack") or saved["rule"]) not in (*attacks.names(), *RULES):
            yield name
        for option in saved["options"].values():
            yield from _unknown(option)


def _rule(text: str, target: int, names: list[str]) -> LabelRule:
    """Build a rule from ``Name`` or ``Name(arguments)``. The arguments are literals, and never run."""
    name, bracket, rest = (each.strip() for each in text.partition("("))
    built_in: dict[str, Any] = {known.lower(): kind for known, kind in RULES.items()}
    kind = import_own(name, LabelRule) if ":" in name else built_in.get(re.sub("[-_]", "", name).lower())
    if kind is None:
        raise ValueError(
            f"There is no label rule {name!r}. Give module:Class, or one of: {', '.join(RULES)}."
        )
    known = [field.name for field in fields(kind) if field.init]
    try:
        call: Any = ast.parse(f"rule({rest if bracket else ')'}", mode="eval").body
        given = dict(zip(known[: len(call.args)], map(ast.literal_eval, call.args), strict=True))
        given |= {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, AttributeError) as error:
        usage = f"{kind.__name__}({', '.join(known)})"
        raise ValueError(f"--labels must look like {usage}, with numbers, quoted names or lists.") from error
    for field in set(CLASS_FIELDS) & set(given):
        values = given[field] if isinstance(given[field], list | tuple) else [given[field]]
        found = tuple(_find_class(each, names) if isinstance(each, str) else each for each in values)
        given[field] = found[0] if field == "target" and len(found) == 1 else found
    return kind(**({"target": target} if "target" in known else {}) | given)


def _find_class(text: str, names: list[str]) -> int:
    if canonical(text) in names:
        return names.index(canonical(text))
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise ValueError(f"The target or source {text!r} is neither a class's name nor in 0..{len(names) - 1}.")


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"--option must look like size=5, but got {text!r}.")
    if key in IMAGE_OPTIONS:
        return key, _read_image(key, Path(value))
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def _read_image(key: str, path: Path) -> Tensor:
    """Return a file's pixels in [0, 1], with any opacity as the last channel. A mask has one channel."""
    try:
        picture = decode(read_bytes(path))
    except Exception as error:  # Decoders raise many kinds.
        raise ValueError(f"--option {key}={path} must name an image, but {why_unreadable(error)}.") from error
    values = np.dstack([np.asarray(layer) for layer in picture.layers])
    values = scaled(values, choose_range(np.array([picture.extremes()])) if picture.wide else (0, 255))
    if picture.alpha is not None:
        opacity = np.atleast_3d(scaled(np.asarray(picture.alpha), (0, 255)))
        values = opacity if key == "mask" else np.dstack([values, opacity])
    pixels = torch.from_numpy(values).permute(2, 0, 1)
    return pixels.amax(0, keepdim=True) if key == "mask" else pixels
