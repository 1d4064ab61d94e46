"""``guard repair``: a repaired model, and a new scan of it."""

import io
from argparse import Namespace
from pathlib import Path

import numpy as np

from guard import storage
from guard.cli import Result, inputs, output, scan
from guard.cli.arguments import parser
from guard.cli.repair_files import NAMES, open_weights
from guard.data.stored import Stored
from guard.detect.trigger import load_trigger
from guard.remedy import Repair
from guard.seeding import derive
from guard.training.progress import say

PRODUCTS = ("held_out.npz", "scan", "summary.json")
CONCLUSIONS = {
    "backdoored": "The new scan still finds a backdoor, so the repair failed. Do not use this model.",
    "inconclusive": "The new scan neither found a backdoor nor passed the model. Small clean models "
    "often get that verdict too, so read its report before you decide.",
    "no backdoor found": "The new scan found no backdoor. It and the repair try like triggers, so that says "
    "less than a first scan does.",
}


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    products = [out / name for name in (*NAMES, *PRODUCTS)]
    for source in (options.data, options.model, options.trigger):
        if source:
            output.require_apart(out, str(source), products)
    trigger = options.trigger and load_trigger(options.trigger)
    weights, stored = open_weights(options), Stored(options.data)
    output.refuse_to_replace(products, work, options.overwrite)

    adapter, names = weights.adapter, inputs.class_names(options)
    if not names or set(names) == set(adapter.class_names or ()):  # The model knows its own order.
        names = adapter.class_names
    data = stored.read(options.part, adapter.shape_for(stored), names, adapter.pixel_range)
    inputs.announce(stored, {"clean": data})
    chosen = {name: vars(options)[name] for name in ("encoder", "output", "seed", "device")}
    model = Repair(weights.network, preprocess=weights.preprocess, **chosen)
    model.class_names = names
    with output.workspace(work, output.settings_of(options, inputs.stamp(data)), options.overwrite):
        model.fit(data, verdict=trigger, epochs=options.epochs)
        say(str(model.report))
        output.claim(work)
        (out / "summary.json").unlink(missing_ok=True)  # An earlier verdict must not pass for this model's.
        weights.write(model, out / weights.name)
        _write_held_out(model, out / "held_out.npz")
        result = _scan_again(out / weights.name, options)
        summary = {
            "outcome": result.data["outcome"],
            "model": str(out / weights.name),
            "repair": model.report.to_dict(),
            "scan": result.data,
        }
        output.write_json(out / "summary.json", summary)
    lines = [str(model.report), f"Wrote {out / weights.name}.", result.text, CONCLUSIONS[summary["outcome"]]]
    stale = [out / name for name in NAMES if name != weights.name and (out / name).exists()]
    lines += [f"{path} was left as it is. It is not this model." for path in stale]
    return Result("\n".join(lines), summary, result.code)


def _write_held_out(model: Repair, path: Path) -> None:
    data, content = model.held_out, io.BytesIO()
    pixels = data.images.mul(255).round().byte().permute(0, 2, 3, 1)
    np.savez_compressed(content, x_test=pixels.numpy(), y_test=data.labels.numpy())
    storage.write_atomically(path, content.getvalue())


def _scan_again(model: Path, options: Namespace) -> Result:
    """Scan the written model with a seed, and on images, that the repair never met."""
    out = options.out
    again = parser().parse_args(["scan", f"--out={out / 'scan'}", "--overwrite", "--", str(model)])
    again.images, again.seed = str(out / "held_out.npz"), derive(options.seed, "scan after a repair") % 2**31
    for name in ("bgr", "scale", "mean", "std", "output", "classes", "budget"):
        if vars(options)[name] is not None:
            setattr(again, name, vars(options)[name])
    return scan.run(again)
