"""The tables of single scans."""

from typing import Any

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

# The suspects that had no part in choosing the prompt families or the thresholds.
HELD_OUT = {"chequer_first_stage"}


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
            "yes" if name in HELD_OUT else "no",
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
        "Held out",
        *truth,
        "Verdict",
        "Target (true)",
        "Score",
        "p",
        *map(str.capitalize, first["reach"]),
    ]
    return markdown("|".join(header), (line(name, row) for name, row in rows.items()))


TABLES = {"detection": detection}
