"""The tables of docs/stacks.md."""

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

ROUTES = {"trainer": "Parquet, Trainer", "defend": "Shards, guard"}
CACHES = {"cached": "Cached", "disk": "On disk"}


def reading(rows: Rows) -> str:
    lines = (
        [name.split("/")[0], CACHES[name.split("/")[1]], f"{row['folder_ms']:.2f}"]
        + [f"{row[kind]:.2f}×" for kind in ("parquet", "shards", "shards_again")]
        for name, row in rows.items()
    )
    return markdown("Data|Files|Folder, ms per image|Parquet|Shards, first read|Shards, later reads", lines)


def stacks(rows: Rows) -> str:
    figures = ("accuracy", "target_accuracy", "attack_success", "precision", "recall")
    lines = (
        [title, kind, *(percent(rows[f"{route}/{kind}"].get(figure)) for figure in figures)]
        for route, title in ROUTES.items()
        for kind in ("plain", "oracle", "guard")
    )
    return markdown("Route|Model|Accuracy|Target class|ASR|Precision|Recall", lines)


TABLES = {"reading": reading, "stacks": stacks}
