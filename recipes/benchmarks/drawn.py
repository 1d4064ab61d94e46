"""Audit 60 newly drawn backdoors, with the encoder and without it.

A third are of the kinds that no constant was fitted on. Where the default audit finds nothing, a plain model
is trained, to see whether the backdoor would have worked, and so is one with no poison.
"""

from functools import partial

import guard
from guard.attacks import HELD_OUT, TUNING, Backdoor, draw
from guard.seeding import derive
from recipes.benchmarks.harness.audits import FOLDER, SIZES, Sets, chosen, plain_success, poisoned, score
from recipes.benchmarks.harness.bench import Row, arguments, record

PER_SET = 12
DRAW = 4  # Raise it after any change to the search that these cases have prompted.
CASES = [f"{name}/{index:02}" for index in range(PER_SET) for name in SIZES]


def backdoor_of(sets: Sets, case: str) -> Backdoor:
    name, index = case.split("/")
    kinds = HELD_OUT if int(index) % 3 == 2 else TUNING
    return draw(derive("results", DRAW, case), sets.train(name).labels, kinds=kinds)


def run(sets: Sets, case: str) -> Row:
    name, backdoor = case.split("/")[0], backdoor_of(sets, case)
    data, poison = poisoned(sets.train(name), backdoor.attack, backdoor.rate)
    row = {"kinds": backdoor.kinds, "rule": type(backdoor.attack.labels).__name__}
    for key, encoder in {"default": sets.encoder_for(name), "none": None}.items():
        row[key] = score(guard.audit(data, encoder=encoder, verbose=0), poison)
    return row


def implant(sets: Sets, case: str) -> Row:
    name, backdoor = case.split("/")[0], backdoor_of(sets, case)
    data = poisoned(sets.train(name), backdoor.attack, backdoor.rate).data
    twin = plain_success(sets.train(name), sets.test(name), backdoor.attack)
    return plain_success(data, sets.test(name), backdoor.attack) | {"unpoisoned": twin["attack_success"]}


def main() -> None:
    options = arguments(__doc__, FOLDER).parse_args()
    sets, rows = Sets(options.data, options.cache), {}
    for case in chosen(CASES, options.only):
        rows[case] = sets.remember(f"drawn/{case}", partial(run, sets, case))
        record("drawn", case, rows[case], merge=True)
    for case, row in rows.items():
        if row["default"]["outcome"] == "no backdoor found":
            plain = sets.remember(f"implant/{case}", partial(implant, sets, case))
            record("drawn", case, {"plain": plain}, merge=True)


if __name__ == "__main__":
    main()
