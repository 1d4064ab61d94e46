"""``guard evaluate``: measure a model on labelled data."""

import math
from argparse import Namespace
from dataclasses import asdict

from guard.cli import Result, inputs, models
from guard.cli.attack_options import attack_of
from guard.data.stored import Stored
from guard.metrics import evaluate


def run(options: Namespace) -> Result:
    model, stored = models.open_model(options), Stored(options.data)
    channels, height, width = model.shape_for(stored, attacked=bool(options.attack))
    names = inputs.class_names(options) or model.class_names
    shape = channels, options.size or height, options.size or width
    data = stored.read(options.part, shape, names, model.pixel_range)
    attack = attack_of(options, inputs.names_of(data)) if options.attack else None
    inputs.announce(stored, {options.part: data})
    result = evaluate(model, data, attack=attack, class_names=names)
    figures = asdict(result) | {"per_class": [None if math.isnan(v) else v for v in result.per_class]}
    known = {key: None if isinstance(v, float) and math.isnan(v) else v for key, v in figures.items()}
    return Result(str(result), known | {"class_names": inputs.names_of(data)})
