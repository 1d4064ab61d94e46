"""What to do about a backdoored model: ``Repair`` its weights, or ``Filter`` its inputs."""

from guard.remedy.filter import Filter
from guard.remedy.repair import Repair
from guard.remedy.report import RepairReport

__all__ = ["Filter", "Repair", "RepairReport"]
