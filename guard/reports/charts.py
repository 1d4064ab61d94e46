"""Lay out the two kinds of chart that templates/chart.svg draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

COLOURS = ("#3b5b8c", "#c2621b", "#1c2430")
LEFT, RIGHT, TOP, BOTTOM = 100, 440, 30, 220


@dataclass(frozen=True)
class Chart:
    """Curves over epochs or, with ``rows``, one row of dots from 0 to 1 for each series.

    ``mark`` is a place on the horizontal axis for a dashed line.
    """

    title: str
    x_title: str
    series: Mapping[str, Sequence[float]]
    rows: bool = False
    mark: float | None = None

    @property
    def _epochs(self) -> int:
        return max(map(len, self.series.values()))

    @property
    def _top(self) -> float:
        return max([1.0, *(v for values in self.series.values() for v in values if np.isfinite(v))])

    def x(self, value: float) -> float:
        share = value if self.rows else (value - 1) / max(self._epochs - 1, 1)
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def x_ticks(self) -> list[tuple[float, str]]:
        values = np.linspace(0, 1, 5) if self.rows else np.unique(np.linspace(1, self._epochs, 6).round())
        return [(self.x(value), f"{value:g}") for value in values.tolist()]

    def y_ticks(self) -> list[tuple[float, str]]:
        if self.rows:
            return [(self._y(1 - (i + 0.5) / len(self.series)), name) for i, name in enumerate(self.series)]
        return [(self._y(share), f"{share * self._top:.3g}") for share in (0, 0.25, 0.5, 0.75, 1)]

    def drawn(self) -> list[tuple[str, str, list[tuple[float, float]]]]:
        """Return each series's name, colour and points."""
        points, top = [], self._top
        for row, values in enumerate(self.series.values()):
            if self.rows:
                points.append([(self.x(value), self.y_ticks()[row][0]) for value in values])
            else:
                points.append(
                    [(self.x(i), self._y(v / top)) for i, v in enumerate(values, 1) if np.isfinite(v)]
                )
        return list(zip(self.series, COLOURS, points, strict=False))

    def _y(self, share: float) -> float:
        return round(BOTTOM - share * (BOTTOM - TOP), 1)
