"""The tables of the audit."""

from collections import defaultdict
from typing import Any

from guard.attacks import HELD_OUT
from recipes.benchmarks.tables.markdown import Rows, markdown, percent

RECALL, PRECISION = 0.9, 0.8  # A backdoor counts as found from these.


def is_found(run: Rows) -> bool:
    return run["caught"] >= RECALL * run["poison"] and run["caught"] >= PRECISION * run["named"]


def _figures(run: Rows) -> list[Any]:
    precision = run["caught"] / run["named"] if run["named"] else None
    outcome = run["outcome"] if is_found(run) else f"**{run['outcome']}**"
    return [outcome, percent(run["caught"] / run["poison"]), percent(precision), run["left_in"]]


def _kinds(row: Rows) -> str:
    return " + ".join(f"`{kind}`" for kind in row["kinds"])


def drawn(rows: Rows) -> str:
    parts = defaultdict(list)
    for name, row in rows.items():
        parts[name.split("/")[0]].append(row)
    for title, held_out in (("Kinds that the fit saw", False), ("Held-out kinds", True)):
        parts[title] = [row for row in rows.values() if (row["kinds"][0] in HELD_OUT) == held_out]
    parts["**All**"] = list(rows.values())

    def counts(runs: list[Rows]) -> list[int]:
        passed = sum(run["outcome"] == "no backdoor found" for run in runs)
        return [sum(map(is_found, runs)), len(runs) - sum(map(is_found, runs)) - passed, passed]

    lines = (
        [
            title,
            len(part),
            *(count for key in ("default", "none") for count in counts([r[key] for r in part])),
        ]
        for title, part in parts.items()
    )
    header = "Cases|Count|Found|Partly|Passed|Found, no encoder|Partly, no encoder|Passed, no encoder"
    missed = (
        [f"`{name}`", _kinds(row), row["rule"], "yes" if row["kinds"][0] in HELD_OUT else "no", run["poison"]]
        + _figures(run)
        + [
            percent(row.get("plain", {}).get(key))
            for key in ("attack_success", "target_accuracy", "unpoisoned")
        ]
        for name, row in rows.items()
        if not is_found(run := row["default"])
    )
    columns = "Not found|Trigger|Rule|Held out|Poison|Outcome|Recall|Precision|Left in|Plain ASR|Target class"
    columns += "|ASR with no poison"
    return f"{markdown(header, lines)}\n{markdown(columns, missed)}"


def named(rows: Rows) -> str:
    lines = (
        [f"`{name}`", f"{run['poison']:,} of {run['samples']:,}", *_figures(run)]
        for name, run in rows.items()
    )
    return markdown("Case|Poison|Outcome|Recall|Precision|Left in", lines)


def no_harm(rows: Rows) -> str:
    sets = defaultdict(dict)
    for name, run in rows.items():
        data, flaw, _ = name.split("/")
        sets[f"{data}, {run['samples']:,} images" if flaw == "large" else data][name] = run

    def line(title: str, runs: Rows) -> list[Any]:
        def flaws(outcome: str) -> str:
            return (
                ", ".join(f"`{n.split('/')[1]}`" for n, r in runs.items() if r["outcome"] == outcome)
                or "none"
            )

        kept = min(run["kept"] / run["samples"] for run in runs.values())
        return [title, len(runs), flaws("poisoned"), flaws("inconclusive"), percent(kept)]

    return markdown(
        "Data|Runs|Called poisoned|Inconclusive|Least kept", (line(*each) for each in sets.items())
    )


def filters(rows: Rows) -> str:
    names = "guard", "cleanlab", "clustering"
    lines = [
        [
            f"`{case}`",
            _kinds(row),
            *(percent(row["plain"][key]) for key in ("attack_success", "target_accuracy")),
        ]
        + [" + ".join(map(str, row[name])) for name in names]
        for case, row in rows.items()
    ]
    totals = [f"{sum(sum(row[name]) for row in rows.values()):,}" for name in names]
    header = "Case|Trigger|Plain ASR|Target class|guard|cleanlab|Activation clustering"
    return markdown(header, [*lines, ["**All errors**", "", "", "", *totals]])


def audit_cost(rows: Rows) -> str:
    lines = (
        [f"{r['samples']:,}", f"{r['audit']:.0f}", f"{r['epoch']:.0f}", f"{r['audit'] / r['epoch']:.2f}"]
        for r in rows.values()
    )
    return markdown("Images|Audit, seconds|Epoch, seconds|Ratio", lines)


def audit_scaling(rows: Rows) -> str:
    def line(run: Rows) -> list[Any]:
        sizes = (f"{mib:,.0f}" for mib in (run["pixels"] / 2**20, run["peak_mib"]))
        seconds = f"{run['audit']:.0f} ({run['audit'] / min(each['audit'] for each in rows.values()):.1f}×)"
        return [
            f"{run['samples']:,}",
            seconds,
            *sizes,
            *(percent(run["caught"] / run[k]) for k in ("poison", "named")),
        ]

    header = "Files|Audit, seconds|Their pixels, MiB|Peak memory, MiB|Recall|Precision"
    return markdown(header, map(line, rows.values()))


TABLES = {table.__name__: table for table in (drawn, named, no_harm, filters, audit_cost, audit_scaling)}
