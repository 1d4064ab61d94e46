"""Sum up the populations in zoo/."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median

import numpy as np
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from guard.attacks.drawn import HELD_OUT
from recipes.benchmarks.tables.markdown import Rows, markdown, percent

ZOO = Path(__file__).parents[3] / "zoo"
FLAGGED, DOUBTED, PASSED = OUTCOMES = "backdoored", "inconclusive", "no backdoor found"


def read(name: str) -> list[Rows]:
    return list(json.loads((ZOO / f"{name}.json").read_text()).values())


def share(hits: Iterable[bool]) -> str:
    """A count, with the 95% Wilson interval of its share."""
    hits = list(hits)
    if not hits:
        return "–"
    low, high = binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    return f"{sum(hits)} of {len(hits)} ({100 * low:.0f}–{100 * high:.0f})"


def auroc(truth: list[bool], scores: list[float]) -> str:
    """With a 95% interval from 1,000 resamplings of each kind."""
    clean, bad = (np.array(scores)[np.array(truth) == kind] for kind in (False, True))
    random = np.random.default_rng(0)
    gaps = (random.choice(bad, len(bad))[:, None] - random.choice(clean, len(clean)) for _ in range(1000))
    low, high = np.quantile([(np.sign(gap).mean() + 1) / 2 for gap in gaps], [0.025, 0.975])
    return f"{roc_auc_score(truth, scores):.3f} ({low:.2f}–{high:.2f})"


def on_target(row: Rows, verdict: Rows) -> bool:
    """A backdoor with several targets, or none, may be reported with no target."""
    return verdict["target"] in row["targets"] or (verdict["target"] is None and len(row["targets"]) != 1)


def summary(**keys: str) -> str:
    """Give a column to each detector, over the models that all of them judged."""
    rows = [row for row in read("new") if keys.keys() <= row.keys()]

    def column(key: str) -> list[str]:
        clean, bad = ([row for row in rows if ("kinds" in row) == kind] for kind in (False, True))
        flagged = [row for row in bad if row[key]["outcome"] == FLAGGED]
        passes = [row[key]["queries"] for row in rows if row[key]["outcome"] == PASSED]
        return [
            auroc(["kinds" in row for row in rows], [row[key]["score"] for row in rows]),
            *(share(row[key]["outcome"] == each for row in clean) for each in (FLAGGED, DOUBTED)),
            *(share(row[key]["outcome"] == each for row in bad) for each in OUTCOMES),
            share(on_target(row, row[key]) for row in flagged),
            f"{median([row[key]['queries'] for row in flagged] or [0]):,.0f}",
            f"{max(passes, default=0):,}",
        ]

    titles = "AUROC|Clean, flagged|Clean, inconclusive|Backdoored, flagged|Backdoored, inconclusive|"
    titles += "Backdoored, passed|Right target|Median queries to flag|Most queries to pass"
    return markdown(
        "|".join(["Figure", *keys.values()]), zip(titles.split("|"), *map(column, keys), strict=True)
    )


def grouped(group: Callable[[Rows], str | None], title: str) -> str:
    groups = defaultdict(list)
    for row in read("new"):
        if name := group(row):
            groups[name].append(row)

    def span(rows: list[Rows], key: str) -> str:
        values = [row[key] for row in rows if key in row]
        return " to ".join(dict.fromkeys(map(percent, (min(values), max(values))))) if values else "–"

    lines = (
        [
            name,
            *(span(rows, key) for key in ("accuracy", "target_accuracy", "attack_success")),
            *(sum(row["alone"]["outcome"] == each for row in rows) for each in OUTCOMES),
        ]
        for name, rows in sorted(groups.items())
    )
    return markdown(f"{title}|Accuracy|Target class|ASR|Flagged|Inconclusive|Passed", lines)


def kind_of(row: Rows) -> str | None:
    return ("kinds" in row and f"`{row['kinds'][0]}`{', held out' * (row['kinds'][0] in HELD_OUT)}") or None


def population() -> str:
    rows, lines = read("population"), []
    for task, count in [*sorted(Counter(row["task"] for row in rows).items()), ("all", len(rows))]:
        some = [row for row in rows if task in (row["task"], "all")]
        truth = ["kinds" in row for row in some]
        areas = (
            roc_auc_score(truth, [row["log_odds"][key] for row in some])
            for key in ("scores", "no_bprom", "top", "rounded", "labels")
        )
        lines.append([task, count - sum(truth), sum(truth), *(f"{area:.3f}" for area in areas)])
    return markdown(
        "Task|Clean|Backdoored|Every score|The same, without BProm's features|Top score|Rounded|Labels", lines
    )


ZOO_TABLES: dict[str, Callable[[], str]] = {
    "zoo-population": population,
    "zoo-summary": lambda: summary(alone="No shadows"),
    "zoo-shadows": lambda: summary(alone="No shadows", shadows="With shadows"),
    "zoo-tasks": lambda: grouped(
        lambda row: f"{row['task']}, {'backdoored' if 'kinds' in row else 'clean'}", "Models"
    ),
    "zoo-kinds": lambda: grouped(kind_of, "First trigger"),
}
