"""Scan a pretrained ResNet-18 that was fine-tuned on Imagenette, with BadNets and without.

Each is exported to ONNX and quantised to 8 bits, as a vendor might ship it, which makes a scan on a CPU
several times shorter. All figures are those of the quantised model.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from onnxruntime.quantization import quantize_static
from torch import Tensor

import guard
from guard.blackbox import QueryFn, from_onnx
from guard.data import Preprocess
from guard.training import Model
from recipes.benchmarks.defence import OTHER_TRIALS
from recipes.benchmarks.harness.auditor import Auditor
from recipes.benchmarks.harness.bench import NORMALISE, Bench, arguments, read_folder, record
from recipes.benchmarks.harness.settings import Case

TRIAL = OTHER_TRIALS["imagenette"]["resnet18"]
CASES = {
    "badnets": TRIAL.case,
    "no_poison": TRIAL.case,
    "chequer": Case("badnets", 6, 0.2, options={"size": 27, "position": (24, 108)}),
}
SHORT_BUDGET = 17_000


def ship(model: Model, examples: Tensor, path: Path) -> None:
    model.preprocess = Preprocess(NORMALISE.mean, NORMALISE.std)
    model.export_onnx(path.with_suffix(".float.onnx"))
    batches = iter({"images": (part / 255).numpy()} for part in examples.split(8))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(path.with_suffix(".float.onnx"), path, reader, per_channel=True)


def in_parts(model: QueryFn, images: Tensor) -> Tensor:
    """Ask about a few images at a time, which fit in a CPU's cache."""
    return torch.cat([torch.as_tensor(model(part)) for part in images.split(8)])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--clean", type=Path, required=True, help="the auditor's images, in class folders")
    options = parser.parse_args()
    bench, clean = Bench(options.data, options.cache), read_folder(options.clean)
    usual = Auditor(bench, len(clean), None, source=clean)
    scans = {
        "badnets": ("badnets", usual.scan),
        "no_poison": ("no_poison", usual.scan),
        "badnets_200_images": ("badnets", Auditor(bench, 200, None, shadows=10).scan),
        "chequer_first_stage": ("chequer", partial(usual.scan, budget=SHORT_BUDGET)),
    }
    for title in options.only or scans:
        name, scan = scans[title]
        attack, data, poison = bench.poison(CASES[name])
        given = bench.oracle_data(attack, data, poison) if name == "no_poison" else data
        path = bench.cache / f"fine-tuned-{name}.onnx"
        if not path.exists():
            ship(bench.fit("plain", given, TRIAL.backbone, epochs=TRIAL.epochs)[0], data.images[::12], path)
        suspect = partial(in_parts, from_onnx(path))
        result = guard.evaluate(suspect, bench.test, attack=attack)
        row = {key: getattr(result, key) for key in ("accuracy", "target_accuracy", "attack_success")}
        row["true_target"] = None if name == "no_poison" else attack.target
        record(
            "detection-imagenette", title, row | scan(suspect, bench.cache / f"fine-tuned-{title}.answers")
        )


if __name__ == "__main__":
    main()
