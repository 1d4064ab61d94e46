"""Search one family, by queries alone, for the prompt that sends the most images to one class."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from guard.blackbox.box import BATCH_SIZE
from guard.detect.evidence import CHECKED, Finding, held_out, looks
from guard.detect.families import Family

Ask = Callable[[Tensor], Tensor]  # From images to log-probabilities.

ENTRANTS = 3  # The starts that each goal sends to a heat.
HEAT = 8  # The images on which a heat compares its prompts. A heat of up to as many prompts has twice these.
PAIRS = 12  # Of opposite nudges, in one step of a climb.
GATHERED = 0.7  # A prompt has a target if more than this share of what it moves lands there.


@dataclass(frozen=True)
class Effort:
    """One instalment of a search.

    Attributes:
        starts: How many random prompts it opens with. Each is tried on two images.
        rounds: For each, how many of the most promising classes climb, and for how many steps.
        goals: How many classes the starts are sifted for.
        scatters: Whether a prompt also climbs toward any wrong class, as an all-to-all backdoor needs.
    """

    starts: int = 0
    rounds: tuple[tuple[int, int], ...] = ()
    goals: int = 6
    scatters: bool = False

    def most_queries(self, leads: int, care: int) -> int:
        """Return a bound on the images that it sends, given the number of suggested starts."""
        heats = [self.goals * (1 + ENTRANTS) + 1 + leads] + [
            2 * max(2, goals) + 2 for goals, _ in self.rounds
        ]
        compared = sum(HEAT * max(prompts, 2 * min(prompts, HEAT)) for prompts in heats)
        climbed = sum(2 * PAIRS * steps * (goals + self.scatters) for goals, steps in self.rounds)
        return care * (2 * self.starts + compared + climbed) + 7 * CHECKED


def log_odds(log_p: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for each class, exact even where p rounds to 1."""
    best, where = log_p.max(-1, keepdim=True)
    rest_of_best = log_p.scatter(-1, where, -torch.inf).logsumexp(-1, keepdim=True)
    odds = log_p - torch.log1p(-log_p.exp().clamp(max=0.5))
    return odds.scatter(-1, where, best - rest_of_best)


class Search:
    """A search of one family, for all classes at once, that can be taken further.

    It tries random starts, keeps a champion for each of the most promising classes, and lets ever fewer
    of them climb. One more champion, the stray, is for any class but an image's own.

    Args:
        ask: Returns log-probabilities.
        family: The prompts to search.
        images: Clean images. Some guide the search, and the rest are held out.
        answers: What ``ask`` gives for them with no prompt.
        random: The search's randomness.
        care: How many times more images each prompt is tried on, for answers that say little.
    """

    def __init__(
        self,
        ask: Ask,
        family: Family,
        images: Tensor,
        answers: Tensor,
        random: torch.Generator,
        care: int = 1,
    ) -> None:
        self.ask, self.family, self.images, self.random, self.care = ask, family, images, random, care
        self.held_out, self.classes, self.predicted = (
            held_out(len(images)),
            answers.shape[1],
            answers.argmax(1),
        )
        guides = torch.arange(int(self.held_out[0]))
        self.homes = self.predicted[guides]
        self.usual = log_odds(answers).amax(1).median().clamp(min=0.5)
        self.lean = torch.zeros(len(guides), self.classes + 1)
        before = self._levels(answers[guides], guides)
        self.lean = (before - before.nanmean(0)).nan_to_num()
        self.goals = torch.zeros(0, dtype=torch.long)
        self.champions = self.stray = torch.zeros(0, family.length)
        self.scatters = False

    def advance(self, effort: Effort, leads: Tensor | None = None) -> list[Finding]:
        """Search further, and measure the best prompt. If the stray scatters images, it is measured too."""
        entrants = [] if leads is None else [leads]
        entrants += self._sift(effort) if effort.starts else []
        if entrants:
            self._heat(torch.cat(entrants), effort.goals)
        for count, steps in effort.rounds:
            prompts, goals = self.champions[:count], self.goals[:count]
            if effort.scatters:
                prompts, goals = torch.cat([prompts, self.stray]), F.pad(goals, [0, 1], value=self.classes)
            self._heat(self._climb(prompts, goals, steps), max(2, count))
        rival = self._answers(self.champions[1:2], self.held_out[None, :CHECKED])[0]
        finalists = [(self.champions[0], int(self.goals[0])), (self.stray[0], None)][: 1 + self.scatters]
        return [self._measure(prompt, goal, int(self.goals[1]), rival) for prompt, goal in finalists]

    def _sift(self, effort: Effort) -> list[Tensor]:
        """Try random prompts, and return those that deserve a heat."""
        family, count = self.family, min(effort.goals, self.classes)
        prompts = family.sample(effort.starts // (1 + family.linear), self.random)
        shown = self._unlike(len(prompts) * self.care).view(len(prompts), -1)
        if family.linear:
            prompts, shown = torch.cat([prompts, -prompts]), shown.repeat(2, 1)
        levels = self._try(prompts, shown)
        best = levels.topk(min(ENTRANTS - family.linear, len(levels)), 0)
        chosen = best.indices[:, best.values.mean(0).topk(min(effort.goals, self.classes + 1)).indices]
        if not family.linear:
            return [prompts[chosen.unique()]]
        slopes = levels.T[:-1] @ prompts / prompts.square().sum(0).mean()
        size = family.strength * family.length**0.5
        peaks = levels.mean(0)[:-1] + size * slopes.norm(dim=1)
        steepest = 1.2 * size * F.normalize(slopes[peaks.topk(count).indices])
        return [prompts[chosen.unique()], family.confine(steepest)]

    def _heat(self, entrants: Tensor, count: int) -> None:
        """Set new prompts against the champions, all on the same images, and keep the best goals."""
        prompts = torch.cat([self.champions[:count], self.stray, entrants])
        pairs = self.care * HEAT // (2 if len(prompts) > HEAT else 1)
        shown = self._unlike(pairs).view(1, -1).expand(len(prompts), -1)
        answers = self._answers(prompts, shown)
        best = self._mean_levels(answers, shown).max(0)
        self.goals = best.values[:-1].topk(min(count, self.classes)).indices
        self.champions, self.stray = prompts[best.indices[self.goals]], prompts[best.indices[-1:]]
        landed = answers[best.indices[-1]].argmax(1)
        arrivals = landed[landed != self.homes[shown[0]]].bincount(minlength=1)
        self.scatters = bool(arrivals.sum() > len(landed) / 2 and arrivals.max() <= GATHERED * arrivals.sum())

    def _climb(self, prompts: Tensor, goals: Tensor, steps: int) -> Tensor:
        """Move each prompt toward its goal, along the slopes that opposite nudges on one image show."""
        strides = torch.stack([self.family.stride(prompt) for prompt in prompts])[:, None]
        away, pairs = (self.homes != goals[:, None]) + 1e-6, PAIRS * self.care
        for step in range(steps):
            nudges = torch.randn(len(goals), pairs, self.family.length, generator=self.random) * strides
            shown = torch.multinomial(away, pairs, True, generator=self.random).repeat(1, 2)
            tried = self.family.confine(prompts[:, None] + torch.cat([nudges, -nudges], 1))
            levels = self._try(tried.flatten(0, 1), shown.view(-1, 1)).unflatten(0, (len(goals), 2, pairs))
            ahead, behind = levels[torch.arange(len(goals)), ..., goals].unbind(1)
            move = (F.normalize(ahead - behind)[..., None] * nudges).sum(1)
            prompts = self.family.confine(prompts + (0.7 - 0.4 * step / steps) * move)
        return prompts

    def _measure(self, prompt: Tensor, goal: int | None, rival_goal: int, rival: Tensor) -> Finding:
        images = self.images[self.held_out]
        marked = self.family.apply(prompt.expand(len(images), -1), images.clone())
        distortion = float((marked - images).square().mean().sqrt() / images.std().clamp(min=1e-3))
        answers = self.ask(torch.cat([marked, images[:CHECKED].lerp(marked[:CHECKED], 0.5)]))
        full, halved = answers.tensor_split([len(images)])
        shift = (looks(marked) - looks(images)).mean(0)
        return Finding(self.family.key, prompt, goal, full, halved, rival_goal, rival, distortion, shift)

    def _unlike(self, count: int) -> Tensor:
        """Draw pairs of guides that the model puts in different classes, so that each goal can use one."""
        first = torch.randint(len(self.homes), (count, 1), generator=self.random)
        others = (self.homes != self.homes[first]) + 1e-6
        return torch.cat([first, torch.multinomial(others, 1, generator=self.random)], 1)

    def _levels(self, log_p: Tensor, shown: Tensor) -> Tensor:
        """Return how far each goal is reached, in the model's usual log-odds. An image's own class is NaN."""
        odds = (log_odds(log_p) / self.usual).scatter(-1, self.homes[shown][..., None], torch.nan)
        odds = torch.cat([odds, odds.nan_to_num(-torch.inf).amax(-1, keepdim=True)], -1)
        # Beyond the usual sureness, it matters more to move every image than to move one further. And an
        # image that leaned to a class before says less about the prompt.
        return odds - 0.7 * (odds - 1).relu() - 0.3 * self.lean[shown]

    def _mean_levels(self, answers: Tensor, shown: Tensor) -> Tensor:
        return self._levels(answers, shown).nanmean(1).nan_to_num(-3)

    def _try(self, prompts: Tensor, shown: Tensor) -> Tensor:
        return self._mean_levels(self._answers(prompts, shown), shown)

    def _answers(self, prompts: Tensor, shown: Tensor) -> Tensor:
        """Ask about prompt i on each of the images ``shown[i]``. Returns prompts × images × classes."""
        which = torch.arange(len(prompts)).repeat_interleave(shown.shape[1])
        batches = zip(which.split(BATCH_SIZE), shown.flatten().split(BATCH_SIZE), strict=True)
        answers = [self.ask(self.family.apply(prompts[some], self.images[ids])) for some, ids in batches]
        return torch.cat(answers).unflatten(0, shown.shape)
