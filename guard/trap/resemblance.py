"""How much the members of a group look like each other. Poison is made from all sorts of image."""

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.trap.groups import mean_of

NEIGHBOURS = 5
MOST_COMPARED = 400
SAMPLED, CROWD = 48, 256  # The members and the other samples that ``scatter`` mixes.


def variance(rows: Tensor, members: Tensor) -> Tensor:
    """Return the summed variance of N×D rows in each of N×T groups."""
    shares = members / members.sum(0)
    return shares.T @ rows.square().sum(1) - (shares.T @ rows).square().sum(1)


def scatter(rows: Tensor, members: Tensor, crowd: Tensor) -> Tensor:
    """Return how well each group blends into a crowd: 0 is not at all, and 1 as if drawn from it.

    Each side is centred on its own mean first, which takes most of a trigger off.
    """
    present, places = members.T.float().topk(min(SAMPLED, len(rows)))
    means = (members / members.sum(0)).T @ rows
    group, crowd = F.normalize(rows[places] - means[:, None], dim=2), _centred(crowd[:CROWD])
    absent = (present[:, None] == 0) | torch.eye(present.shape[1], dtype=torch.bool, device=rows.device)
    likeness = torch.cat([(group @ group.mT).masked_fill(absent, -2), group @ crowd.T], 2)
    fellows = (likeness.topk(NEIGHBOURS).indices < present.shape[1]).float().mean(2)
    chance = (present.sum(1) - 1) / (present.sum(1) - 1 + len(crowd))
    return (1 - mean_of(fellows.T, present.T)) / (1 - chance)


def class_scatter(rows: Tensor, members: Tensor) -> Tensor:
    """Return how seldom members are each other's nearest neighbours: 0 is always, and 1 is by chance."""
    chance = (members.sum(0) - 1) / (len(members) - 1)
    return (1 - mean_of(members[_neighbours(rows)].float().mean(1), members)) / (1 - chance)


def familiarity(rows: Tensor, members: Tensor, crowd: Tensor) -> Tensor:
    """Return how good a match members find in a crowd, as a share of that which its own samples find."""
    crowd, count = F.normalize(crowd), min(3, len(crowd))
    usual = (crowd[:CROWD] @ crowd.T).fill_diagonal_(-1).topk(count).values.mean()
    return mean_of((F.normalize(rows) @ crowd.T).topk(count).values.mean(1, True), members) / usual


def unlikeness(first: Tensor, second: Tensor) -> float:
    """Return how well nearest neighbours tell two sets of thumbnails apart: 0 is never, and 1 is always.

    It ignores the direction in which their means differ, which a trigger may cause.
    """
    count = min(len(first), len(second), MOST_COMPARED)
    if count <= NEIGHBOURS:
        return 1.0
    both = torch.cat([first[:count], second[:count]])
    shift = F.normalize(first.mean(0) - second.mean(0), dim=0)
    in_first = torch.arange(2 * count, device=both.device) < count
    nearest = _neighbours(both - (both @ shift)[:, None] * shift)
    return max(0.0, 2 * float((in_first[nearest] == in_first[:, None]).float().mean()) - 1)


def _centred(rows: Tensor) -> Tensor:
    return F.normalize(rows - rows.mean(0))


def _neighbours(rows: Tensor) -> Tensor:
    """Return the indices of each sample's nearest others."""
    unit = _centred(rows)
    return (unit @ unit.T).fill_diagonal_(-2).topk(min(NEIGHBOURS, len(unit) - 1)).indices
