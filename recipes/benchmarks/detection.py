"""Scan the attack and defence benchmarks' models, which the detector was tuned on, or any ONNX files."""

from collections.abc import Iterator
from pathlib import Path

import torch

from guard.blackbox import QueryFn, from_onnx, from_torch
from guard.seeding import digest
from recipes.benchmarks.harness.auditor import CLEAN_IMAGES, Auditor
from recipes.benchmarks.harness.bench import NORMALISE, Bench, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, UNPOISONED

SUSPECTS = {
    "unpoisoned_plain": ("plain", UNPOISONED),
    **{f"{name}_plain": ("plain", case) for name, case in ATTACKS.items()},
    **{
        f"{name}_oracle": ("oracle", ATTACKS[name])
        for name in ("badnets", "wanet", "bpp", "dynamic", "adap_blend")
    },
    **{f"{name}_defended": ("guided", ATTACKS[name]) for name in ("badnets", "blend")},
}


def suspects(bench: Bench, names: list[str]) -> Iterator[tuple[str, QueryFn, int | None]]:
    """Yield each model's name, its query function, and its target if it is backdoored."""
    for name in names:
        method, case = SUSPECTS[name]
        attack, data, poison = bench.poison(case)
        if method == "oracle":
            model, _ = bench.fit("plain", bench.oracle_data(attack, data, poison))
        else:
            model, _ = bench.fit(method, data)
        yield (
            name,
            from_torch(model, preprocess=NORMALISE),
            case.target if case.rate and method == "plain" else None,
        )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, help="an .npz of unrelated images, such as STL-10")
    parser.add_argument("--onnx", type=Path, nargs="*", default=[], help="scan these instead")
    options = parser.parse_args()
    bench = Bench(options.data, options.cache)
    auditor = Auditor(bench, CLEAN_IMAGES, options.external)
    outside = [(file.stem, from_onnx(file), None) for file in options.onnx]
    for name, query_fn, target in outside or suspects(bench, options.only or list(SUSPECTS)):
        identity = digest(torch.as_tensor(query_fn(bench.test.images[:8] / 255)).round(decimals=2))
        row = auditor.scan(query_fn, bench.cache / f"{identity}.answers")
        record(f"detection-{'outside' if outside else bench.name}", name, {"true_target": target} | row)


if __name__ == "__main__":
    main()
