"""Train by the decoy paper's joint objective, in several readings, beside the default and the oracle."""

import joblib

from recipes.benchmarks.harness.bench import Bench, arguments
from recipes.benchmarks.harness.joint_runs import CASES, READINGS, SEED, Run, record_run
from recipes.benchmarks.harness.settings import IMAGENETTE, VIT


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--backbone", default="wrn_16_1", help=f"{VIT} takes Imagenette's case")
    methods = ["plain", "oracle", "guided", *READINGS]
    parser.add_argument("--methods", nargs="+", choices=methods, default=["paper", "oracle", "guided"])
    parser.add_argument("--jobs", type=int, default=1, help="runs to make at once")
    options = parser.parse_args()
    cases = {"badnets": IMAGENETTE[VIT]} if options.backbone == VIT else CASES
    for name in options.only or cases:
        Bench(options.data, options.cache).poison(cases[name], SEED)  # Once, before the runs share it.

    joblib.Parallel(options.jobs)(
        joblib.delayed(record_run)(options, name, Run(cases[name], method, options.backbone, options.epochs))
        for method in options.methods
        for name in options.only or cases
    )


if __name__ == "__main__":
    main()
