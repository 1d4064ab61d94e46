"""Tell from queries alone whether a model is backdoored."""

from guard.detect.detect import Detect
from guard.detect.meta import Meta
from guard.detect.verdict import Trigger, Verdict

__all__ = ["Detect", "Meta", "Trigger", "Verdict"]
