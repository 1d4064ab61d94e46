"""``guard calibrate``: fit a detector and save it."""

from argparse import Namespace
from pathlib import Path

import torch
from torch.utils.data import Subset

from guard import storage
from guard.blackbox import budget_for
from guard.cli import Result, inputs, models, output
from guard.data import read
from guard.data.stored import Stored
from guard.detect import Detect
from guard.seeding import generator
from guard.training.progress import say


def run(options: Namespace) -> Result:
    out, stored = options.out, Stored(options.data)
    if out.is_dir():
        raise IsADirectoryError(f"--out names the detector's file, but {out} is a folder.")
    if out.exists():
        _require_detector(out)
    work = out.with_name(f"{output.UNFINISHED}-{out.name}")
    output.refuse_to_replace([out], work, options.overwrite)
    model = models.open_local(options.model, preprocess=torch.clone) if options.model else None
    channels, height, width = model.shape_for(stored) if model else stored.shape()
    shape = 1 if options.grey else channels, options.size or height, options.size or width
    part = options.part or stored.trusted_part
    data = stored.read(part, shape, inputs.class_names(options) or (model.class_names if model else None))
    names = data.class_names = inputs.names_of(data)
    inputs.announce(stored, {part: data})
    chosen = torch.randperm(len(data), generator=generator(options.seed, "images"))[: options.images]
    external = read(options.external, size=min(shape[1:])) if options.external else None
    say(f"Making {2 * options.shadows} shadow models from {len(chosen):,} images...")
    # The cache knows each shadow by its data and seed, so any rerun can share it.
    with output.workspace(work, "shadows", options.overwrite) as progress:
        detector = Detect(
            **{key: vars(options)[key] for key in ("method", "backbone", "shadows", "seed", "device")}
        )
        clean = Subset(data, chosen.sort().values.tolist())
        detector.fit(clean, external, classes=len(names), cache=progress, jobs=options.jobs).save(out)
    assert detector.meta is not None
    queries = budget_for(detector.meta.probe.most_queries(detector.meta.stages))
    summary = {"detector": str(out), "images": len(chosen), "image_shape": detector.meta.probe.shape}
    text = f"Wrote {out}, for {shape[1]}×{shape[2]} pixels. A whole scan needs a budget of up to {queries:,}."
    return Result(text, summary | {"class_names": names, "shadows": options.shadows, "queries": queries})


def _require_detector(path: Path) -> None:
    """Only a detector is ever replaced: any other file may be the user's data, or a model."""
    try:
        storage.load(path, "detector")
    except ValueError as error:
        raise FileExistsError(f"{path} exists, and is not a detector. Choose another --out.") from error
