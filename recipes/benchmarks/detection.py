"""Fit a detector on 1,000 clean test images, then scan plain and defended models, and any ONNX files."""

import time
from dataclasses import asdict
from pathlib import Path

import torch

import guard
from guard.blackbox import QueryFn, from_onnx, from_torch
from recipes.benchmarks.bench import NORMALISE, Bench, Row, arguments, digest, record
from recipes.benchmarks.settings import ATTACKS, SEED, UNPOISONED

CLEAN_IMAGES = 1000
SUSPECTS = {
    "unpoisoned_plain": ("plain", UNPOISONED),
    **{f"{name}_plain": ("plain", case) for name, case in ATTACKS.items()},
    **{f"{name}_defended": ("guided", ATTACKS[name]) for name in ("badnets", "blend")},
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, help="an .npz of unrelated images, such as STL-10")
    parser.add_argument("--onnx", type=Path, nargs="*", default=[], help="further suspects")
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    clean = bench.test.images[:CLEAN_IMAGES], bench.test.labels[:CLEAN_IMAGES]
    key = f"detector-{digest(*clean, options.external and options.external.name, SEED)}"
    path, table = options.cache / f"{key}.guard", f"detection-{bench.name}"

    def fit() -> Row:
        start = time.perf_counter()
        guard.Detect(seed=SEED).fit(clean, options.external, verbose=0).save(path)
        return {"seconds": time.perf_counter() - start, "threads": torch.get_num_threads()}

    def scan(name: str, query_fn: QueryFn, truth: Row) -> None:
        identity = digest(torch.as_tensor(query_fn(clean[0][:8] / 255)).round(decimals=2))
        row = bench.remember(
            f"{key}-{identity}", lambda: asdict(guard.Detect(path).scan(query_fn, verbose=0))
        )
        record(table, name, truth | {k: v for k, v in row.items() if k != "searched"})

    record(table, "fit", bench.remember(key, fit))
    for file in options.onnx:
        scan(file.stem, from_onnx(file), {})
    for name in options.only or SUSPECTS:
        method, case = SUSPECTS[name]
        model, _ = bench.fit(method, bench.poison(case)[1])
        truth = {"true_target": case.target if case.rate and method == "plain" else None}
        scan(name, from_torch(model, preprocess=NORMALISE), truth)


if __name__ == "__main__":
    main()
