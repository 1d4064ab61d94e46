"""Fit the trap's decision on the cases in ``cases.py``, and write guard/trap/weights.py."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

import guard
from guard.seeding import derive, generator, seeded
from guard.trap.decision import FEWEST_CONFIRMED, combine, terms, wrong_labels
from guard.trap.evidence import GroupEvidence
from guard.trap.experiment import Reference
from guard.trap.lenses import LENSES
from guard.trap.search import Search
from recipes.benchmarks.fitting.cases import names
from recipes.benchmarks.fitting.features import recall
from recipes.benchmarks.harness.audits import FOLDER, Sets, chosen
from recipes.benchmarks.harness.bench import Row, arguments

SUMS = 3  # In each test.
TIES = ("enrichment", "excess", "foreign", "surplus", "claim")  # All that the second test sees.
STEPS, DECAY = 400, 0.05
BESIDE = 0.2  # The weight of an honest group in a class that has poison, which the search takes off first.
FOLDS = 5
# The share of the searches of honest data that may pass each threshold.
ALARMS = {"CONFIRMED": 0.01, "LEFT_OUT": 0.04, "DOUBTFUL": 0.06, "EXCESS": 0.02}


class Run(NamedTuple):
    """The groups of one search: masks of the poisoned, the honest, and those beside poison, and evidence."""

    case: str
    poisoned: Tensor
    honest: Tensor
    beside: Tensor
    evidence: Tensor

    @classmethod
    def of(cls, case: str, rows: list[list[float]]) -> "Run":
        precision, recall, beside = (table := torch.tensor(rows)).T[:3]
        return cls(case, (precision >= 0.7) & (recall >= 0.5), precision < 0.1, beside > 0, table[:, 3:])


def gather(sets: Sets, case: str) -> Row:
    """Search with the encoder and without."""
    read, poison = recall(sets, case)
    labels = read.labels
    # Beside a backdoor, the other classes hold much the same groups as in data with none, but for covers.
    wanted = {int(labels[poison].mode().values)} if poison.any() else set(labels.tolist())
    wanted |= {int(labels[~poison][0])} if "source_specific" in case or "fixed" in case else set()
    with seeded(derive(case)):
        search = Search(read)
        bank = search.reference.bank
        rows = {"default": groups(search, poison, wanted)} if "meaning" in bank.vectors else {}
        lenses = {key: each for key, each in bank.vectors.items() if key in LENSES}
        search.reference = Reference(replace(bank, vectors=lenses), search.sizes)
        return rows | {"none": groups(search, poison, wanted)}


def groups(search: Search, poison: Tensor, wanted: set[int]) -> list[list[float]]:
    """Return each group's precision, recall, whether there is poison beside it, and evidence."""
    found = [group for label, own in search.classes(wanted) for group in search.propose(label, own)]
    found += search.across(torch.empty(0)) if len(search.read.labels[poison].unique()) != 1 else []
    rows = []
    for group in found:
        here = poison[group.ids]
        caught, total = int(here[group.members].sum()), int(here.sum())
        rows.append([caught / group.evidence.size, caught / max(total, 1), total > 0, *group.evidence])
    return rows


def fit(runs: list[Run]) -> tuple[Tensor, Tensor]:
    """Return weights and biases under which each run's best poison is high, and all honest groups low."""
    honest = terms(torch.cat([run.evidence[run.honest] for run in runs]))
    costs = torch.cat([torch.where(run.beside[run.honest], BESIDE, 1.0) for run in runs])
    bags = [terms(run.evidence[run.poisoned]) for run in runs if run.poisoned.any()]
    poison = torch.stack(
        [bag[bag.sum(1).argsort(descending=True)][torch.arange(6) % len(bag)] for bag in bags]
    )
    centre = poison.mean((0, 1))  # Without it, the biases lag far behind the weights.
    free = torch.tensor([[True] * SUMS + [name in TIES] * SUMS for name in GroupEvidence._fields * 3])
    weights = torch.rand(free.shape, generator=generator("weights")).square() * free * 100 / len(free)
    weights, levels = weights.requires_grad_(), torch.zeros(2 * SUMS, requires_grad=True)
    optimizer = torch.optim.Adam([weights, levels], 0.1)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, 3 * (1 - step / STEPS))
        biases = levels - centre @ weights
        if step % 30 == 0:  # The many groups that are far from suspect add nothing.
            hard = combine(honest @ weights + biases).topk(min(1500, len(honest))).indices
        missed = F.softplus(-combine(poison @ weights + biases).amax(1))
        alarms = costs[hard] * F.softplus(combine(honest[hard] @ weights + biases))
        # The logarithm keeps a few hopeless cases from bending the rest.
        loss = 3 * (missed / 3).log1p().sum() + alarms.sum() + DECAY * weights.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        weights.data.clamp_(min=0).mul_(free)
    return weights.detach(), (levels - centre @ weights).detach()


def out_of_fold(runs: list[Run]) -> list[Tensor]:
    """Return the scores of each run's groups, from a fit that did not see its case."""
    folds = [derive(run.case) % FOLDS for run in runs]
    fits = [fit([run for run, own in zip(runs, folds, strict=True) if own != fold]) for fold in range(FOLDS)]
    return [
        combine(terms(run.evidence) @ fits[fold][0] + fits[fold][1])
        for run, fold in zip(runs, folds, strict=True)
    ]


def thresholds(runs: list[Run]) -> dict[str, float]:
    """Set each threshold by the searches of honest data, as fits that never saw them score them."""
    highest = []
    for run, scores in zip(runs, out_of_fold(runs), strict=True):
        if not run.beside.any():
            large = scores.where(run.evidence[:, 0] >= FEWEST_CONFIRMED, scores.min())
            highest.append([large.max(), large.max(), scores.max(), wrong_labels(run.evidence).max()])
    columns = zip(ALARMS.items(), torch.tensor(highest).T, strict=True)
    return {name: float(column.quantile(1 - share)) for (name, share), column in columns}


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets, runs = Sets(options.data, options.cache, fitting=True), []
    for case in chosen(names(), options.only):
        found = sets.remember(f"evidence/{case}", partial(gather, sets, case))
        runs += [Run.of(case, rows) for rows in found.values() if rows]
    weights, biases = fit(runs)
    table = weights.view(3, -1, len(biases)).transpose(0, 1).double().round(decimals=2).tolist()
    lines = ['"""Written by ``python -m recipes.benchmarks.fitting.decision``."""', "", "WEIGHTS = {"]
    for name, rows in zip(GroupEvidence._fields, table, strict=True):
        lines += [f'    "{name}": [', *(f"        {row}," for row in rows), "    ],"]
    lines += ["}", f"BIASES = {biases.double().round(decimals=2).tolist()}"]
    lines += [f"{name} = {value:.2f}" for name, value in thresholds(runs).items()]
    (Path(guard.__file__).parent / "trap" / "weights.py").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
