"""Tell from queries alone whether a model is backdoored.

A scan flows one way. A ``Probe`` asks the model, its answers become ``Evidence``, and one decision weighs
that against the shadows' to give a ``Verdict``.
"""

from guard.detect.calibration import p_value
from guard.detect.detect import Detect
from guard.detect.meta import Meta
from guard.detect.pool import ShadowResults
from guard.detect.probe import Evidence, Probe
from guard.detect.verdict import Trigger, Verdict

__all__ = ["Detect", "Evidence", "Meta", "Probe", "ShadowResults", "Trigger", "Verdict", "p_value"]
