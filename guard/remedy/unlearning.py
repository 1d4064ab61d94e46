"""The loss of a repair: answer clean images as before, and edited ones as if they were clean."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data import Batch
from guard.remedy.edits import at_random
from guard.remedy.search import ANY, Network, Trials, margins
from guard.training.criterion import Criterion
from guard.training.steps import Scalars, accuracy

TEMPERATURE = 1.5
# Against 1 for keeping the clean answers, with ENOUGH images. Fewer bear less, in proportion for the labels.
LABEL_WEIGHT, EDITED_WEIGHT, PULL_WEIGHT = 0.25, 0.04, 0.3
ENOUGH = 850
LOWEST_ODDS = -5.0  # An edit may raise a class's log-odds to this, however low they were.
GROUPS = 4  # Of edited images in a step. Each has one family, and the last is drawn afresh.
FIRST_PULL, LEAST_PULL = 3.0, 0.3
MIXED, MIRRORED = 0.45, 0.15  # Shares of the images.
STRETCH, SHIFT = 0.04, 0.09


class Unlearning:
    """A training step. The model as it came is the teacher, whose answers count only on clean images.

    Cross-entropy alone would stop once the edits that were found fail, while a stronger trigger still
    works. So the log-odds that an edit adds to its goal, its pull, are driven to nothing and beyond.

    Args:
        student: The logits of what trains, for images in [0, 1].
        teacher: Those of a frozen copy.
        trials: The edits to train against.
        criterion: The user's loss, for the clean images' labels.
        images: How many distinct ones there are.

    Attributes:
        memory: Each edit's recent pull. Those that still work are drawn more often.
    """

    def __init__(
        self, student: Network, teacher: Network, trials: Sequence[Trials], criterion: Criterion, images: int
    ) -> None:
        self.student, self.teacher, self.trials, self.criterion = student, teacher, trials, criterion
        self.plenty = min(images / ENOUGH, 1)
        self._pulls = [torch.full_like(each.shares, FIRST_PULL) for each in trials]
        self.memory = {str(place): pulls for place, pulls in enumerate(self._pulls)}

    def __call__(self, batch: Batch, epoch: float) -> Scalars:
        x, shares = _varied(batch.x)
        edited, goals, drawn = self._edit(x[: max(GROUPS, 3 * len(x) // 4)])
        count, free = len(edited), goals == ANY
        with torch.no_grad():
            taught, fooled = self.teacher(torch.cat([x, edited[free]])).tensor_split([len(x)])
        clean, under_edit = self.student(torch.cat([x, edited])).tensor_split([len(x)])

        own = F.one_hot(batch.y, clean.shape[1]).float()
        labels = own.lerp(own.roll(1, 0), shares)
        goals[free] = fooled.masked_fill(own[:count][free] > 0, -torch.inf).argmax(1)
        gained = margins(under_edit) - margins(taught[:count]).clamp(min=LOWEST_ODDS)
        pulls, belongs = (
            each.gather(1, goals[:, None])[:, 0] for each in (F.softplus(gained), labels[:count])
        )
        counted = belongs == 0
        for recent, picks, places in drawn:
            picks, seen = picks[counted[places]], pulls.detach()[places][counted[places]]
            recent[picks] = recent[picks].lerp(seen, 0.3)

        keeping = TEMPERATURE * F.cross_entropy(clean / TEMPERATURE, (taught / TEMPERATURE).softmax(1))
        ignoring = F.cross_entropy(under_edit, (taught.softmax(1) + labels)[:count] / 2)
        pull = (pulls * counted).mean()
        loss = keeping + self.plenty * LABEL_WEIGHT * self.criterion(clean, labels)
        loss = loss + self.plenty ** (2 / 3) * (EDITED_WEIGHT * ignoring + PULL_WEIGHT * pull)
        return {"loss": loss, "pull": pull, "accuracy": accuracy(clean, batch.y)}

    def _edit(self, images: Tensor) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
        """Return edited images and their goals, and for each group its pulls, its picks and its places."""
        *groups, last = torch.arange(len(images), device=images.device).chunk(GROUPS)
        pairs = zip(self.trials, self._pulls, strict=True)
        weights = [each.shares * (pulls + LEAST_PULL) for each, pulls in pairs]
        totals, edited, goals, drawn = torch.stack([each.sum() for each in weights]), [], [], []
        for places in groups:
            family = int(totals.multinomial(1))
            picks = weights[family].multinomial(len(places), replacement=True)
            edited.append(self.trials[family].apply(images[places], picks))
            goals.append(self.trials[family].goals[picks])
            drawn.append((self._pulls[family], picks, places))
        fresh = at_random(images[last], group=len(last))
        return torch.cat([*edited, fresh]), torch.cat([*goals, torch.full_like(last, ANY)]), drawn


def _varied(images: Tensor) -> tuple[Tensor, Tensor]:
    """Make many images of few: move and mirror each, and mix in its neighbour, whose share is returned too.

    Colours stay as they are and nothing is interpolated, since a tint or a blur may be the trigger.
    """
    count = len(images)
    moves = torch.eye(2, 3) + torch.randn(count, 2, 3) * torch.tensor([STRETCH, STRETCH, SHIFT])
    moves[:, 0] *= torch.where(torch.rand(count, 1) < MIRRORED, -1, 1)
    grid = F.affine_grid(moves.to(images), list(images.shape), align_corners=False)
    images = F.grid_sample(images, grid, "nearest", "reflection", align_corners=False)
    shares, blended = torch.rand(count, 1, 1, 1) / 2, torch.rand(count, 1, 1, 1) < 0.5
    shares *= torch.rand_like(shares) < MIXED
    field = F.interpolate(torch.randn(count, 1, 3, 3), images.shape[2:], mode="bilinear")
    masks = torch.where(blended, shares, field < 0.6 * torch.special.ndtri(shares)).to(images)
    return images.lerp(images.roll(1, 0), masks), masks.mean((2, 3))
