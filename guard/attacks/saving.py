"""Attacks as files: their options, their label rule, and what they learned."""

from dataclasses import fields
from typing import Any

import numpy as np
from torch import Tensor

from guard import storage
from guard.attacks.base import Attack
from guard.attacks.labels import RULES, LabelRule
from guard.attacks.learned import LearnedAttack
from guard.attacks.registry import get
from guard.seeding import seeded


def save(attack: Attack, path: storage.StrPath) -> None:
    tensors: dict[str, Tensor] = {}
    saved = {"attack": _encode(attack, tensors), "sizes": attack._cache.get("sizes")}
    if saved["sizes"]:
        tensors |= storage.nest("networks", attack._cache["networks"].state_dict())
    storage.save(path, "attack", saved, tensors)


def load(path: storage.StrPath) -> Attack:
    """Open a file written by ``Attack.save``. An attack that was fitted does not train again."""
    saved, tensors = storage.load(path, "attack")
    attack = _decode(saved["attack"], tensors)
    if isinstance(attack, LearnedAttack) and saved["sizes"]:
        with seeded("load"):
            networks = attack.build(*saved["sizes"])
        networks.load_state_dict(storage.unnest("networks", tensors))
        attack._adopt(networks, *saved["sizes"])
    return attack


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return an option as JSON, moving any tensor in it to ``tensors``."""
    if isinstance(value, Attack | LabelRule):
        kind = type(value)
        if not ("name" in vars(kind) or kind in RULES.values()):
            raise ValueError(f"{kind.__name__} cannot be saved: it is no registered attack or built-in rule.")
        options = {f.name: _encode(getattr(value, f.name), tensors) for f in fields(value) if f.init}
        return ({"attack": value.name} if isinstance(value, Attack) else {"rule": kind.__name__}) | {
            "options": options
        }
    if isinstance(value, Tensor):
        name = f"options/{len(tensors)}"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, tuple | list | range | np.ndarray):
        return [_encode(item, tensors) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, tensors) for item in value)
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    options = {name: _decode(option, tensors) for name, option in value["options"].items()}
    return RULES[value["rule"]](**options) if "rule" in value else get(value["attack"], **options)
