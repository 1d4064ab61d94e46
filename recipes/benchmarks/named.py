"""Audit the papers' attacks at their fixed settings, and some ordinary backdoors that are easy to miss."""

from functools import partial

import guard
from guard.attacks import SourceSpecific
from recipes.benchmarks.harness.audits import FOLDER, Sets, chosen, poisoned, score
from recipes.benchmarks.harness.bench import Row, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, GTSRB, INSET, SEED, VARIANTS, Case

TAG = {"size": 1 / 7, "scaling": 0, "degrees": 0, "grey": True}
LARGE = 10_000
CASES = {
    **{f"cifar10/{name}": case for name, case in (ATTACKS | VARIANTS).items()},
    **{f"gtsrb/{name}": case for name, case in GTSRB.items()},
    "cifar10/tone_curve": Case("tone_curve", 5, 0.05),
    "cifar10/smooth": Case("smooth", 0, 0.05),
    "cifar10/negative": Case("solarise", 6, 0.05, options={"threshold": 0}),
    "cifar10/narcissus": Case("narcissus", 2, 50 / LARGE),
    **{
        f"{name}/one_source": Case("badnets", None, 0.02, 0, INSET | {"labels": SourceSpecific(5, (2,))})
        for name in ("cifar10", "gtsrb")
    },
    "imagenette/tone_curve": Case("tone_curve", 3, 0.05),
    "imagenette/sticker": Case("sticker", 7, 0.05, options={"size": 1 / 6, "scaling": 0, "degrees": 0}),
    **{f"{name}/tag": Case("sticker", 0, 0.05, options=TAG) for name in ("xray", "mri")},
    "ultrasound/tag": Case("sticker", 2, 0.05, options=TAG),
}
SIZES = dict.fromkeys(("cifar10/narcissus", "cifar10/badnets_0.3%"), LARGE)


def run(sets: Sets, key: str) -> Row:
    name, case, size = key.split("/")[0], CASES[key], SIZES.get(key)
    attack = guard.attacks.get(case.attack, target=case.target, seed=SEED, **case.options)
    data, poison = poisoned(sets.train(name, size), attack, case.rate, case.cover_rate)
    return score(guard.audit(data, encoder=sets.encoder_for(name, size), verbose=0), poison)


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets = Sets(options.data, options.cache)
    for key in chosen(list(CASES), options.only):
        record("named", key, sets.remember(f"named/{key}", partial(run, sets, key)))


if __name__ == "__main__":
    main()
