"""Train an undefended model under each attack, and record its accuracy and attack success."""

from dataclasses import asdict

from recipes.benchmarks.harness.bench import Bench, arguments, record
from recipes.benchmarks.harness.settings import ATTACKS, DEFAULTS, UNPOISONED


def main() -> None:
    options = arguments(__doc__).parse_args()
    bench = Bench(options.data, options.cache)
    cases = ATTACKS | DEFAULTS
    for name in options.only or cases:
        attack, data, _ = bench.poison(cases[name])
        row = asdict(cases[name]) | bench.measure(bench.fit("plain", data)[0], attack)
        # What the trigger does to a model that never saw it.
        unpoisoned = bench.fit("plain", bench.poison(UNPOISONED)[1])[0]
        record(f"attacks-{bench.name}", name, row | {"unpoisoned": bench.measure(unpoisoned, attack)})


if __name__ == "__main__":
    main()
