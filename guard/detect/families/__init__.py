"""Families of prompts that are shaped like triggers. A prompt is a vector, and its family knows its meaning.

To add one, subclass ``Family`` under ``@register("key")``, give that key a step in plan.py, and fit the
meta-classifier again.
"""

from guard.detect.families import blends, edits, patches, templated, tones, warps  # noqa: F401  They register.
from guard.detect.families.base import FAMILIES, Family, register

__all__ = ["FAMILIES", "Family", "register"]
