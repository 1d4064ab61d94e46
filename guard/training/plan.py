"""What a kind of model tells ``fit`` to do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from guard.data import Feed, Survey
from guard.data.classes import class_names_of
from guard.training.criterion import ClassWeight, Criterion, Loss, class_weights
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
    loss: Loss | None = None
    class_weight: ClassWeight | None = None
    soft: bool = False  # Whether batches come with rows of probabilities as their labels.

    def criterion(self, labels: Tensor) -> Criterion:
        """Return the user's loss, for training on samples with these labels. Negative ones do not count."""
        if self.class_weight is None:
            return Criterion(self.loss)
        names, classes = class_names_of(self.feed), self.runner.anatomy.classes
        weights = class_weights(self.class_weight, labels[labels >= 0], classes, names)
        return Criterion(self.loss, weights.to(self.runner.device))


@dataclass
class Plan:
    """How one call to ``fit`` will train.

    Attributes:
        step: The loss.
        companions: Networks that train beside the backbone and are dropped afterwards.
        feed: What to train on, if not the data as it was given.
        memory: What the step carries from batch to batch, which a backup must keep.
        trusted: Given validation data and its survey, returns the indices that its metrics may use.
        trapped: Marks the samples that must never be mixed into the others.
        after_epoch: Runs after each epoch's steps, before validation and callbacks.
        identity: Tells this plan from another, whose backup it must not resume.
        prepares: Whether the step takes plain images, and does the model's preprocessing itself.
    """

    step: Step
    companions: list[nn.Module] = field(default_factory=list)
    feed: Feed | None = None
    memory: dict[str, Tensor] = field(default_factory=dict)
    trusted: Callable[[Feed, Survey], Tensor] = lambda feed, found: feed.ids
    trapped: Tensor | None = None
    after_epoch: Callable[[], None] | None = None
    identity: str = ""
    prepares: bool = False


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
