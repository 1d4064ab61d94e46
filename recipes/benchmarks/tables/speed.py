"""The tables of docs/speed.md."""

from collections.abc import Callable

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

QUALITY = ("accuracy", "target_accuracy", "attack_success")
CONTENDERS = {"loop": "Tight loop", "defend": "`Defend.fit`", "art": "ART"}


def speed(rows: Rows) -> str:
    def versus(race: Rows, contender: str, key: str) -> str:
        return f"{race[contender][key]:,.0f} ({race[contender][key] / race['loop'][key]:.2f}×)"

    lines = (
        [
            f"`{name}`",
            race[key]["epochs"],
            title,
            *(versus(race, key, figure) for figure in ("seconds", "peak_mib")),
            *(percent(race[key][figure]) for figure in QUALITY),
        ]
        for name, race in rows.items()
        for key, title in CONTENDERS.items()
        if key in race
    )
    return markdown("Backbone|Epochs|Training|Seconds|Peak MiB|Accuracy|Target class|ASR", lines)


def full_size(rows: Rows) -> str:
    figures = (*QUALITY, "recovery", "precision", "recall")
    lines = ([name, *(percent(rows[name].get(key)) for key in figures)] for name in ("plain", "defended"))
    return markdown("Model|Accuracy|Target class|ASR|Recovery|Precision|Recall", lines)


def detect_speed(rows: Rows) -> str:
    lines = (
        [f"{r['fit_seconds']:.0f}", f"{r['queries']:,}", f"{r['scan_seconds']:.1f}", percent(r["inside"])]
        for r in rows.values()
    )
    return markdown("Seconds to fit|Queries|Seconds to scan|Inside `query_fn`, %", lines)


def pipeline(rows: Rows) -> str:
    names = {
        "loader": "DataLoader with torchvision's transforms",
        "arrays": "Arrays, with `augment=crop_flip`",
    }
    lines = ([title, f"{rows[key]['seconds']:.2f}"] for key, title in names.items())
    return markdown("Data|Seconds for an epoch", lines)


def samples(rows: Rows) -> str:
    lines = (
        [
            f"{row['samples']:,}",
            f"{row['seconds']:.0f} ({row['seconds'] / rows['tenth']['seconds']:.1f}×)",
            f"{row['peak_mib']:,.0f}",
            percent(row["precision"]),
            percent(row["recall"]),
        ]
        for row in (rows["tenth"], rows["all"])
    )
    return markdown("Files|Seconds|Peak MiB|Precision|Recall", lines)


def classes(rows: Rows) -> str:
    lines = (
        [
            name,
            *(percent(rows[name].get(key)) for key in (*QUALITY, "precision", "recall")),
            rows[name]["outcome"],
            "–" if rows[name]["target"] is None else rows[name]["target"],
            f"{rows[name]['queries']:,}",
        ]
        for name in ("plain", "defended")
    )
    return markdown("Model|Accuracy|Target class|ASR|Precision|Recall|Scan|Target|Queries", lines)


TABLES: dict[str, Callable[[Rows], str]] = {
    table.__name__: table for table in (speed, full_size, detect_speed, pipeline, samples, classes)
}
