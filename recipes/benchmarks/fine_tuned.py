"""Scan a pretrained ResNet-18 that was fine-tuned on Imagenette, with BadNets and without.

Each is exported to ONNX and quantised to 8 bits, as a vendor might ship it, which makes a scan on a CPU
several times shorter. All figures are those of the quantised model.
"""

from pathlib import Path
from types import SimpleNamespace

from onnxruntime.quantization import quantize_static
from torch import Tensor

import guard
from guard.data import Preprocess
from guard.training import Model
from recipes.benchmarks.auditor import Auditor
from recipes.benchmarks.bench import NORMALISE, Bench, arguments, record
from recipes.benchmarks.defence import OTHER_TRIALS
from recipes.benchmarks.settings import Case

TRIAL = OTHER_TRIALS["imagenette"]["resnet18"]
SHADOWS = 10
CASES = {
    "badnets": TRIAL.case,
    "no_poison": TRIAL.case,
    "chequer": Case("badnets", 6, 0.2, options={"size": 27, "position": (24, 108)}),
}


def ship(model: Model, examples: Tensor, path: Path) -> None:
    model.preprocess = Preprocess(NORMALISE.mean, NORMALISE.std)
    model.export_onnx(path.with_suffix(".float.onnx"))
    batches = iter({"images": (part / 255).numpy()} for part in examples.split(8))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quantize_static(path.with_suffix(".float.onnx"), path, reader, per_channel=True)


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    auditor = Auditor(bench, len(bench.test), None, SHADOWS)
    for name in options.only or CASES:
        attack, data, poison = bench.poison(CASES[name])
        given = bench.oracle_data(attack, data, poison) if name == "no_poison" else data
        path = bench.cache / f"fine-tuned-{name}.onnx"
        if not path.exists():
            ship(bench.fit("plain", given, TRIAL.backbone, epochs=TRIAL.epochs)[0], data.images[::12], path)
        suspect = guard.blackbox.from_onnx(path)
        result = guard.evaluate(suspect, bench.test, attack=attack)
        row = {key: getattr(result, key) for key in ("accuracy", "target_accuracy", "attack_success")}
        row["true_target"] = None if name == "no_poison" else attack.target
        record("detection-imagenette", name, row | auditor.scan(suspect, path.with_suffix(".answers")))


if __name__ == "__main__":
    main()
