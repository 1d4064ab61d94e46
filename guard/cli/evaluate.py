"""``guard evaluate``: measure a model on labelled data."""

import math
from argparse import Namespace
from dataclasses import asdict

from guard import attacks
from guard.cli import Result, inputs, models
from guard.data.stored import Stored
from guard.metrics import evaluate


def run(options: Namespace) -> Result:
    model, stored = models.open_model(options), Stored(options.data)
    attack = attacks.load(options.attack) if options.attack else None
    shape = model.input_shape
    if not all(shape):
        shape = tuple(size or usual for size, usual in zip(shape, stored.shape(), strict=True))
    names = inputs.class_names(options) or model.class_names
    shape = shape[0], options.size or shape[1], options.size or shape[2]
    data = stored.read(options.part, shape, names, model.pixel_range)
    inputs.announce(stored, {options.part: data})
    result = evaluate(model, data, attack=attack, class_names=names)
    figures = asdict(result) | {"per_class": [None if math.isnan(v) else v for v in result.per_class]}
    known = {key: None if isinstance(v, float) and math.isnan(v) else v for key, v in figures.items()}
    return Result(str(result), known | {"class_names": inputs.names_of(data)})
