"""Try BProm's own signal in several readings, on the zoo's first 20 suspects and ten shadows of each kind."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard.data import read_npz
from guard.data.convert import resize
from guard.detect.border import BATCH_SIZE, Border, External, learn_border
from guard.detect.forest import Forest
from guard.seeding import generator
from recipes.benchmarks.harness.auditor import CLEAN_IMAGES
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record
from recipes.benchmarks.harness.suspects import build, manifest
from recipes.benchmarks.tables.zoo import IMPLANTED, VARIED

SHADOWS = 20
SHAPE = (3, 32, 32)
GRADIENT_STEPS = 120


@dataclass(frozen=True)
class Reading:
    width: int = 4
    generations: int = 12
    mapped: bool = False  # Each external class takes the output that it already favours.
    gradients: bool = False  # As in the paper, shadows are prompted by backpropagation.


READINGS = {
    "default": Reading(),
    "border_2": Reading(width=2),
    "border_8": Reading(width=8),
    "three_times_longer": Reading(generations=36),
    "mapped_outputs": Reading(mapped=True),
    "gradients_for_shadows": Reading(gradients=True),
}


def by_gradient(ask: Callable[[Tensor], Tensor], external: External, seed: int) -> Border:
    border, random = Border(SHAPE, external.images.shape[2:]), generator(seed, "border")
    optimizer = torch.optim.Adam(border.parameters(), 0.2)
    for _ in range(GRADIENT_STEPS):
        chosen = external.draw(BATCH_SIZE, random)
        optimizer.zero_grad()
        F.nll_loss(ask(border(external.images[chosen])), external.labels[chosen]).backward()
        optimizer.step()
    return border.requires_grad_(False)


def prompted(model: nn.Module, external: External, reading: Reading, seed: int, is_shadow: bool) -> Tensor:
    """Return questions × classes probabilities."""
    order = torch.arange(10)
    if reading.mapped:
        grey = Border(SHAPE, external.images.shape[2:]).requires_grad_(False)
        votes = F.one_hot(external.labels).T.float() @ model(grey(external.images)).softmax(1)
        order = torch.from_numpy(linear_sum_assignment(votes, maximize=True)[1])

    def ask(images: Tensor) -> Tensor:
        return torch.cat([model(part) for part in images.split(BATCH_SIZE)]).log_softmax(1)[:, order]

    if is_shadow and reading.gradients:
        border = by_gradient(ask, external, seed)
    else:
        border = learn_border(ask, external, SHAPE, reading.generations, seed)
    return ask(border(external.questions)).exp()


def order_free(confidences: Tensor) -> Tensor:
    """Features that do not say which class is which: sorted confidences, and sorted class means."""
    ranked = confidences.sort(2).values
    return torch.cat([ranked.mean(1), ranked.std(1), confidences.mean(1).sort(1).values], 1)


def run(bench: Bench, outside: Path, reading: Reading) -> Row:
    clean, source = (bench.test.images[:CLEAN_IMAGES], bench.test.labels[:CLEAN_IMAGES]), read_npz(outside)
    school, _ = guard.Detect()._prepare(clean, source, None, bench.cache / "shadows")
    external = External(
        resize(source.images[:1000] / 255, [32 - 2 * reading.width] * 2), source.labels[:1000]
    )
    built = [(build(bench, entry), "case" in entry) for entry in list(manifest().values())[:VARIED]]
    kept = [(model, bad) for (model, _, true), bad in built if not bad or true["attack_success"] >= IMPLANTED]
    shadows = torch.stack([prompted(school.shadow(i), external, reading, i, True) for i in range(SHADOWS)])
    suspects = torch.stack([prompted(model, external, reading, 0, False) for model, _ in kept])
    truth = [bad for _, bad in kept]
    accuracy = (suspects.argmax(2) == external.labels[: suspects.shape[1]]).float().mean(1)
    row = {"prompted_accuracy": float(accuracy.mean()), "low_accuracy": roc_auc_score(truth, -accuracy)}
    for name, features in (("forest", partial(torch.flatten, start_dim=1)), ("order_free", order_free)):
        forest, _ = Forest.fit(features(shadows), torch.arange(SHADOWS) % 2 == 1, 0)
        row[name] = roc_auc_score(truth, [forest.score(each) for each in features(suspects)])
    return row


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, required=True, help="an .npz of ten unrelated classes")
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    for name in options.only or READINGS:
        measure = partial(run, bench, options.external, READINGS[name])
        record("bprom", name, bench.remember(f"bprom-{name}", measure))


if __name__ == "__main__":
    main()
