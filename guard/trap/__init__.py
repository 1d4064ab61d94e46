"""Find the poisoned samples of a data set, with no backbone and no knowledge of the trigger."""

from guard.trap.audit import audit
from guard.trap.report import Finding, Report

__all__ = ["Finding", "Report", "audit"]
