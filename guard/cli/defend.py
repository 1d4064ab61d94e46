"""``guard defend``: from a folder of images to a model, a list of suspects and a report."""

import json
from argparse import Namespace
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from guard.callbacks import BackupAndRestore
from guard.cli import Result, findings, inputs, output
from guard.cli.defend_page import defend_page
from guard.data import Preprocess, crop_flip, require_unit_range
from guard.data.stored import Stored
from guard.defend import Defend
from guard.loading import load_report
from guard.models import factory
from guard.reports import sheet
from guard.seeding import seeded
from guard.storage import write_atomically
from guard.training import pick_device
from guard.training.progress import say
from guard.training.ranks import join
from guard.trap import Report, audit
from guard.trap.decisions import read_decisions

PRODUCTS = ("model.guard", "history.csv", "suspects.csv", "report.html", "summary.json")
EXPORTS = {"timm": Defend.export_timm, "transformers": Defend.export_transformers}


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    pretrained = factory.names_weights(options.backbone) if options.pretrained is None else options.pretrained
    config = factory.configuration(options.backbone, pretrained)
    if options.onnx and not find_spec("onnxscript"):
        raise ModuleNotFoundError("--onnx needs the export extra: pip install onnx onnxscript")
    stored = Stored(options.data)
    report = load_report(options.report) if options.report else None
    rows = read_decisions(options.decisions) if options.decisions else None
    library = factory.library_of(options.backbone)
    products = [out / name for name in (*PRODUCTS, library)]
    output.require_apart(out, options.data, products)
    leads = join(pick_device(options.device)).leads  # Under torchrun, one rank writes and reports.
    tell = say if leads else lambda text: None
    if leads:
        if options.onnx and (out / "model.onnx").exists() and not _holds_own_export(out):
            raise FileExistsError(f"{out / 'model.onnx'} is not this folder's export. Move it away first.")
        output.refuse_to_replace(products, work, options.overwrite)

    shape = stored.shape(options.size or config.input_size[-1])
    side = options.size or factory.fitting_size(options.backbone, pretrained, shape)
    tell(f"Reading {options.data}...")
    held_out = [part for part in ("val", "test") if part in stored.parts][:1]
    train, *validation = stored.read_all(["train", *held_out], shape, inputs.class_names(options))
    train.class_names = inputs.names_of(train)
    if leads:
        inputs.announce(stored, dict(zip(["train", *held_out], [train, *validation], strict=True)))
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
        backbone,
        preprocess=Preprocess(mean, std, [side, side]),
        encoder=options.encoder,
        seed=options.seed,
        device=options.device,
    )
    tell(f"Training {options.backbone} at {side} pixels on {len(train):,} images...")

    settings = output.settings_of(options, inputs.stamp(train), train.labels, rows)

    def reviewed() -> Report | None:
        if rows is None:
            return report
        return (
            report or audit(train, encoder=options.encoder, seed=options.seed, device=options.device)
        ).with_rows(rows, "train")

    def fit(progress: Path) -> None:
        model.fit(
            train,
            report=reviewed(),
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
        summary = _write(model, findings.Part("train", train, model.report, options.data), options, progress)
    lines = [str(model.report)]
    if summary["val_accuracy"] is not None:
        lines.append(f"Accuracy on the {held_out[0]} part: {summary['val_accuracy']:.1%}.")
    others = sorted({*EXPORTS, "model.onnx"} - {library, options.onnx and "model.onnx"})
    lines += [f"{out / n} was left as it is. It is not this model." for n in others if (out / n).exists()]
    return Result("\n".join([*lines, f"Wrote the model and {out / 'report.html'}."]), summary)


def _write(model: Defend, part: findings.Part, options: Namespace, progress: Path) -> dict[str, Any]:
    assert model.history is not None
    out, history, export = options.out, model.history.history, progress / "model.onnx"
    if options.onnx:
        model.export_onnx(export)
    if _holds_own_export(out):  # An earlier run's export must not pass for this model.
        (out / "model.onnx").unlink()
    model.save(out / "model.guard")
    epochs = [[epoch, *values] for epoch, values in enumerate(zip(*history.values(), strict=True), 1)]
    write_atomically(out / "history.csv", sheet(["epoch", *history], epochs))
    write_atomically(out / "suspects.csv", findings.suspects_sheet([part]))
    write_atomically(out / "report.html", defend_page(model, part, options))
    summary = findings.summary_of([part]) | {
        "val_accuracy": history["val_accuracy"][-1] if "val_accuracy" in history else None,
        "backbone": options.backbone,
        "image_shape": model.backbone_shape,
        "onnx_sha256": sha256(export.read_bytes()).hexdigest() if options.onnx else None,
    }
    output.write_json(out / "summary.json", summary)
    library = factory.library_of(options.backbone)
    EXPORTS[library](model, out / library)
    if options.onnx:
        export.replace(out / "model.onnx")
    return summary


def _holds_own_export(out: Path) -> bool:
    """Whether the folder's model.onnx is the one that its summary.json records."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        recorded = json.loads((out / "summary.json").read_bytes())["onnx_sha256"]
        return bool(recorded == sha256((out / "model.onnx").read_bytes()).hexdigest())
    return False
