"""Search, by queries alone, for the small prompt that moves the most images to each class."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.blackbox.box import BATCH_SIZE
from guard.blackbox.forms import margins
from guard.detect.format4.families import Family
from guard.detect.search import GATHERED, log_odds
from guard.detect.templates import paired_change

KEPT = 5  # The classes that keep their place from one instalment to the next.
PARENTS = 4  # The prompts kept for each class.
CHILDREN = 4  # Those that each parent has in a round.
IMAGES_AT_START = 2  # The images on which a prompt is tried as a start,
IMAGES_PER_ROUND = 4  # in each round,
IMAGES_AT_END = 16  # and to rank the classes.
MOST_SLOPES = 50  # The classes whose slope becomes a start.


def guide_count(images: int) -> int:
    """How many of the clean images guide a search. The rest are held out, to measure its reach."""
    return images // 3


@dataclass(frozen=True)
class Effort:
    """One instalment of a search.

    Attributes:
        starts: How many random prompts it opens with.
        rounds: How many rounds of evolution follow.
        finalists: How many classes' best prompts are then tried on the held-out images.
        contenders: How many classes are searched. Where there are more, it is the most promising.
        pairs: For a family whose prompts can be negated and scaled, how many random ones are set
            against their negatives. That gives each class's slope, which is then a start.
    """

    starts: int
    rounds: int
    finalists: int = 3
    contenders: int = 10
    pairs: int = 0

    def queries(self, family: Family, classes: int, images: int, leads: int) -> int:
        """Return the images that it sends, given the number of clean images and of suggested starts."""
        contenders = min(classes, self.contenders) if family.targeted else 1
        evolution = self.rounds * PARENTS * (1 + CHILDREN) * IMAGES_PER_ROUND + PARENTS * IMAGES_AT_END
        held_out = min(self.finalists, contenders) * (images - guide_count(images))
        starts = self.starts + leads + (min(classes, MOST_SLOPES) if self.pairs else 0)
        return 2 * self.pairs + starts * IMAGES_AT_START + contenders * evolution + held_out


@dataclass(frozen=True)
class Finding:
    """What a search has reached so far.

    Attributes:
        reach: Per class, the share of held-out images that its best prompt moves there, each counted as
            far as the model is then sure of it. For a family with no target, all entries are the same.
        prompt: The prompt with the highest reach.
        target: Where it sends most of the images that it moves; None if they scatter.
        success: The plain share of the held-out images that it moves there, of those not there already.
        answers: The log-probabilities for the held-out images under it.
    """

    reach: Tensor
    prompt: Tensor
    target: int | None
    success: float
    answers: Tensor


class Search:
    """An evolutionary search of one family, for all classes at once, that can be taken further.

    Args:
        ask: Returns log-probabilities.
        family: The prompts to search.
        images: Clean images. The first third guides the search, and the rest are held out.
        answers: What ``ask`` gives for them with no prompt.
        random: The search's randomness.
    """

    def __init__(
        self,
        ask: Callable[[Tensor], Tensor],
        family: Family,
        images: Tensor,
        answers: Tensor,
        random: torch.Generator,
    ) -> None:
        self.ask, self.family, self.images, self.answers, self.random = ask, family, images, answers, random
        self.guides, self.predicted = guide_count(len(images)), answers.argmax(1)
        self.before = self._progress(answers, torch.arange(len(images)))
        self.goals = torch.zeros(0, dtype=torch.long)
        self.parents = family.sample(0, torch.Generator()).unflatten(0, (0, PARENTS))

    def advance(self, effort: Effort, *leads: Tensor) -> Finding:
        """Search further. The best goals keep their place, and new starts and leads compete for it."""
        slopes = [self._slopes(effort.pairs)] if effort.pairs else []
        prompts = torch.cat([self.family.sample(effort.starts, self.random), *slopes, *leads])
        best = self._gains(prompts, self._draw(len(prompts), IMAGES_AT_START)).topk(PARENTS, dim=0)
        promise = best.values.mean(0).index_fill(0, self.goals[: min(KEPT, effort.contenders)], torch.inf)
        goals = promise.topk(min(effort.contenders, len(promise))).indices
        parents = prompts[best.indices.T[goals]]
        for goal, earlier in zip(self.goals, self.parents, strict=True):
            parents[goals == goal, 1:] = earlier[:-1]
        for _ in range(effort.rounds):
            children = self.family.mutate(parents.repeat(1, CHILDREN, 1).flatten(0, 1), self.random)
            pools = torch.cat([parents, children.unflatten(0, (len(goals), -1))], 1)
            parents, _ = self._fittest(pools, goals, IMAGES_PER_ROUND)
        parents, levels = self._fittest(parents, goals, IMAGES_AT_END)
        order = levels.argsort(descending=True, stable=True)
        self.goals, self.parents = goals[order], parents[order]
        return self._measure(self.parents[: effort.finalists, 0], self.goals[: effort.finalists])

    def _slopes(self, pairs: int) -> Tensor:
        """Return the prompts of the usual size that raise each of the most responsive classes fastest."""
        nudges, shown = self.family.sample(pairs, self.random) / 2, self._draw(pairs, 1)
        change = paired_change(self._ask_pairs(torch.cat([nudges, -nudges]), shown.repeat(2, 1))[:, 0])
        slopes = F.normalize(change, dim=0).T @ nudges.double()
        sizes = slopes.abs().mean(1, keepdim=True).clamp(min=1e-9)
        kept = sizes[:, 0].argsort(descending=True, stable=True)[:MOST_SLOPES]
        return (slopes / sizes)[kept].clamp(-2, 2).round(decimals=2).float()

    def _measure(self, winners: Tensor, goals: Tensor) -> Finding:
        """Try each goal's best prompt on the held-out images."""
        held_out = torch.arange(self.guides, len(self.images))
        after = self._ask_pairs(winners, held_out.expand(len(winners), -1))
        landed, home = after.argmax(2), self.predicted[held_out]
        if self.family.targeted:
            movable = home != goals[:, None]
            moved = movable & (landed == goals[:, None])
        else:
            moved = landed != home
            movable = torch.ones_like(moved)
        counts = movable.sum(1).clamp(min=1)
        shares = (moved * sureness(margins(after), margins(self.answers))).sum(1) / counts
        best, reach = int(shares.argmax()), torch.zeros(self.answers.shape[1])
        reach[goals if self.family.targeted else slice(None)] = shares
        arrivals = landed[best, moved[best]].bincount(minlength=1)
        target = int(arrivals.argmax()) if arrivals.max() > GATHERED * arrivals.sum() else None
        target = int(goals[best]) if self.family.targeted else target
        hits = moved[best] if target is None else (landed[best] == target)[home != target]
        return Finding(reach, winners[best], target, float(hits.sum() / max(1, len(hits))), after[best])

    def _progress(self, log_p: Tensor, shown: Tensor) -> Tensor:
        """Return images × goals: each class's log-odds or, with no target, those of the best wrong class."""
        odds = log_odds(log_p)
        if self.family.targeted:
            return odds
        return odds.scatter(1, self.predicted[shown, None], -torch.inf).amax(1, keepdim=True)

    def _draw(self, *size: int) -> Tensor:
        return torch.randint(self.guides, size, generator=self.random)

    def _ask_pairs(self, prompts: Tensor, shown: Tensor) -> Tensor:
        """Ask about prompt i on each of the images ``shown[i]``. Returns prompts × images × classes."""
        repeated = prompts.repeat_interleave(shown.shape[1], 0)
        # One batch at a time, in one buffer: with large images, fresh memory costs more than the prompt.
        buffer, answers = self.images.new_empty(min(BATCH_SIZE, len(repeated)), *self.images.shape[1:]), []
        for some, ids in zip(repeated.split(BATCH_SIZE), shown.flatten().split(BATCH_SIZE), strict=True):
            batch = torch.index_select(self.images, 0, ids, out=buffer[: len(ids)])
            answers.append(self.ask(self.family.apply(some, batch)))
        return torch.cat(answers).unflatten(0, shown.shape)

    def _gains(self, prompts: Tensor, shown: Tensor) -> Tensor:
        after = self._progress(self._ask_pairs(prompts, shown).flatten(0, 1), shown.flatten())
        return (after.unflatten(0, shown.shape) - self.before[shown]).mean(1)

    def _fittest(self, pools: Tensor, goals: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the best of each goal's pool, and the level that its very best reaches.

        All see the same images, so that they compare fairly.
        """
        prompts, shown = pools.flatten(0, 1), self._draw(1, count)
        # One answer scores every class, so a goal may also take from another's pool.
        best = self._gains(prompts, shown.expand(len(prompts), -1))[:, goals].topk(PARENTS, dim=0)
        return prompts[best.indices.T], best.values[0] + self.before[shown[0]].mean(0)[goals]


def sureness(reached: Tensor, usual: Tensor) -> Tensor:
    """Rate margins from 0 to 1, where 1 is at least the model's median on clean images.

    Any model can be confused into one class, but only a backdoor makes it sure. Going by the model's
    own margins makes this independent of how well it is calibrated.
    """
    return (reached / usual.median().clamp(min=1e-9)).clamp(max=1)
