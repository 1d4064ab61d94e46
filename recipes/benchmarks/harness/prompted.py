"""The shadows and the suspects on which BProm is measured, each prompted in several ways."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard.data import crop_flip, read_npz
from guard.detect.border import Border, External, backpropagate_border, evolve_border
from guard.detect.plan import BPROM_STAGES
from guard.detect.shadows import ShadowRecipe
from guard.seeding import generator
from guard.training import pick_device
from recipes.benchmarks.harness.bench import Bench, Row
from recipes.benchmarks.harness.settings import ATTACKS, PRECISION, PREPROCESS

KINDS = ("badnets", "blend", "trojan", "bpp", "wanet", "adap_blend")  # Those of the paper's Table 5.
SHAPE = (3, 32, 32)
EPOCHS = 6
FIRST_SEED = 2000  # The readings that ship were chosen on models with seeds below 1,100.
CLEAN_IMAGES = 1000
GENERATIONS = (12, BPROM_STAGES[0].generations)
STARTS = ("grey", "random", "mapped")


@dataclass(frozen=True)
class Study:
    """The data, and the models that are made from it. Those with an odd index are backdoored."""

    data: Path
    external: Path
    cache: Path
    backbone: str
    images: int | None  # That a suspect trains on, if not all.

    def clean(self) -> tuple[Tensor, Tensor]:
        test = _bench(self.data, self.cache).test
        return test.images[:CLEAN_IMAGES] / 255, test.labels[:CLEAN_IMAGES]

    def shadow(self, index: int) -> Row:
        recipe, clean, device = ShadowRecipe(self.backbone, published=True), self.clean(), pick_device(None)
        seed = FIRST_SEED - 1 - index
        if index % 2:
            return self._prompt(recipe.train_backdoored(clean, clean, 10, seed, device)[0], seed)
        return self._prompt(recipe.train(*clean, 10, seed, device), seed)

    def suspect(self, index: int) -> Row:
        bench, seed, attack, kind = _bench(self.data, self.cache), FIRST_SEED + index, None, "clean"
        data = bench.train
        if index % 2:
            kind, target = KINDS[index // 2 % len(KINDS)], torch.randint(10, (), generator=generator(seed))
            attack, data, _ = bench.poison(replace(ATTACKS[kind], target=int(target)), seed)
        model = guard.Plain(bench.backbone(self.backbone, seed), preprocess=PREPROCESS, seed=seed)
        model.compile(precision=PRECISION)
        data = data.images[: self.images], data.labels[: self.images]
        model.fit(data, epochs=EPOCHS, batch_size=128, augment=partial(crop_flip, padding=0), verbose=0)
        model.to(pick_device(None), memory_format=torch.channels_last).requires_grad_(False)
        result = model.evaluate(bench.test, attack=attack, batch_size=500)
        row = {key: getattr(result, key) for key in ("accuracy", "target_accuracy", "attack_success")}
        return row | {"kind": kind} | self._prompt(model, seed)

    def remembered(self, role: str, index: int) -> Row:
        measure = partial(getattr(self, role), index)
        return _bench(self.data, self.cache).remember(f"bprom-{self.backbone}-{role}-{index}", measure)

    def _prompt(self, model: nn.Module, seed: int) -> Row:
        """Return the questions × classes probabilities under every start and every optimiser."""
        external, scores, found = read_external(self.external), _quick(model.eval()), {}
        for name in STARTS:
            start = Border(SHAPE, external.images.shape[2:]).requires_grad_(False)
            order = torch.arange(10)
            if name == "random":
                start.values.normal_(0, 2, generator=generator("start"))
            if name == "mapped":  # Each external class takes the output that it already favours.
                votes = F.one_hot(external.labels).T.float() @ scores(start(external.images)).softmax(1).cpu()
                order = torch.from_numpy(linear_sum_assignment(votes, maximize=True)[1])
            aimed = External(external.images, order[external.labels])

            def ask(images: Tensor) -> Tensor:
                return scores(images).log_softmax(1).cpu()

            for optimiser, border in _borders(scores, ask, aimed, start, seed):
                answers = ask(border(external.questions)).exp()[:, order]
                found[f"{name}/{optimiser}"] = answers.double().round(decimals=4).tolist()
        return {"confidences": found}


def _borders(
    scores: Callable[[Tensor], Tensor],
    ask: Callable[[Tensor], Tensor],
    task: External,
    start: Border,
    seed: int,
) -> Iterator[tuple[str, Border]]:
    for generation, border in enumerate(islice(evolve_border(ask, task, start, seed), max(GENERATIONS)), 1):
        if generation in GENERATIONS:
            yield f"cma_{generation}", border
    yield "gradients", backpropagate_border(scores, task, start.to(pick_device(None)), seed)


def _quick(model: nn.Module) -> Callable[[Tensor], Tensor]:
    device = pick_device(None)

    def scores(images: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=PRECISION != "float32"):
            return model(images.to(device)).float()

    return scores


_bench = cache(Bench)


@cache
def read_external(path: Path) -> External:
    return External.prepare(read_npz(path), SHAPE, 10, 0)
