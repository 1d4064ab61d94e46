"""Attacks by name."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from guard.attacks.base import Attack

Kind = TypeVar("Kind", bound="type[Attack]")

_ATTACKS: dict[str, "type[Attack]"] = {}


def register(name: str) -> Callable[[Kind], Kind]:
    """Return a class decorator that makes an attack available as ``get(name)``."""

    def add(kind: Kind) -> Kind:
        kind.name = name
        _ATTACKS[name] = kind
        return kind

    return add


def names() -> list[str]:
    """List every registered attack."""
    return sorted(_ATTACKS)


def get(attack: "str | Attack", **options: Any) -> "Attack":
    """Build the attack of this name with the given options. An attack object is returned as it is."""
    if not isinstance(attack, str):
        if options:
            raise TypeError(f"Options {sorted(options)} go with a name, not with an attack already built.")
        return attack
    name = attack.lower().replace("-", "_")
    if name not in _ATTACKS:
        hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, _ATTACKS, n=1))
        raise ValueError(f"There is no attack {attack!r}.{hint} The attacks are: {', '.join(names())}.")
    return _ATTACKS[name](**options)
