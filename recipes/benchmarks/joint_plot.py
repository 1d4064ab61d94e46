"""Draw the course of the joint objective's training, from the results of ``joint``."""

import json

import matplotlib.pyplot as plt

from recipes.benchmarks.harness.bench import RESULTS

BACKBONE, DECOY = "#3b5b8c", "#c2621b"
PANELS = {
    "Accuracy": {"backbone_accuracy": ("backbone", BACKBONE), "decoy_accuracy": ("decoy", DECOY)},
    "Attack success": {
        "backbone_attack_success": ("backbone", BACKBONE),
        "decoy_attack_success": ("decoy", DECOY),
    },
    "H_h / (H_o + H_h)": {
        "honest_weight": ("honest samples", "#2e7d5b"),
        "poisoned_weight": ("poison", "#b3261e"),
    },
}


def main() -> None:
    courses = {}
    for run in ("wrn_16_1-200", "convnet6-24"):  # Each attack is drawn from its longest run.
        for name, row in json.loads((RESULTS / f"joint-{run}.json").read_text()).items():
            if "course" in row:
                courses.setdefault(name.split("/")[0], (run.split("-")[0], row["course"]))
    figure, grid = plt.subplots(
        len(courses), 3, figsize=(9, 2.1 * len(courses)), sharex=True, sharey=True, layout="constrained"
    )
    for (attack, (backbone, course)), axes in zip(courses.items(), grid, strict=True):
        axes[0].set(ylabel=f"{attack}, {backbone}", xscale="log", ylim=(-0.03, 1.03))
        for curves, axis in zip(PANELS.values(), axes, strict=True):
            for key, (label, colour) in curves.items():
                axis.plot([row["epoch"] for row in course], [row[key] for row in course], colour, label=label)
            axis.spines[["top", "right"]].set_visible(False)
    for title, top, bottom in zip(PANELS, grid[0], grid[-1], strict=True):
        top.set_title(title)
        bottom.legend(frameon=False, loc="center right")
        bottom.set_xlabel("Epoch")
        bottom.xaxis.set_major_formatter("{x:g}")
    figure.savefig(RESULTS.parents[2] / "docs" / "joint.png", dpi=100)


if __name__ == "__main__":
    main()
