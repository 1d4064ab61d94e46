"""Draw plain values for people to read."""

from guard.reports.tables import print_comparison

__all__ = ["print_comparison"]
