"""Train a classifier on untrusted data, beside a decoy that absorbs any backdoor."""

from guard.defend.defend import Defend
from guard.defend.fusion import linear_alpha
from guard.trap import Report

__all__ = ["Defend", "Report", "linear_alpha"]
