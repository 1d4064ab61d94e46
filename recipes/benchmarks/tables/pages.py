"""Rewrite the tables of docs/results.md and docs/speed.md from the raw results."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import mean
from typing import Any

from recipes.benchmarks.tables.markdown import Rows, markdown, percent
from recipes.benchmarks.tables.speed import SPEED_TABLES
from recipes.benchmarks.tables.zoo import IMPLANTED, ZOO_TABLES

RESULTS = Path(__file__).parents[1] / "results"
PAGES = [Path(__file__).parents[3] / "docs" / name for name in ("results.md", "speed.md")]

# How much worse than the oracle a defended model may be, and still hold.
BAR = {"attack_success": 0.02, "accuracy": -0.015, "target_accuracy": -0.05}


def attacks(rows: Rows) -> str:
    def line(name: str, row: Rows) -> list[Any]:
        options = row["options"] | ({} if row["cover_rate"] is None else {"cover_rate": row["cover_rate"]})
        setting = (
            ", ".join(
                f"`{key}={round(value, 3) if isinstance(value, float) else value!r}`"
                for key, value in options.items()
            )
            or "defaults"
        )
        figures = [row[key] for key in ("rate", "accuracy", "target_accuracy", "attack_success")]
        baseline = row["unpoisoned"]["attack_success"]
        return [f"`{row['attack']}`", setting, row["target"], *map(percent, [*figures, baseline])]

    header = "Attack|Setting|Target|Rate|Accuracy|Target class|ASR|ASR with no poison"
    return markdown(header, (line(name, row) for name, row in rows.items()))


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
        return [f"`{name}`", len(runs), percent(plain), *figures, *report, verdict]

    header = "Case|Seeds|Plain ASR|ASR|Accuracy|Target class|Recovery|Precision|Recall|Holds"
    return markdown(header, (line(name, runs) for name, runs in cases.items()))


def no_harm(rows: Rows) -> str:
    cases = defaultdict(list)
    for name, row in rows.items():
        cases[tuple(name.split("/")[:2])].append(row)
    lines = (
        [*case, len(runs), *(sum(run[key] for run in runs) for key in ("poisoned", "inconclusive"))]
        for case, runs in cases.items()
    )
    return markdown("Data|Labels|Seeds|False alarms|Inconclusive", lines)


def detection(rows: Rows) -> str:
    def line(name: str, row: Rows) -> list[Any]:
        verdict = "backdoored" if row["flagged"] else "inconclusive" if row["inconclusive"] else "none found"
        if row.get("true_target") is not None and not row["flagged"]:
            verdict = f"**{verdict}**"
        target = "–" if row["target"] is None else row["target"]
        if row.get("true_target") is not None:
            target = f"{target} ({row['true_target']})"
        reach = (f"{row['reach'][key]:.2f}" if key in row["reach"] else "–" for key in first["reach"])
        figures = (percent(row[key]) for key in truth.values())
        return [
            f"`{name}`",
            *figures,
            verdict,
            target,
            f"{row['score']:.2f}",
            f"{row['p_value']:.3f}",
            *reach,
        ]

    first = next(iter(rows.values()))
    truth = {"Accuracy": "accuracy", "Target class": "target_accuracy", "ASR": "attack_success"}
    truth = {title: key for title, key in truth.items() if key in first}
    header = [
        "Suspect",
        *truth,
        "Verdict",
        "Target (true)",
        "Score",
        "p",
        *map(str.capitalize, first["reach"]),
    ]
    return markdown("|".join(header), (line(name, row) for name, row in rows.items()))


def bprom(rows: Rows) -> str:
    signals = ("forest", "order_free", "low_accuracy")
    lines = (
        [f"`{name}`", percent(row["prompted_accuracy"]), *(f"{row[key]:.2f}" for key in signals)]
        for name, row in rows.items()
    )
    return markdown("Reading|Prompted accuracy|Confidences|Order-free features|Low accuracy", lines)


def overhead(rows: Rows) -> str:
    return markdown(
        "Trigger|Added to an epoch, %", ([f"`{k}`", percent(row["added"])] for k, row in rows.items())
    )


TABLES: dict[str, Callable[[Rows], str]] = {
    f.__name__: f for f in (attacks, defence, no_harm, detection, bprom, overhead)
}
TABLES |= dict.fromkeys(("comparison", "ablation", "paper"), defence) | SPEED_TABLES


def refreshed(page: str) -> str:
    """Fill each ``<!-- NAME -->`` ... ``<!-- end -->`` block from ``results/NAME.json``, or the zoo's."""

    def block(match: re.Match[str]) -> str:
        if match[1] in ZOO_TABLES:
            return f"<!-- {match[1]} -->\n{ZOO_TABLES[match[1]]()}<!-- end -->"
        rows = json.loads((RESULTS / f"{match[1]}.json").read_text())
        return f"<!-- {match[1]} -->\n{TABLES[match[1].split('-')[0]](rows)}<!-- end -->"

    return re.sub(r"<!-- (\S+) -->\n.*?<!-- end -->", block, page, flags=re.DOTALL)
