"""Find the poisoned samples of a data set, with no backbone and no knowledge of the trigger."""

from guard.trap.audit import audit
from guard.trap.findings import Finding
from guard.trap.report import Report

__all__ = ["Finding", "Report", "audit"]
