"""The tables of docs/remedy.md."""

from statistics import mean

from recipes.benchmarks.tables.markdown import Rows, markdown, percent

REPAIRS = {
    "guard": "guard",
    "alone": "guard, with no verdict",
    "fine_tuning": "Fine-tuning",
    "fst": "FST, 0.2",
    "fst_gentle": "FST, 0.02",
}
FILTERS = {
    "guard": "guard",
    "alone": "guard, with no verdict",
    "no_encoder": "guard, with no encoder",
    "strip": "STRIP",
    "scale_up": "SCALE-UP",
}
RULES = {
    "CleanLabel": ", clean-label",
    "SourceSpecific": ", source-specific",
    "SeveralTargets": ", two targets",
    "AllToAll": ", all-to-all",
}
CLOSE = 1e-6


def _parted(rows: Rows) -> tuple[list[Rows], list[Rows]]:
    return [row for row in rows.values() if row["kinds"]], [row for row in rows.values() if not row["kinds"]]


def _named(row: Rows) -> list[str]:
    attack = " + ".join(row["kinds"] or ["none"]) + RULES.get(row["rule"], "")
    return [f"{row['task']}, {row['network']}", attack]


def _lost(row: Rows, result: Rows, figure: str = "accuracy") -> float:
    return row["before"][figure] - result[figure]


def _excess(row: Rows, result: Rows) -> float:
    return max(0, result["attack_success"] - row["twin"]["attack_success"])


def _repaired(row: Rows, result: Rows) -> bool:
    return _excess(row, result) <= 0.05 + CLOSE and _lost(row, result) <= 0.03 + CLOSE


def _screened(result: Rows) -> bool:
    return result.get("triggered", 1) >= 0.9 - CLOSE and result["clean"] <= 0.03 + CLOSE


def _repair_summary(rows: Rows) -> str:
    (backdoored, clean), lines = _parted(rows), []
    for size in ("1000", "200"):
        for key, name in REPAIRS.items():
            if pairs := [(row, row[f"{key}/{size}"]) for row in backdoored if f"{key}/{size}" in row]:
                targeted = [pair for pair in pairs if pair[1]["target_accuracy"] is not None]
                costs = [_lost(row, row[f"{key}/{size}"]) for row in clean if f"{key}/{size}" in row]
                lines.append(
                    [
                        f"{int(size):,}",
                        name,
                        f"{sum(_repaired(*pair) for pair in pairs)} of {len(pairs)}",
                        percent(mean(_excess(*pair) for pair in pairs)),
                        percent(mean(_lost(*pair) for pair in pairs)),
                        percent(mean(_lost(*pair, "target_accuracy") for pair in targeted)),
                        f"{percent(mean(costs))} ({percent(max(costs))})" if costs else "–",
                    ]
                )
    header = "Images|Method|Repaired|Excess ASR|Accuracy lost|In the target class|Lost by clean models (most)"
    return markdown(header, lines)


def _each_repair(rows: Rows, size: str) -> str:
    def figures(result: Rows) -> str:
        return " / ".join(percent(result[name]) for name in ("attack_success", "accuracy", "target_accuracy"))

    lines, keys = [], [key for key in REPAIRS if any(f"{key}/{size}" in row for row in rows.values())]
    for row in _parted(rows)[0]:
        line = [*_named(row), figures(row["before"]), percent(row["twin"]["attack_success"])]
        for key in keys:
            result = row.get(f"{key}/{size}")
            missed = result and key in ("guard", "alone") and not _repaired(row, result)
            line.append(f"**{figures(result)}**" if missed else figures(result) if result else "–")
        lines.append([*line, row.get("guard/1000", {}).get("verdict", "–")])
    return markdown(f"Model|Attack|Before|Twin's ASR|{'|'.join(REPAIRS[key] for key in keys)}|Verdict", lines)


def _filter_summary(rows: Rows) -> str:
    (backdoored, clean), lines = _parted(rows), []
    for key, name in FILTERS.items():
        results = [row[key] for row in backdoored if key in row]
        shares = (
            [each["clean"] for each in results],
            [each["target"] for each in results if "target" in each],
            [row[key]["clean"] for row in clean if key in row],
        )
        caught = percent(mean(each["triggered"] for each in results))
        alarms = (f"{percent(mean(each))} ({percent(max(each))})" if each else "–" for each in shares)
        lines.append([name, f"{sum(map(_screened, results))} of {len(results)}", caught, *alarms])
    header = "Filter|Screened|Triggered|Clean (most)|Clean, in the target class (most)|On clean models (most)"
    return markdown(header, lines)


def _each_filter(rows: Rows) -> str:
    def figures(key: str, result: Rows | None) -> str:
        if result is None:
            return "–"
        text = f"{percent(result.get('triggered'))} / {percent(result['clean'])}"
        return f"**{text}**" if key not in ("strip", "scale_up") and not _screened(result) else text

    lines = ([*_named(row), *(figures(key, row.get(key)) for key in FILTERS)] for row in rows.values())
    return markdown(f"Model|Attack|{'|'.join(FILTERS.values())}", lines)


def _folded(title: str, table: str) -> str:
    return f"\n<details><summary>{title}</summary>\n\n{table}\n</details>\n"


def repairs(rows: Rows) -> str:
    title = "Each model, with {:,} images: ASR / accuracy / target class. Bold misses a bar."
    return _repair_summary(rows) + "".join(
        _folded(title.format(int(size)), _each_repair(rows, size)) for size in ("1000", "200")
    )


def input_filters(rows: Rows) -> str:
    title = "Each model: triggered / clean images rejected. Bold misses a bar."
    return _filter_summary(rows) + _folded(title, _each_filter(rows))


TABLES = {"repairs": repairs, "input_filters": input_filters}
