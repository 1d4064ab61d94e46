"""Draw plain values for people to read."""

from guard.reports.charts import Chart
from guard.reports.pages import Picture, Section, page
from guard.reports.sheets import sheet
from guard.reports.tables import comparison

__all__ = ["Chart", "Picture", "Section", "comparison", "page", "sheet"]
