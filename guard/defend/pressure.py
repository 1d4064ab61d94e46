"""How hard training pushes against a backdoor: as hard as it takes for the trigger to stop working."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

INTERVAL = 10  # Steps between reviews, each of which makes the host wait for the device.
WINDOW = 50  # The trapped samples that a review looks back on, unless it has more since the last.
SIGNIFICANCE = 3.0  # The standard deviations of lean from which pressure starts.
GAIN = 4.0
GROWTH = 1.0  # Per review.
MOST = 16.0


class Pressure:
    """A proportional-integral controller for each target's decoupling terms.

    A backbone that ignores the trigger gives trapped samples as much of the target's probability as the
    target has of the honest labels. What it gives them beyond that is its *lean*. Pressure starts when the
    lean is significant, grows for as long as there is any, and ends once it is gone.

    Args:
        targets: The classes to watch.
        classes: How many there are in all.
        columns: How many numbers describe a sample. The first two are its weight as trapped and as honest.
        memory: Gains the running state, on the device of what it already holds.
    """

    def __init__(self, targets: Sequence[int], classes: int, columns: int, memory: dict[str, Tensor]) -> None:
        self.targets, self.memory, self.epoch, self.steps = list(targets), memory, -1, 0
        device = next(iter(memory.values())).device
        memory["weights"] = torch.zeros(classes, columns, device=device)
        memory["minus_p"] = torch.zeros(classes, device=device)
        memory["integral"] = torch.zeros(len(targets), dtype=torch.float64)
        memory["leaned"] = torch.zeros(len(targets), dtype=torch.bool)  # Since it was last cleared.

    def observe(self, labels: Tensor, weights: Tensor, minus_p: Tensor) -> None:
        """Add a batch: each sample's columns, and its weight as trapped times -p(label)."""
        self.memory["weights"].index_add_(0, labels, weights)
        self.memory["minus_p"].index_add_(0, labels, minus_p)

    def review(self, epoch: float) -> list[float] | None:
        """Call before each step. Returns each target's new pressure, or None if no review is due."""
        # Counting from each epoch's start lets a resumed run review at the same steps.
        self.steps, self.epoch = self.steps + 1 if int(epoch) == self.epoch else 0, int(epoch)
        if self.steps % INTERVAL or not self.targets:
            return None
        weights, minus_p, integrals = (
            self.memory[name].tolist() for name in ("weights", "minus_p", "integral")
        )
        honest, pressures = sum(row[1] for row in weights) + 1, []
        for index, target in enumerate(self.targets):
            seen, usual = weights[target][0], (weights[target][1] + 0.5) / honest
            given, expected = -minus_p[target], usual * seen
            lean = (given - expected) / max(given + expected, 1e-9)
            if integrals[index] or given - expected > SIGNIFICANCE * math.sqrt(expected + 1):
                integrals[index] = min(max(integrals[index] + GROWTH * lean, 0), MOST)
            pressures.append(max(integrals[index] + GAIN * lean, 0) if integrals[index] else 0)
        self.memory["integral"] = torch.tensor(integrals, dtype=torch.float64)
        self.memory["leaned"] |= self.memory["integral"] > 0
        if (seen := sum(weights[target][0] for target in self.targets)) > WINDOW * len(self.targets):
            for name in ("weights", "minus_p"):
                self.memory[name].mul_(WINDOW * len(self.targets) / seen)
        return pressures
