"""The tables of docs/speed.md."""

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

QUALITY = ("accuracy", "target_accuracy", "attack_success")
CONTENDERS = {
    "loop": "Tight loop",
    "defend": "`Defend.fit`",
    "graphs": "`Defend.fit`",
    "art": "ART",
}


def speed(rows: Rows) -> str:
    def versus(race: Rows, contender: str, key: str) -> str:
        return f"{race[contender][key]:,.0f} ({race[contender][key] / race['loop'][key]:.2f}×)"

    lines = (
        [
            f"`{name}`",
            race[key]["epochs"],
            "`Defend.fit`, no graphs" if key == "defend" and "graphs" in race else title,
            *(versus(race, key, figure) for figure in ("seconds", "peak_mib")),
            *(percent(race[key][figure]) for figure in QUALITY),
        ]
        for name, race in rows.items()
        for key, title in CONTENDERS.items()
        if key in race
    )
    return markdown("Backbone|Epochs|Training|Seconds|Peak MiB|Accuracy|Target class|ASR", lines)


def operations(rows: Rows) -> str:
    (counts,), titles = (
        rows.values(),
        {
            "loop": "Tight loop",
            "plain": "`Plain.fit`",
            "defend": "`Defend.fit`",
            "defend_under_pressure": "`Defend.fit`, while missed poison is being undone",
        },
    )
    lines = ([title, f"{counts[k]:.0f} ({counts[k] / counts['loop']:.2f}×)"] for k, title in titles.items())
    return markdown("Training|Operations in a step", lines)


def profile(rows: Rows) -> str:
    lines = (
        [
            f"`{name}`",
            f"{r['step_ms']:.2f}",
            f"{r['kernel_ms']:.2f}",
            f"{r['kernels']:.0f}",
            f"{r['launches']:.0f}",
        ]
        for name, r in rows.items()
    )
    return markdown("Backbone|A step, ms|Its kernels, ms|Kernels|Launches by the host", lines)


def throughput(rows: Rows) -> str:
    lines = (
        [
            f"`{name.split('_')[0]}`",
            name.split("_")[1],
            f"{row['images']:,}",
            f"{row['images'] / row['seconds']:,.0f}",
            percent(row.get("inside")),
        ]
        for name, row in rows.items()
    )
    return markdown("Job|Pixels|Images|Images a second|Inside the model, %", lines)


def timings(rows: Rows) -> str:
    folders = {name: row for name, row in rows.items() if "decode" in row}
    jobs = dict.fromkeys(job for row in folders.values() for job in row)

    def cell(row: Rows, job: str) -> str:
        if job not in row:
            return "not run"
        seconds = row[job]["seconds"]
        versus = f" ({seconds / row['Plain.fit']['seconds']:.2f}×)" if job in ("audit", "Defend.fit") else ""
        return f"{seconds:,.1f}{versus}"

    lines = [[f"`{job}`", *(cell(row, job) for row in folders.values())] for job in jobs]
    if "demo" in rows:
        lines.append(
            [
                "`guard demo`",
                *("–" if name != "small" else cell(rows["demo"], "guard demo") for name in folders),
            ]
        )
    return markdown("|".join(["Seconds", *(f"`{name}`" for name in folders)]), lines)


TABLES = {table.__name__: table for table in (speed, operations, profile, throughput, timings)}
