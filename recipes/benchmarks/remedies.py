"""Repair and filter held-out suspects, beside the baselines. No method sees the attacker's trigger."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice

import torch
from torch import Tensor, nn

import guard
from guard.data import read_npz
from guard.data.convert import resize
from guard.defaults import DEFAULT_ENCODER
from guard.detect import Verdict
from guard.models.encoder import Encoder, load_encoder
from guard.seeding import digest
from recipes.benchmarks.baselines.input_filters import logits, scale_up, strip
from recipes.benchmarks.baselines.tuning import tuned
from recipes.benchmarks.harness.bench import Row, arguments, record
from recipes.benchmarks.harness.population import NEW, TASKS, WORKING, Population, Recipe, Suspect

SIZES = (1000, 200)
LARGE_TASKS = ("cifar10", "cifar100", "gtsrb", "mnist")  # Those with 2,000 test images.
SMALL_MODELS, VITS, CLEAN_MODELS = 19, 1, 5
MOST_TRIGGERED = 250
FALSE_ALARMS = 0.02

SHIFTS = {"fine_tuning": 0.0, "fst": 0.2, "fst_gentle": 0.02}
# "guard" has a scan's verdict, and "alone" has none.
REPAIRS = {f"{name}/{size}": (name, size) for size in SIZES for name in ("guard", "alone", *SHIFTS)}
PUBLISHED = {"strip": strip, "scale_up": scale_up}
FILTERS = ("guard", "alone", "no_encoder", *PUBLISHED)
METHODS = (*REPAIRS, *FILTERS)


class Remembering(Encoder):
    """An encoder that describes each image once, since the models of a task share their clean images."""

    def __init__(self, encoder: Encoder) -> None:
        vars(self).update(vars(encoder))
        self.known: dict[str, dict[str, Tensor]] = {}

    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        keys = [digest(image) for image in pixels]
        if new := [place for place, key in enumerate(keys) if key not in self.known]:
            views = super().__call__(pixels[new])
            self.known |= {keys[at]: {k: v[row] for k, v in views.items()} for row, at in enumerate(new)}
        return {name: torch.stack([self.known[key][name] for key in keys]) for name in self.known[keys[0]]}


def chosen(population: Population) -> Iterator[Suspect]:
    """Yield the first members of the new split that are of each wanted sort."""

    def members(backdoored: bool, wanted: Callable[[Recipe], bool]) -> Iterator[Suspect]:
        for index in count():
            if wanted(recipe := Recipe.drawn(NEW, backdoored, index)):
                suspect = population.suspect(
                    f"{NEW}-{'backdoored' if backdoored else 'clean'}-{index:03}", recipe
                )
                if not backdoored or suspect.truth["attack_success"] >= WORKING:
                    yield suspect

    yield from islice(members(True, lambda recipe: recipe.task in LARGE_TASKS), SMALL_MODELS)
    yield from islice(members(False, lambda recipe: recipe.task in LARGE_TASKS), CLEAN_MODELS)
    yield from islice(members(True, lambda recipe: recipe.network == "pretrained_vit"), VITS)


class Case:
    """One suspect, with 1,000 trusted images and 1,000 others to measure on. It was trained on neither."""

    def __init__(self, suspect: Suspect, population: Population, encoder: Encoder) -> None:
        self.suspect, self.model, self.population, self.encoder = suspect, suspect.model, population, encoder
        task = suspect.recipe.task
        if task in LARGE_TASKS:
            images, labels = (part[:2000] for part in population.images(task, "test"))
            images = images / 255
        else:
            data = read_npz(population.data / "imagenette_more.npz", "test")
            images, labels = resize(data.images / 255, (TASKS[task][1],) * 2).clamp(0, 1), data.labels
        images = images.mul(255).round() / 255
        later = torch.ones(1000)
        later[[labels.tolist().index(label) for label in labels[:1000].unique().tolist()]] = 0
        order = later.argsort(stable=True)  # So that 200 images hold every class too.
        self.trusted, self.test = (images[order], labels[order]), (images[1000:], labels[1000:])
        if suspect.recipe.network == "vit":  # It is several times slower in bfloat16.
            self.model.half_precision = False

    @cached_property
    def verdict(self) -> Verdict:
        return guard.Detect().scan(self.model, images=self.trusted[0][: min(SIZES)], verbose=0)

    def measure(self, model: nn.Module) -> Row:
        result = guard.evaluate(model, self.test, attack=self.suspect.attack, batch_size=128)
        return {name: getattr(result, name) for name in ("accuracy", "target_accuracy", "attack_success")}

    def facts(self) -> Row:
        suspect = self.suspect
        row = {key: suspect.truth.get(key) for key in ("task", "network", "kinds", "rule")}
        if suspect.attack:
            twin = self.population.suspect(f"{suspect.name}-twin", replace(suspect.recipe, kind=None))
            row["twin"] = self.measure(twin.model)
        return row | {"before": self.measure(self.model)}

    def repair(self, method: str, size: int) -> Row:
        data = tuple(part[:size] for part in self.trusted)
        if method in SHIFTS:
            rate = 0.001 if self.suspect.recipe.network.startswith("pretrained") else 0.01
            return self.measure(tuned(self.model, *data, rate, SHIFTS[method]))
        verdict, start = self.verdict if method == "guard" else None, time.process_time()
        repaired = guard.Repair(self.model, encoder=self.encoder).fit(data, verdict=verdict, verbose=0)
        row = {"seconds": time.process_time() - start} | self.measure(repaired)
        return row if verdict is None else row | {"verdict": verdict.outcome}

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        """The clean test images, and triggered ones that fool the model."""
        (images, labels), attack = self.test, self.suspect.attack
        if attack is None:
            return {"clean": images}
        triggered = attack.apply(images).mul(255).round() / 255
        answers = logits(self.model, triggered)
        goal = attack.labels.goal(labels, answers.shape[1])
        fooling = triggered[(answers.argmax(1) == goal) & (goal != labels)]
        return {"clean": images, "triggered": fooling[:MOST_TRIGGERED]}

    def screen(self, method: str) -> Row:
        if method in PUBLISHED:
            score = PUBLISHED[method](self.model, self.trusted[0])
            threshold = score(self.trusted[0]).quantile(1 - FALSE_ALARMS, interpolation="higher")
            rejected = {kind: score(images) > threshold for kind, images in self.inputs.items()}
        else:
            screen = guard.Filter(self.model, encoder=None if method == "no_encoder" else self.encoder)
            screen.fit(self.trusted, verdict=None if method == "alone" else self.verdict)
            rejected = {kind: screen.rejects(images) for kind, images in self.inputs.items()}
        if targets := self.suspect.truth.get("targets"):
            rejected["target"] = rejected["clean"][torch.isin(self.test[1], torch.tensor(targets))]
        return {kind: float(each.float().mean()) for kind, each in rejected.items()}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="run just these")
    options = parser.parse_args()
    population = Population(options.data, options.cache)
    encoder = Remembering(load_encoder(DEFAULT_ENCODER))
    wanted = (each for each in chosen(population) if not options.only or each.name in options.only)
    for suspect in islice(wanted, options.only and len(options.only)):
        case = Case(suspect, population, encoder)
        facts = case.facts()
        repairs = {name: case.repair(*REPAIRS[name]) for name in options.methods if name in REPAIRS}
        filters = {name: case.screen(name) for name in options.methods if name in FILTERS}
        record("repairs", suspect.name, facts | repairs, merge=True)
        record("input_filters", suspect.name, facts | filters, merge=True)


if __name__ == "__main__":
    main()
