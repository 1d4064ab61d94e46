"""Audit data with no poison in it, and record whether that raises an alarm or costs samples."""

from functools import partial

import guard
from recipes.benchmarks.harness.audits import FLAWS, FOLDER, SIZES, UNSEEN_SIZES, Sets, chosen, score
from recipes.benchmarks.harness.bench import Row, arguments, record

SETS = [*SIZES, *UNSEEN_SIZES]
LARGE = {"cifar10": 20_000, "cifar100": 10_000, "gtsrb": 10_000, "mnist": 10_000}
CASES = [
    *(f"{name}/{flaw}/5" for flaw in FLAWS for name in SETS),
    *(f"{name}/unchanged/6" for name in SETS),
    *(f"{name}/label_noise/6" for name in SIZES),
    *(f"{name}/large/5" for name in LARGE),
]


def run(sets: Sets, case: str) -> Row:
    name, flaw, seed = case.split("/")
    size = LARGE[name] if flaw == "large" else None
    data, poison = sets.flawed(name, flaw, int(seed), size)
    return score(guard.audit(data, encoder=sets.encoder_for(name, size), seed=int(seed), verbose=0), poison)


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets = Sets(options.data, options.cache)
    for case in chosen(CASES, options.only):
        record("no_harm", case, sets.remember(f"no_harm/{case}", partial(run, sets, case)))


if __name__ == "__main__":
    main()
