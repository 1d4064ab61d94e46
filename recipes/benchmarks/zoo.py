"""Build the population of suspects that zoo/manifest.json describes, and scan it.

Weights, shadows and every scan's answers are cached, so a change to the meta-classifier costs no query.
"""

from functools import partial
from pathlib import Path

from torch import Tensor, nn

from recipes.benchmarks.baselines.mm_bd import mm_bd
from recipes.benchmarks.harness.auditor import CLEAN_IMAGES, Auditor
from recipes.benchmarks.harness.bench import Bench, Row, arguments, record
from recipes.benchmarks.harness.suspects import ZOO, build, manifest
from recipes.benchmarks.tables.zoo import VARIED

PARTS = ("build", "scan", "mm_bd", "rounded", "few_images", "drawn_external")


def rounded(model: nn.Module, images: Tensor) -> Tensor:
    return model(images).softmax(1).round(decimals=2)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--external", type=Path, required=True, help="an .npz of unrelated images")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    bench, entries = Bench(options.data, options.cache), manifest()
    usual = Auditor(bench, CLEAN_IMAGES, options.external)
    others = {
        "few_images": Auditor(bench, 200, options.external),
        "drawn_external": Auditor(bench, CLEAN_IMAGES, None),
    }
    for name in options.only or [name for name, entry in entries.items() if entry["data"] == bench.name]:
        model, key, truth = build(bench, entries[name])
        answers, varied = bench.cache / f"{key}.answers", name in list(entries)[:VARIED]
        row: Row = {"truth": truth}
        if "scan" in options.parts:
            row |= {"guard": usual.scan(model, answers)} | usual.dissect(answers)
        if "mm_bd" in options.parts:
            search = partial(mm_bd, model, bench.train.images.shape[1:], bench.classes)
            row["mm_bd"] = bench.remember(f"{key}-mm-bd", search)
        if varied and "rounded" in options.parts:
            row["rounded"] = usual.scan(partial(rounded, model), bench.cache / f"{key}-rounded.answers")
        if varied and "few_images" in options.parts:
            row["few_images"] = others["few_images"].scan(model, bench.cache / f"{key}-few.answers")
        if varied and "drawn_external" in options.parts:
            row["drawn_external"] = others["drawn_external"].scan(model, bench.cache / f"{key}-drawn.answers")
        record("results", name, row, ZOO, merge=True)


if __name__ == "__main__":
    main()
