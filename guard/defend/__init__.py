"""Train a classifier on untrusted data, beside a decoy that absorbs any backdoor."""

from guard.defend.alpha import linear_alpha
from guard.defend.defend import Defend
from guard.trap import Report

__all__ = ["Defend", "Report", "linear_alpha"]
