"""Families of prompts that are shaped like triggers. A prompt is a vector, and its family knows its meaning.

To add one, subclass ``Family`` under ``@register("key")``. Then give that key a benign baseline in
thresholds.py, and an effort in the ``STAGES`` of probe.py.
"""

from guard.detect.families import blends, patches, templated, tones, warps  # noqa: F401  They register.
from guard.detect.families.base import FAMILIES, Family, register

__all__ = ["FAMILIES", "Family", "register"]
