"""The tables of docs/papers.md."""

from itertools import groupby
from statistics import mean

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

# How much worse than the oracle the joint objective may be, and still hold.
BAR = {"attack_success": 0.02, "accuracy": -0.03, "target_accuracy": -0.1}


def joint(rows: Rows) -> str:
    def line(name: str, row: Rows) -> list[str]:
        attack, method = name.split("/")
        oracle = rows[f"{attack}/oracle"]
        missed = [key.replace("_", " ") for key in BAR if (row[key] - oracle[key]) / BAR[key] > 1 + 1e-9]
        verdict = (
            "–" if method in ("oracle", "plain") else f"**no**: {', '.join(missed)}" if missed else "yes"
        )
        return [f"`{attack}`", f"`{method}`", *(percent(row[key]) for key in BAR), verdict]

    return markdown("Attack|Training|ASR|Accuracy|Target class|Holds", (line(*item) for item in rows.items()))


def bprom(rows: Rows) -> str:
    signals = ("confidences", "order_free", "low_accuracy")
    lines = (
        [
            *(f"`{part}`" for part in name.split("/")),
            percent(row["prompted_accuracy"]),
            *(f"{row[key]:.2f}" for key in signals),
        ]
        for name, row in rows.items()
    )
    header = "Start|Shadows|Suspects|Prompted accuracy|Confidences|Order-free|Low accuracy"
    return markdown(header, lines)


def bprom_suspects(rows: Rows) -> str:
    def line(kind: str, own: list[Rows]) -> list[object]:
        keys = ("accuracy", "target_accuracy", "attack_success")
        if kind == "clean":
            return [kind, len(own), percent(mean(row["accuracy"] for row in own)), "–", "–"]
        return [
            f"`{kind}`",
            len(own),
            *(percent(mean(row[key] for row in own)) for key in keys),
        ]

    kinds = groupby(sorted(rows.values(), key=lambda row: row["kind"]), lambda row: row["kind"])
    backdoored = [row for row in rows.values() if row["kind"] != "clean"]
    lines = [*(line(kind, list(own)) for kind, own in kinds), line("backdoored", backdoored)]
    return markdown("Suspects|Count|Accuracy|Target class|ASR", lines)


TABLES = {table.__name__: table for table in (joint, bprom, bprom_suspects)}
