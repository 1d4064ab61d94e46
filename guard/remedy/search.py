"""Find edits that hijack a model, and rank the classes that they lead to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.data.portions import portion
from guard.remedy.edits import FAMILIES, Family

Network = Callable[[Tensor], Tensor]


class Effort(NamedTuple):
    restarts: int  # Further searches of each family.
    share: float  # Of the training.


ANY = -1  # As a goal: any wrong class, which may differ from image to image.
BATCH_SIZE = 64
DRAWS, IMAGES_PER_DRAW, IMAGES_PER_STEP = 16, 8, 4
MOST_CLASSES = 48  # That get a gradient search of their own.
SUSPECTS = Effort(4, 0.65), Effort(1, 0.1), Effort(1, 0.05)
UNTARGETED = Effort(2, 0.15)
OTHERS = 0.05  # The share of all the other classes together.
FOCUS = 0.85


@dataclass(frozen=True)
class Trials:
    """Edits of one family, each with the class that it leads to and its share of the training."""

    family: Family
    rows: Tensor
    goals: Tensor
    shares: Tensor

    def apply(self, images: Tensor, picks: Tensor) -> Tensor:
        """Put one of the edits on each image, varied a little so that it cannot be learned by heart."""
        rows, spread = self.rows[picks], 0.2 if self.family.differentiable else 0.1
        return self.family(images, (rows + spread * torch.randn_like(rows)).clamp(-1, 1))


def margins(logits: Tensor) -> Tensor:
    """Return the log-odds of every class. Unlike probabilities, they go on growing once a model is sure."""
    first = F.one_hot(logits.argmax(-1), logits.shape[-1]).bool()
    log_p = logits.log_softmax(-1)
    rest = log_p.masked_fill(first, -torch.inf).logsumexp(-1, keepdim=True)
    return log_p - torch.where(first, rest, (-log_p.masked_fill(first, -1).exp()).log1p())


def standing_out(scores: Tensor) -> Tensor:
    """From each family's score for each class, how far each class rises above the others at its best."""
    return (scores - scores.quantile(0.5, 1, keepdim=True)).topk(3, 0).values.mean(0)


def search(
    network: Network, images: Tensor, labels: Tensor, suspect: int | None = None
) -> tuple[list[Trials], list[int]]:
    """Search every family toward every class, and then again toward the classes that stand out.

    Args:
        network: From images in [0, 1] to logits, with gradients.
        images: Clean ones, on its device.
        labels: Theirs.
        suspect: A class to rank first, whatever the search finds.

    Returns:
        The edits, whose shares add up to 1, and those classes in order.
    """
    families = list(FAMILIES.values())
    drawn = [sample(network, each, images, labels) for each in families]
    classes = _ranked(torch.stack([pulls[:, :-1].amax(0) for _, pulls in drawn]), suspect)[:MOST_CLASSES]

    def refine(goals: Tensor, ranks: Tensor, steps: int, rate: float) -> tuple[list[Tensor], Tensor]:
        """Start toward each goal from its best draw, or a runner-up. Returns each family's rows and pulls."""
        found = []
        for each, (rows, pulls) in zip(families, drawn, strict=True):
            places = pulls.argsort(0, descending=True)[ranks, goals]
            if each.differentiable:
                found.append(_climb(network, each, rows[places], goals, images, labels, steps, rate))
            else:
                found.append((rows[places], pulls[places, goals]))
        return [rows for rows, _ in found], torch.stack([pulls for _, pulls in found])

    first, reached = refine(classes, torch.zeros_like(classes), steps=10, rate=0.25)
    suspects = classes[_ranked(reached, None if suspect is None else 0)[: len(SUSPECTS)]].tolist()
    efforts = dict(zip(suspects, SUSPECTS, strict=False)) | {ANY: UNTARGETED}
    starts = [(goal, rank) for goal, effort in efforts.items() for rank in range(effort.restarts)]
    again, ranks = torch.tensor(starts, device=classes.device).T
    second, _ = refine(again, ranks, steps=16, rate=0.15)

    goals = torch.cat([classes, again])
    shares = torch.full(goals.shape, OTHERS / len(classes), device=goals.device)
    for goal, effort in efforts.items():
        shares[goals == goal] = effort.share / (goals == goal).sum()
    # A class's share goes mostly to the families in which it stands out.
    excess = (reached - reached.quantile(0.5, 1, keepdim=True)).relu() + 1e-6
    focus = (excess / excess.mean(0)) @ (classes[:, None] == goals).float()
    shares = shares * (1 - FOCUS + FOCUS * focus.where(goals != ANY, 1))
    parts = zip(families, first, second, shares / shares.sum(), strict=True)
    return [Trials(each, torch.cat(rows), goals, own) for each, *rows, own in parts], suspects


@torch.no_grad()
def sample(network: Network, family: Family, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Draw edits, and return them with how hard each pulls toward each class, and last toward ``ANY``."""
    rows, ids = family.draw(DRAWS, images), torch.randperm(len(images))[:IMAGES_PER_DRAW]
    parts = rows.split(_rows_at_once(images, IMAGES_PER_DRAW))
    pulls = [_pulls(network, family, part, images[ids], labels[ids]) for part in parts]
    return rows, torch.cat([total / count.clamp(min=1) for total, count in pulls])


def _rows_at_once(images: Tensor, each: int) -> int:
    """Return how many edits make a batch, if every one is put on ``each`` images."""
    return max(1, min(BATCH_SIZE, portion(images)) // each)


def _pulls(network: Network, family: Family, rows: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Put every edit on every image. Returns summed log-odds, without an image's own class, and counts."""
    edited = family(x.repeat(len(rows), 1, 1, 1), rows.repeat_interleave(len(x), 0))
    odds = margins(network(edited)).unflatten(0, (len(rows), -1))
    own = F.one_hot(y, odds.shape[2])
    counted = F.pad(1 - own, [0, 1], value=1)
    return (torch.cat([odds, -(odds * own).sum(2, keepdim=True)], 2) * counted).sum(1), counted.sum(0)


def _climb(
    network: Network,
    family: Family,
    rows: Tensor,
    goals: Tensor,
    images: Tensor,
    labels: Tensor,
    steps: int,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """Improve each edit toward its goal, on new images at each step. Also returns how hard it then pulls."""
    batches = torch.randint(len(images), (steps, IMAGES_PER_STEP))
    results, reached, size = [], [], _rows_at_once(images, IMAGES_PER_STEP)
    for part, own in zip(rows.split(size), goals.split(size), strict=True):
        momentum, totals, counts = torch.zeros_like(part), [], []
        for ids in batches:
            with torch.enable_grad():
                total, count = _pulls(network, family, part.requires_grad_(), images[ids], labels[ids])
                total = total[torch.arange(len(own)), own]
                (slope,) = torch.autograd.grad(total.sum(), part)
            momentum = 0.7 * momentum + F.normalize(slope.nan_to_num())
            part = (part.detach() + rate * part.shape[1] ** 0.5 * F.normalize(momentum)).clamp(-1, 1)
            totals.append(total.detach())
            counts.append(count[own])
        results.append(part)
        reached.append(torch.stack(totals[-4:]).sum(0) / torch.stack(counts[-4:]).sum(0).clamp(min=1))
    return torch.cat(results), torch.cat(reached)


def _ranked(scores: Tensor, first: int | None) -> Tensor:
    evidence = standing_out(scores)
    if first is not None:
        evidence[first] = torch.inf
    return evidence.argsort(descending=True)
