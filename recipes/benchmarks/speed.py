"""Time Defend.fit, audit included, against a tight torch loop and against ART's train, filter and retrain.

On a GPU, the loop is the only rival, and Defend runs with and without CUDA graphs.
"""

import json
import subprocess
import sys
from dataclasses import dataclass

from guard import storage
from recipes.benchmarks.harness.bench import Bench, Row, arguments, is_pretrained, record
from recipes.benchmarks.harness.contenders import DEVICE
from recipes.benchmarks.harness.settings import ATTACKS, IMAGENETTE, PRECISION, RESNET, SEED, VIT, Case


@dataclass(frozen=True)
class Race:
    """``rate`` is the tight loop's, and matches the one that guard picks for the backbone."""

    backbone: str
    case: Case
    epochs: int
    rate: float
    precision: str = "float32"
    rival: str = "loop"


RACES = {
    "cifar10": {
        "wrn_16_1": Race("wrn_16_1", ATTACKS["badnets"], 20, 5e-3, PRECISION, "art"),
        "resnet18_small": Race("resnet18_small", ATTACKS["badnets"], 20, 5e-3, PRECISION),
    },
    "imagenette": {
        "resnet18": Race(RESNET, IMAGENETTE[RESNET], 10, 3e-4),
        "vit_tiny": Race(VIT, IMAGENETTE[VIT], 5, 1e-4),
    },
}


def run(bench: Bench, name: str, contender: str) -> Row:
    race, stem = RACES[bench.name][name], bench.cache / f"speed-{name}"
    attack, _, _ = bench.poison(race.case)
    backbone = {"model_name": race.backbone, "pretrained": is_pretrained(race.backbone)}
    backbone |= {"num_classes": bench.classes} | ({"img_size": bench.side} if race.backbone == VIT else {})
    data = bench.poison_stem(race.case, SEED).with_suffix(".npz")
    job = vars(race) | {"case": None, "backbone": backbone, "data": str(data), "seed": SEED, "out": str(stem)}
    storage.write_atomically(f"{stem}.job", json.dumps(job).encode())
    command = [sys.executable, "-m", "recipes.benchmarks.harness.contenders", contender, f"{stem}.job"]
    rows: Row = {}
    for line in subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines():
        rows |= json.loads(line)
    for key, row in rows.items():
        network = bench.backbone(race.backbone, SEED)
        network.load_state_dict(storage.load(f"{stem}-{key}.guard", "contender")[1])
        row |= bench.measure(network.eval(), attack) | {"epochs": race.epochs}
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--side", choices=("defend", "rival"), help="run one side; start both at once")
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    for name in options.only or RACES[bench.name]:
        sides = {"defend": "defend", "rival": RACES[bench.name][name].rival if DEVICE == "cpu" else "loop"}
        sides |= {} if DEVICE == "cpu" else {"graphs": "graphs"}
        for contender in [sides[options.side]] if options.side else sides.values():
            rows = bench.remember(f"speed-{name}-{contender}", lambda n=name, c=contender: run(bench, n, c))
            record("speed" if DEVICE == "cpu" else "speed-cuda", name, rows, merge=True)


if __name__ == "__main__":
    main()
