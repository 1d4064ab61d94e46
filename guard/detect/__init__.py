"""Tell from queries alone whether a model is backdoored.

A scan flows one way. A ``Probe`` asks the model, its answers become ``Evidence``, the meta-classifier scores
that, and one decision gives a ``Verdict``.
"""

from guard.detect.conformal import p_value
from guard.detect.detect import Detect
from guard.detect.evidence import Evidence
from guard.detect.meta import Meta
from guard.detect.probe import Probe
from guard.detect.trigger import Trigger
from guard.detect.verdict import Verdict

__all__ = ["Detect", "Evidence", "Meta", "Probe", "Trigger", "Verdict", "p_value"]
