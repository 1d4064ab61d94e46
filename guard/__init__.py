"""Protect image classifiers from backdoors.

``audit`` finds the poison in untrusted data, and ``Defend`` trains a model on such data. ``Detect`` scans a
model by queries alone, and ``Repair`` and ``Filter`` deal with one that is backdoored. Every public name
loads on first use, so that importing guard costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guard.version import __version__ as __version__

if TYPE_CHECKING:
    from guard import attacks, blackbox, callbacks, data, models
    from guard.defend import Defend
    from guard.detect import Detect
    from guard.loading import load
    from guard.metrics import evaluate
    from guard.remedy import Filter, Repair
    from guard.training import Plain
    from guard.trap.audit import audit

__all__ = [
    "Defend",
    "Detect",
    "Filter",
    "Plain",
    "Repair",
    "attacks",
    "audit",
    "blackbox",
    "callbacks",
    "data",
    "evaluate",
    "load",
    "models",
]

_HOMES = {
    "Defend": "defend",
    "Detect": "detect",
    "Filter": "remedy",
    "Plain": "training",
    "Repair": "remedy",
    "audit": "trap",
    "evaluate": "metrics",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"guard.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"guard.{name}")
    raise AttributeError(f"module 'guard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
