"""Sum up zoo/results.json."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scipy.stats import binomtest
from sklearn.metrics import f1_score, roc_auc_score

from recipes.benchmarks.tables.markdown import IMPLANTED, Rows, markdown, percent

ZOO = Path(__file__).parents[3] / "zoo"
VARIED = 20  # The first suspects of the manifest are also scanned under other conditions.

Pick = Callable[[Rows], Any]
BY_DATA: dict[str, Pick] = {
    "guard": lambda row: row.get("guard"),
    "guard, CIFAR-10": lambda row: row["data"] == "cifar10" and row.get("guard"),
    "guard, GTSRB": lambda row: row["data"] == "gtsrb" and row.get("guard"),
}


def joined(second: bool = False) -> list[Rows]:
    """Return the entry and results of each measured suspect of one population, in the manifest's order."""
    entries, results = (json.loads((ZOO / f"{name}.json").read_text()) for name in ("manifest", "results"))
    rows = [entry | results[name] for name, entry in entries.items() if name in results]
    return [row for row in rows if ("second" in row) == second]


def counted(rows: list[Rows]) -> list[Rows]:
    """Leave out the all-to-all models, which are reported apart, and backdoors that did not implant."""
    return [
        row
        for row in rows
        if row["group"] == "clean"
        or (row["group"] != "all_to_all" and row["truth"]["attack_success"] >= IMPLANTED)
    ]


def share(hits: list[bool]) -> str:
    """A count, with the 95% Wilson interval of its share."""
    if not hits:
        return "–"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)} of {len(hits)} ({100 * low:.0f}–{100 * high:.0f})"


def summary(rows: list[Rows], picks: dict[str, Pick]) -> str:
    def line(name: str, pick: Pick) -> list[str]:
        pairs = [(row, pick(row)) for row in counted(rows) if pick(row)]
        truth, flags = [row["group"] != "clean" for row, _ in pairs], [found["flagged"] for _, found in pairs]
        if len(set(truth)) < 2:
            return [name, "not measured", *"–––––"]
        targets = [
            f["target"] == row["case"]["target"]
            for row, f in pairs
            if "case" in row and f["flagged"] and "target" in f
        ]
        return [
            name,
            f"{roc_auc_score(truth, [found['score'] for _, found in pairs]):.3f}",
            f"{f1_score(truth, flags):.3f}",
            *(
                share([flag for flag, bad in zip(flags, truth, strict=True) if bad == kind])
                for kind in (False, True)
            ),
            share(targets),
            "yes" if all("second" in row for row, _ in pairs) else "no",
        ]

    header = "Detector|AUROC|F1|Clean flagged|Backdoored flagged|Right target|Held out"
    return markdown(header, (line(*item) for item in picks.items()))


def stage(index: int) -> Pick:
    return lambda row: "budgets" in row and list(row["budgets"].values())[index]


def methods(rows: list[Rows]) -> str:
    picks = BY_DATA | {
        "Trigger-shaped prompts alone": stage(-2),
        "BProm's features alone": lambda row: row.get("bprom"),
        "MM-BD, white box": lambda row: row.get("mm_bd"),
    }
    return summary(rows, picks)


def conditions(rows: list[Rows]) -> str:
    costs = next(row["budgets"] for row in rows if "budgets" in row)
    picks = {f"Budget {int(cost):,}": stage(index) for index, cost in enumerate(costs)}
    counts = next(row["shadows"] for row in rows if "shadows" in row)
    picks |= {f"{n} shadows": lambda row, n=n: row.get("shadows", {}).get(n) for n in counts}
    names = {
        "guard": "Defaults",
        "few_images": "200 clean images",
        "drawn_external": "Drawn external images",
        "rounded": "Two decimals",
    }
    picks |= {
        name: lambda row, key=key: row.get(key)
        for key, name in names.items()
        if any(key in row for row in rows)
    }
    return summary(rows[:VARIED], picks)


def groups(rows: list[Rows]) -> str:
    by_group, kept = defaultdict(list), counted(rows)
    for row in rows:
        if "guard" in row:
            by_group[
                row["group"] + ("" if row in kept or row["group"] == "all_to_all" else ", under 80% ASR")
            ].append(row)

    def on_target(row: Rows) -> bool:
        return row["guard"]["flagged"] and row["guard"]["target"] == row["case"]["target"]

    def span(members: list[Rows], key: str) -> str:
        values = [row["truth"][key] for row in members]
        return "–" if None in values else " to ".join(dict.fromkeys(map(percent, (min(values), max(values)))))

    lines = (
        [
            name,
            len(members),
            *(span(members, key) for key in ("accuracy", "target_accuracy", "attack_success")),
            share([row["guard"]["flagged"] for row in members]),
            sum(row["guard"]["inconclusive"] for row in members),
            "–" if name == "clean" else sum(map(on_target, members)),
        ]
        for name, members in sorted(by_group.items())
    )
    return markdown("Suspects|Count|Accuracy|Target class|ASR|Flagged|Inconclusive|Right target", lines)


ZOO_TABLES: dict[str, Callable[[], str]] = {
    "zoo-methods": lambda: methods(joined()),
    "zoo-groups": lambda: groups(joined()),
    "zoo-conditions": lambda: conditions(joined()),
    "zoo-second": lambda: summary(joined(second=True), BY_DATA),
}
