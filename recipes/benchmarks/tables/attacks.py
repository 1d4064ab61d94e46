"""The tables of the attacks."""

from typing import Any

from recipes.benchmarks.tables.markdown import Rows, markdown, percent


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


def overhead(rows: Rows) -> str:
    return markdown(
        "Trigger|Added to an epoch, %", ([f"`{k}`", percent(row["added"])] for k, row in rows.items())
    )


TABLES = {"attacks": attacks, "overhead": overhead}
