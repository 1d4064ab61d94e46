"""Keep what the lenses and the encoder see of each case, so that a changed search is quick to fit again."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from guard.data import as_feed
from guard.models.encoder import Encoder
from guard.training import pick_device
from guard.trap.bank import Reader, describe
from guard.trap.context import Context
from guard.trap.lenses import Features
from recipes.benchmarks.fitting.cases import LARGE, make
from recipes.benchmarks.harness.audits import Sets


class Recalled(Reader):
    """Reads from features that are at hand."""

    def __init__(self, features: Features, labels: Tensor) -> None:
        self.known, self.labels, self.whiteners = features, labels, {}
        self.view, self.context = (
            as_feed((torch.zeros(len(labels), 1, 1, 1), labels)),
            Context(pick_device(None)),
        )

    def features(self, ids: Tensor) -> Features:
        return {name: each[ids].to(self.context.device, torch.float32) for name, each in self.known.items()}


def recall(sets: Sets, case: str) -> tuple[Recalled, Tensor]:
    """Return a reader of a case, and a mask of its poison."""
    name, large = case.split("/")[0], case.endswith("/large")
    images = sets.train(name, LARGE[name] if large else None).images

    def described(images: Tensor) -> Features:
        return _described(images, None if large else sets.encoder_for(name))

    def changes() -> Features:
        data, poison = make(sets, case)
        places = {key: index for index, key in enumerate(sets.encoder.keys(images))}
        rows = torch.tensor([places.get(key, -1) for key in sets.encoder.keys(data.images)])
        altered = described(data.images[rows < 0]) if (rows < 0).any() else {}
        return {"rows": rows, "labels": data.labels, "poison": poison, **altered}

    whole = _kept(sets.cache / f"features-{name}-{len(images)}", partial(described, images))
    own = _kept(sets.cache / f"features-{case.replace('/', '-')}", changes)
    features = {lens: each[own["rows"]] for lens, each in whole.items()}
    for lens in features.keys() & own.keys():
        features[lens][own["rows"] < 0] = own[lens]
    return Recalled(features, own["labels"]), own["poison"]


def _described(images: Tensor, encoder: Encoder | None) -> Features:
    parts = [describe(batch.to(pick_device(None)) / 255, encoder) for batch in images.split(64)]
    return {name: torch.cat([part[name] for part in parts]).half().cpu() for name in parts[0]}


def _kept(path: Path, work_out: Callable[[], Features]) -> Features:
    if not path.exists():
        save_file({name: each.contiguous() for name, each in work_out().items()}, path)
    return load_file(path)
