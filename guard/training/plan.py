"""What a kind of model tells ``fit`` to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from guard.data import Feed, Survey
from guard.training.ranks import Ranks
from guard.training.runner import Runner
from guard.training.steps import Step


@dataclass(frozen=True)
class Setting:
    """What ``fit`` knows before it plans: the data, the backbone, and who trains it.

    ``backup`` is a file for what the plan would like to find again after an interruption, if it may resume.
    """

    feed: Feed
    found: Survey
    runner: Runner
    ranks: Ranks
    verbose: int
    backup: Path | None = None


@dataclass
class Plan:
    """How one call to ``fit`` will train.

    Attributes:
        step: The loss.
        companions: Networks that train beside the backbone and are dropped afterwards.
        feed: What to train on, if not the data as it was given.
        memory: What the step carries from batch to batch, which a backup must keep.
        trusted: Given validation data and its survey, returns the indices that its metrics may use.
        identity: Tells this plan from another, whose backup it must not resume.
    """

    step: Step
    companions: list[nn.Module] = field(default_factory=list)
    feed: Feed | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)
    trusted: Callable[[Feed, Survey], Tensor] = lambda feed, found: feed.ids
    identity: str = ""


@contextmanager
def also_training(optimizer: Optimizer, companions: list[nn.Module]) -> Iterator[None]:
    """Lend the optimiser to other networks, and give it back as it was."""
    groups = len(optimizer.param_groups)
    fastest = max(optimizer.param_groups, key=lambda group: group["lr"])  # They start untrained.
    for companion in companions:
        optimizer.add_param_group({**fastest, "params": companion.parameters()})
    try:
        yield
    finally:
        while len(optimizer.param_groups) > groups:
            for parameter in optimizer.param_groups.pop()["params"]:
                optimizer.state.pop(parameter, None)
