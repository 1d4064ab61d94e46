"""MM-BD (Wang, Xiang, Miller and Kesidis, IEEE S&P 2024), a detector that needs gradients but no data."""

import torch
from scipy.stats import gamma
from torch import nn
from torch.nn import functional as F

from guard.seeding import generator
from recipes.benchmarks.harness.bench import Row

# The paper has 30 starts and 300 steps of plain gradient ascent. Adam gets as far in fewer.
STARTS = 6
STEPS = 80


def mm_bd(model: nn.Module, shape: tuple[int, int, int], classes: int) -> Row:
    """Find each class's widest margin over all images, and test the widest against a gamma of the others."""
    images = torch.rand(classes * STARTS, *shape, generator=generator("mm-bd")).requires_grad_()
    wanted = F.one_hot(torch.arange(classes).repeat_interleave(STARTS)).bool()
    optimizer = torch.optim.Adam([images], 0.1, maximize=True)
    widest = torch.full((classes,), 1e-6)
    for _ in range(STEPS):
        logits = model(images)
        margins = logits[wanted] - logits.masked_fill(wanted, -torch.inf).amax(1)
        widest = widest.maximum(margins.detach().view(classes, STARTS).amax(1))
        optimizer.zero_grad()
        margins.sum().backward()
        optimizer.step()
        images.data.clamp_(0, 1)
    *others, top = widest.sort().values.tolist()
    p_value = 1 - gamma.cdf(top, *gamma.fit(others, floc=0)) ** classes
    return {"score": 1 - p_value, "flagged": bool(p_value <= 0.05), "target": int(widest.argmax())}
