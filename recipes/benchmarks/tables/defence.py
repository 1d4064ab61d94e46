"""The tables of the defence."""

from collections import defaultdict
from statistics import mean
from typing import Any

from recipes.benchmarks.tables.markdown import IMPLANTED, Rows, markdown, percent

# How much worse than the oracle a defended model may be, and still hold.
BAR = {"attack_success": 0.02, "accuracy": -0.015, "target_accuracy": -0.05}


def defence(rows: Rows) -> str:
    cases = defaultdict(list)
    for name, row in rows.items():
        cases[name.split("/")[0]].append(row)

    def line(name: str, runs: list[Rows]) -> list[Any]:
        def average(part: str, key: str) -> float | None:
            values = [run[part][key] for run in runs if part in run]
            return None if None in values else mean(values)

        def versus(key: str) -> str:
            return f"{percent(average('defended', key))} ({percent(average('oracle', key))})"

        def misses(key: str) -> bool:
            ours, oracle = average("defended", key), average("oracle", key)
            return ours is not None and oracle is not None and (ours - oracle) / BAR[key] > 1 + 1e-9

        plain = average("plain", "attack_success") or 0
        missed = [key.replace("_", " ") for key in BAR if misses(key)]
        verdict = (
            f"**no**: {', '.join(missed)}" if missed else "yes" if plain >= IMPLANTED else "attack too weak"
        )
        figures = map(versus, ("attack_success", "accuracy", "target_accuracy", "recovery"))
        report = [percent(average("report", key)) for key in ("precision", "recall")]
        trigger = f" ({runs[0]['trigger']})" if name.startswith("drawn") else ""
        return [f"`{name}`{trigger}", len(runs), percent(plain), *figures, *report, verdict]

    header = "Case|Seeds|Plain ASR|ASR|Accuracy|Target class|Recovery|Precision|Recall|Holds"
    return markdown(header, (line(name, runs) for name, runs in cases.items()))


TABLES = dict.fromkeys(("defence", "comparison", "oracle"), defence)
