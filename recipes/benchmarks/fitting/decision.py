"""Fit the trap's decision on drawn backdoors and on data with none, and write guard/trap/weights.py.

It sees the kinds in ``guard.attacks.TUNING``, the attacks in ``FIXED``, and the first images of each set.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import guard
from guard.attacks import TUNING, draw
from guard.data import as_feed, survey
from guard.seeding import derive, seeded
from guard.training import pick_device
from guard.trap.context import Context
from guard.trap.decision import terms
from guard.trap.evidence import GroupEvidence
from guard.trap.lenses import LENSES
from guard.trap.search import Search
from guard.trap.trap import Trap
from recipes.benchmarks.harness.audits import FLAWS, SIZES, Poisoned, Sets, arguments, chosen, poisoned
from recipes.benchmarks.harness.bench import Row
from recipes.benchmarks.harness.settings import ATTACKS, VARIANTS

SETS = [*SIZES, "digits"]
SEED = 1000
ALARM = 0.5  # The weight of an honest group, beside that of a backdoor.
DECAY = 0.01
# Honest groups stand out more in more data. These run without the encoder.
LARGE = {"cifar10": 10_000, "gtsrb": 7000, "mri": 1800}
# What ``draw`` does not give: cover samples, triggers that differ in training, and high rates.
FIXED = {
    "cifar10": (
        "adap_blend",
        "adap_patch",
        "bpp",
        "refool",
        "wanet",
        "sig",
        "badnets_50%",
        "badnets_all_to_all",
    ),
    "gtsrb": ("wanet", "refool"),
    "digits": ("badnets", "adap_patch", "badnets_50%"),
}


def cases() -> list[str]:
    flawed = [f"{name}/{flaw}" for flaw in (*FLAWS, "watermark") for name in SETS]
    drawn = [f"{name}/{kind}" for kind in TUNING for name in SETS]
    fixed = [f"{name}/fixed_{kind}" for name, kinds in FIXED.items() for kind in kinds]
    return [*fixed, *flawed, *drawn, *(f"{name}/large" for name in LARGE)]


def gather(sets: Sets, case: str) -> Row:
    """Search with the encoder and without. Each group's row is its precision, recall and evidence."""
    (name, kind), seed = case.split("/"), SEED + derive(case) % 1000
    if kind in TUNING:
        backdoor = draw(seed, sets.train(name).labels, kinds=[kind])
        data = poisoned(sets.train(name), backdoor.attack, backdoor.rate)
    elif setting := (ATTACKS | VARIANTS).get(kind.removeprefix("fixed_")):
        target = None if setting.target is None else (setting.target + 3) % 10
        attack = guard.attacks.get(setting.attack, target=target, seed=seed, **setting.options)
        data = poisoned(sets.train(name), attack, setting.rate, setting.cover_rate)
    else:
        data = sets.flawed(name, kind, seed, LARGE[name] if kind == "large" else None)
    encoder = None if kind == "large" else sets.encoder_for(name)
    with seeded(seed):
        # Beside a drawn backdoor, the other classes hold much the same groups as in data with none.
        labels = data.data.labels
        wanted = (
            [int(labels[data.poison].mode().values), int(labels[0])] if kind in TUNING else labels.tolist()
        )
        feed = as_feed(data.data)
        search = Trap(feed, survey(feed), Context(pick_device(None), seed, encoder=encoder)).search
        rows = {"default": groups(search, data, wanted)} if encoder else {}
        lenses = {key: each for key, each in search.reference.vectors.items() if key in LENSES}
        search.consult(replace(search.reference, vectors=lenses))
        return rows | {"none": groups(search, data, wanted)}


def groups(search: Search, case: Poisoned, wanted: list[int]) -> list[list[float]]:
    found = [
        group for label, own in search.classes() if label in wanted for group in search.propose(label, own)
    ]
    found += search.across(torch.empty(0))
    rows = []
    for group in found:
        poison = case.poison[group.ids]
        caught = float(poison[group.members].sum())
        rows.append([caught / group.evidence.size, caught / max(int(poison.sum()), 1), *group.evidence])
    return rows


def fit(runs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return weights and biases under which each run's best poison is high, and all honest groups low.

    Each sum first learns one sort of poison by itself, so that none is left idle: that with wrong labels,
    that with right ones, and that whose trigger also occurs under other labels.
    """
    honest = terms(torch.cat([run[run[:, 0] < 0.1, 2:] for run in runs]))
    bags = [bag[torch.arange(32) % len(bag)] for run in runs if len(bag := run[is_poison(run), 2:])]
    poison, usual = terms(torch.stack(bags)), GroupEvidence(*torch.stack(bags).median(1).values.T)
    tied, wrong = usual.enrichment >= 8, usual.foreign >= 0.4
    start = torch.ones(honest.shape[1], 1), torch.tensor([-0.6 * honest.shape[1]])
    sums = [descend(poison[sort], honest, *start) for sort in (tied & wrong, tied & ~wrong, ~tied)]
    return descend(poison, honest, *(torch.cat(part, -1) for part in zip(*sums, strict=True)))


def descend(poison: Tensor, honest: Tensor, weights: Tensor, biases: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression, in which any one of a run's groups of poison will do."""
    centre = poison.mean((0, 1))  # Without it, the biases lag far behind the weights.
    weights, levels = weights.clone().requires_grad_(), (biases + centre @ weights).requires_grad_()
    optimizer = torch.optim.Adam([weights, levels], 0.05)
    for step in range(800):
        biases = levels - centre @ weights
        if step % 25 == 0:  # The many groups that are far from suspect add nothing.
            hard = honest[(honest @ weights + biases).amax(1).topk(min(1000, len(honest))).indices]
        missed = F.softplus(-(poison @ weights + biases).amax((1, 2)))
        alarms = F.softplus((hard @ weights + biases).amax(1))
        # The logarithm keeps a few hopeless cases from bending the rest.
        loss = 3 * (missed / 3).log1p().sum() + ALARM * alarms.sum() + DECAY * weights.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        weights.data.clamp_(min=0)
    return weights.detach(), (levels - centre @ weights).detach()


def is_poison(run: Tensor) -> Tensor:
    return (run[:, 0] >= 0.7) & (run[:, 1] >= 0.4)


def highest(run: Tensor, weights: Tensor, biases: Tensor) -> float:
    return float((terms(run[:, 2:]) @ weights + biases).max()) if len(run) else -torch.inf


def main() -> None:
    options = arguments(__doc__).parse_args()
    sets, runs = Sets(options.data, options.cache, fitting=True), []
    for case in chosen(cases(), options.only):
        found = sets.remember(f"groups/{case}", partial(gather, sets, case))
        runs += [torch.tensor(rows) for rows in found.values() if rows]
        print(case, flush=True)
    weights, biases = fit(runs)
    honest = torch.tensor([highest(run[run[:, 0] < 0.1], weights, biases) for run in runs])
    confirmed, doubtful = float(honest.max()) + 0.5, float(honest.quantile(0.95))
    table = weights.view(2, -1, len(biases)).transpose(0, 1).double().round(decimals=2).tolist()
    lines = [f'    "{name}": {row},' for name, row in zip(GroupEvidence._fields, table, strict=True)]
    (Path(guard.__file__).parent / "trap" / "weights.py").write_text(
        '"""Written by ``python -m recipes.benchmarks.fitting.decision``."""\n\n'
        + "\n".join(["WEIGHTS = {", *lines, "}"])
        + f"\nBIASES = {biases.double().round(decimals=2).tolist()}"
        + f"\nCONFIRMED = {confirmed:.2f}\nDOUBTFUL = {doubtful:.2f}\n"
    )


if __name__ == "__main__":
    main()
