"""Measure BProm as published, and other readings of it, on suspects that are all trained alike."""

from argparse import Namespace
from itertools import product
from pathlib import Path

import joblib
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from guard.detect.bprom import BProm
from recipes.benchmarks.harness.bench import Row, arguments, record
from recipes.benchmarks.harness.prompted import GENERATIONS, STARTS, Study, read_external


def judge(shadows: list[Row], suspects: list[Row], labels: Tensor, of_shadows: str, of_suspects: str) -> Row:
    """Return one reading's AUROC under each kind of feature."""
    known = torch.tensor([row["confidences"][of_shadows] for row in shadows])
    unknown = torch.tensor([row["confidences"][of_suspects] for row in suspects])
    accuracy = (unknown.argmax(2) == labels[: unknown.shape[1]]).float().mean(1)
    scores = {"low_accuracy": (-accuracy).tolist()}
    for name, method in (("confidences", "bprom"), ("order_free", "bprom_order_free")):
        judging = BProm.fit(method, known, 0)
        scores[name] = [judging.score(each) for each in unknown.log()]
    truth = [row["kind"] != "clean" for row in suspects]
    row = {name: roc_auc_score(truth, each) for name, each in scores.items()}
    return row | {"prompted_accuracy": float(accuracy.mean())}


def run(options: Namespace) -> None:
    study = Study(options.data, options.external, options.cache, options.backbone, options.images)
    parallel = joblib.Parallel(options.jobs)
    models = [
        *product(["shadow"], range(2 * options.shadows)),
        *product(["suspect"], range(2 * options.suspects)),
    ]
    rows = parallel(joblib.delayed(study.remembered)(*model) for model in models)
    shadows, suspects = rows[: 2 * options.shadows], rows[2 * options.shadows :]
    for index, row in enumerate(suspects):
        figures = {key: value for key, value in row.items() if key != "confidences"}
        record(f"bprom_suspects-{options.backbone}", f"{index:02}", figures)
    cma = [f"cma_{count}" for count in GENERATIONS]
    pairs = [*product(["gradients"], [*cma, "gradients"]), (cma[-1], cma[-1])]
    readings = [(f"{start}/{first}", f"{start}/{second}") for start in STARTS for first, second in pairs]
    labels = read_external(options.external).labels
    found = parallel(joblib.delayed(judge)(shadows, suspects, labels, *reading) for reading in readings)
    for (first, second), row in zip(readings, found, strict=True):
        record(f"bprom-{options.backbone}", f"{first}/{second.partition('/')[2]}", row)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, required=True, help="an .npz of ten unrelated classes")
    parser.add_argument("--backbone", default="resnet18_small", help="of the shadows and the suspects")
    parser.add_argument("--images", type=int, help="train each suspect on no more than this many")
    parser.add_argument("--shadows", type=int, default=10, help="of each kind")
    parser.add_argument("--suspects", type=int, default=30, help="of each kind")
    parser.add_argument("--jobs", type=int, default=1, help="models to work on at once")
    run(parser.parse_args())


if __name__ == "__main__":
    main()
