"""``guard defend``: from a folder of images to a model, a list of suspects and a report."""

from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from guard.callbacks import BackupAndRestore
from guard.cli import Result, inputs, output
from guard.cli.defend_page import defend_page
from guard.data import Preprocess, crop_flip, require_unit_range
from guard.data.stored import Stored
from guard.defend import Defend
from guard.models import factory
from guard.reports import sheet
from guard.seeding import seeded
from guard.storage import write_atomically
from guard.training import pick_device
from guard.training.progress import say
from guard.training.ranks import join

PRODUCTS = ("model.guard", "history.csv", "suspects.csv", "report.html", "summary.json", "timm", "model.onnx")


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    pretrained = "." in options.backbone if options.pretrained is None else options.pretrained
    config = factory.configuration(options.backbone, pretrained)
    if options.onnx and not find_spec("onnxscript"):
        raise ModuleNotFoundError("--onnx needs the export extra: pip install onnx onnxscript")
    stored = Stored(options.data)
    output.require_apart(out, options.data)
    leads = join(pick_device(options.device)).leads  # Under torchrun, one rank writes and reports.
    if leads:
        output.refuse_to_replace([out / name for name in PRODUCTS], work, options.overwrite)

    shape = stored.shape(options.size or config.input_size[-1])
    side = options.size or factory.fitting_size(options.backbone, pretrained, shape)
    say(f"Reading {options.data}...")
    held_out = [part for part in ("val", "test") if part in stored.parts][:1]
    train, *validation = stored.read_all(["train", *held_out], shape, inputs.class_names(options))
    train.class_names = inputs.names_of(train)
    sample = torch.stack([train[i][0] for i in range(0, len(train), max(1, len(train) // 256))])
    require_unit_range(sample, "Save them as uint8, or as floats in [0, 1].")
    if pretrained and len(config.mean) == shape[0]:
        mean, std = list(config.mean), list(config.std)
    else:
        mean, std = sample.mean((0, 2, 3)).tolist(), sample.std((0, 2, 3)).clamp(min=1e-3).tolist()
    with seeded(options.seed, "weights"):
        backbone = factory.create(
            options.backbone, pretrained, max(2, len(train.class_names)), shape[0], side
        )
    model = Defend(
        backbone, preprocess=Preprocess(mean, std, [side, side]), seed=options.seed, device=options.device
    )
    say(f"Training {options.backbone} at {side} pixels on {len(train):,} images...")

    settings = output.settings_of(options, inputs.stamp(train), train.labels)

    def fit(progress: Path) -> None:
        model.fit(
            train,
            epochs=options.epochs,
            batch_size=options.batch_size,
            validation_data=validation[0] if validation else None,
            augment=partial(crop_flip, padding=min(shape[1:]) // 8, flip=options.flip),
            callbacks=[BackupAndRestore(str(progress), delete_checkpoint=False)],
        )

    if not leads:
        fit(work)
        raise SystemExit
    with output.workspace(work, settings, options.overwrite) as progress:
        fit(progress)
        output.claim(work)
        summary = _write(model, train, options, out)
    lines = [str(model.report)]
    if summary["val_accuracy"] is not None:
        lines.append(f"Accuracy on the {held_out[0]} part: {summary['val_accuracy']:.1%}.")
    return Result("\n".join([*lines, f"Wrote the model and {out / 'report.html'}."]), summary)


def _write(model: Defend, data: inputs.Images, options: Namespace, out: Path) -> dict[str, Any]:
    assert model.history is not None
    report, history, names = model.report, model.history.history, inputs.names_of(data)
    model.save(out / "model.guard")
    epochs = [[epoch, *values] for epoch, values in enumerate(zip(*history.values(), strict=True), 1)]
    write_atomically(out / "history.csv", sheet(["epoch", *history], epochs))
    status = report.status
    listed = [int(i) for i in np.argsort(-report.scores, kind="stable") if status[i] != "fit"]
    rows = [
        {
            "index": index,
            "file": inputs.file_name(data, index, options.data),
            "label": names[data.labels[index]],
            "score": round(float(report.scores[index]), 4),
            "status": str(status[index]),
        }
        for index in listed
    ]
    header = ["index", "file", "label", "score", "status"]
    write_atomically(out / "suspects.csv", sheet(header, ([row[key] for key in header] for row in rows)))
    summary = {
        "outcome": report.outcome,
        "poisoned": report.poisoned,
        "inconclusive": report.inconclusive,
        "targets": report.targets,
        "doubtful": report.doubtful,
        "class_names": names,
        "samples": len(data),
        "suspects": [row for row in rows if row["status"] == "poisoned"],
        "val_accuracy": history["val_accuracy"][-1] if "val_accuracy" in history else None,
        "backbone": options.backbone,
        "image_shape": model.backbone_shape,
    }
    write_atomically(out / "report.html", defend_page(model, data, rows, options))
    output.write_json(out / "summary.json", summary)
    model.export_timm(out / "timm")
    if options.onnx:
        model.export_onnx(out / "model.onnx")
    else:  # An earlier run's export must not pass for this model.
        (out / "model.onnx").unlink(missing_ok=True)
    return summary
