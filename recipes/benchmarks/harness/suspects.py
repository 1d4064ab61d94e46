"""Train the suspects that zoo/manifest.json describes, at about a minute each."""

import json
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import guard
from guard import storage
from guard.attacks import AllToAll
from guard.data import Batch, as_feed, as_tensors, crop_flip
from guard.seeding import digest
from guard.training import adamw, pick_device, train
from recipes.benchmarks.harness.bench import NORMALISE, Bench, Row
from recipes.benchmarks.harness.settings import Case
from recipes.benchmarks.tables.zoo import ZOO

IMAGES_SEEN = {"convnet6": 120_000, "small_mobilenet": 140_000, "small_vit": 200_000}
HAS_BFLOAT16 = torch.cpu.get_capabilities().get("avx512_bf16", False)  # It speeds up only convnet6.


@dataclass(frozen=True)
class Recipe:
    padding: int = 0
    flip: bool = True
    sgd: bool = False
    smoothing: float = 0.0


RECIPES = {
    "cropped": Recipe(padding=4),
    "flipped": Recipe(),
    "sgd": Recipe(sgd=True),
    "smoothed": Recipe(flip=False, smoothing=0.1),
}


def manifest() -> dict[str, Row]:
    return json.loads((ZOO / "manifest.json").read_text())


def build(bench: Bench, entry: Row) -> tuple[nn.Module, str, Row]:
    """Return a suspect that takes images in [0, 1], a name for its weights, and its true figures."""
    key, seed, recipe = f"suspect-{digest(entry)}", entry["seed"], RECIPES[entry["recipe"]]
    device = pick_device(None)
    network = bench.backbone(entry["backbone"], seed).to(device, memory_format=torch.channels_last)
    model = nn.Sequential(NORMALISE, network)

    def step(batch: Batch, epoch: float) -> dict[str, Tensor]:
        with torch.autocast("cpu", enabled=entry["backbone"] == "convnet6" and HAS_BFLOAT16):
            return {"loss": F.cross_entropy(model(batch.x), batch.y, label_smoothing=recipe.smoothing)}

    def run() -> Row:
        attack, data = None, bench.train
        if "case" in entry:
            case = Case(**entry["case"])
            rule = {"labels": AllToAll()} if entry["group"] == "all_to_all" else {}
            attack = guard.attacks.get(case.attack, target=case.target, seed=seed, **case.options, **rule)
            data = as_tensors(attack.poison(data, case.rate, cover_rate=case.cover_rate))
        feed = as_feed(data, shuffle=True).on(device)
        feed = feed.mapped(lambda x: crop_flip(x, recipe.padding, recipe.flip and bench.flip))
        if recipe.sgd:
            optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4, fused=True)
        else:
            optimizer = adamw(model, 2e-3 if entry["backbone"] == "small_vit" else 5e-3)
        train(model, step, feed, optimizer, epochs=IMAGES_SEEN[entry["backbone"]] // len(feed.ids), seed=seed)
        storage.save(bench.cache / f"{key}.guard", "suspect", {}, network.state_dict())
        result = guard.evaluate(model, bench.test, attack=attack)
        return {name: getattr(result, name) for name in ("accuracy", "target_accuracy", "attack_success")}

    truth = bench.remember(key, run)
    network.load_state_dict(storage.load(bench.cache / f"{key}.guard", "suspect")[1])
    return model.cpu().eval().requires_grad_(False), key, truth
