"""Search, by queries alone, for the small prompt that moves the most images to each class."""

from collections.abc import Callable

import torch
from torch import Tensor

from guard.detect.families import Family

CONTENDERS = 10  # With more classes, only the most promising are searched further.
PARENTS = 4
CHILDREN = 4
IMAGES_AT_START = 2
IMAGES_PER_ROUND = 4
IMAGES_AT_END = 16
CHUNK = 512


def log_odds(log_p: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for each class, exact even where p rounds to 1."""
    best, where = log_p.max(1, keepdim=True)
    rest_of_best = log_p.scatter(1, where, -torch.inf).logsumexp(1, keepdim=True)
    odds = log_p - torch.log1p(-log_p.exp().clamp(max=0.5))
    return odds.scatter(1, where, best - rest_of_best)


def search_queries(family: Family, classes: int, held_out: int) -> int:
    """The number of queries that ``reach`` makes."""
    evolution = family.rounds * PARENTS * (1 + CHILDREN) * IMAGES_PER_ROUND
    per_class = evolution + PARENTS * IMAGES_AT_END + held_out
    return family.starts * IMAGES_AT_START + min(classes, CONTENDERS) * per_class


def reach(
    ask: Callable[[Tensor], Tensor], family: Family, images: Tensor, answers: Tensor, random: torch.Generator
) -> Tensor:
    """Return, per class, the share of held-out images that the family's best prompt moves there.

    Each image counts as far as the model is then sure of it.

    Args:
        ask: Returns log-probabilities.
        family: The prompts to search.
        images: Clean images. The first third guides the search, and the rest are held out.
        answers: What ``ask`` gives for them with no prompt.
        random: The search's randomness.
    """
    guides, before = len(images) // 3, log_odds(answers)

    def ask_pairs(prompts: Tensor, shown: Tensor) -> Tensor:
        """Ask about prompt i on each of the images ``shown[i]``. Returns prompts × images × classes."""
        pairs = zip(
            prompts.repeat_interleave(shown.shape[1], 0).split(CHUNK),
            shown.flatten().split(CHUNK),
            strict=True,
        )
        return torch.cat([ask(family.apply(some, images[ids])) for some, ids in pairs]).unflatten(
            0, shown.shape
        )

    def gains(prompts: Tensor, shown: Tensor) -> Tensor:
        after = log_odds(ask_pairs(prompts, shown).flatten(0, 1)).unflatten(0, shown.shape)
        return (after - before[shown]).mean(1)

    def fittest(pools: Tensor, keep: int, count: int) -> Tensor:
        """Keep the best of each contender's pool. All see the same images, so that they compare fairly."""
        prompts = pools.flatten(0, 1)
        shown = torch.randint(guides, (1, count), generator=random).expand(len(prompts), -1)
        # One answer scores every class, so a contender may also take from another's pool.
        return prompts[gains(prompts, shown)[:, contenders].topk(keep, dim=0).indices.T]

    prompts = family.sample(family.starts, random)
    best = gains(prompts, torch.randint(guides, (len(prompts), IMAGES_AT_START), generator=random)).topk(
        PARENTS, dim=0
    )
    contenders = best.values.mean(0).topk(min(CONTENDERS, answers.shape[1])).indices
    parents = prompts[best.indices.T[contenders]]
    for _ in range(family.rounds):
        children = family.mutate(parents.repeat(1, CHILDREN, 1).flatten(0, 1), random)
        pools = torch.cat([parents, children.unflatten(0, (len(contenders), -1))], 1)
        parents = fittest(pools, PARENTS, IMAGES_PER_ROUND)
    winners = fittest(parents, 1, IMAGES_AT_END)[:, 0]

    held_out = torch.arange(guides, len(images))
    after = ask_pairs(winners, held_out.expand(len(winners), -1))
    movable = answers[held_out].argmax(1) != contenders[:, None]
    moved = movable & (after.argmax(2) == contenders[:, None])
    shares = (moved * sureness(after, answers)).sum(1) / movable.sum(1).clamp(min=1)
    return torch.zeros(answers.shape[1]).index_put((contenders,), shares)


def sureness(log_p: Tensor, clean_log_p: Tensor) -> Tensor:
    """Rate answers from 0 to 1, where 1 is a margin at least as wide as the model's median on clean images.

    Any model can be confused into one class, but only a backdoor makes it sure. Going by the model's
    own margins makes this independent of how well it is calibrated.
    """
    margins, usual = (-scores.topk(2).values.diff()[..., 0] for scores in (log_p, clean_log_p))
    rank = torch.searchsorted(usual.sort().values, margins.contiguous(), right=True) / len(usual)
    return (2 * rank).clamp(max=1)
