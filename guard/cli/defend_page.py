"""What the report of ``guard defend`` says."""

from argparse import Namespace
from collections import Counter
from typing import Any

from guard import __version__
from guard.cli.inputs import Images
from guard.defend import Defend
from guard.reports import Chart, Picture, Section, page
from guard.text import name_class
from guard.trap.estimate import estimate_trigger
from guard.trap.report import SEARCHED

SHOWN = 24
MOST_TRIGGERS = 3
GALLERIES = {
    "poisoned": ("Suspects", "guard trained around these."),
    "doubtful": (
        "Doubtful samples",
        "These were trained on. If they share a mark, remove them and train again.",
    ),
}


def defend_page(model: Defend, data: Images, rows: list[dict[str, Any]], options: Namespace) -> bytes:
    """``rows`` are those of suspects.csv."""
    assert model.history is not None
    report, history, sections = model.report, model.history.history, []
    for status, (title, text) in GALLERIES.items():
        if listed := [row for row in rows if row["status"] == status]:
            shown = listed[:: -(-len(listed) // SHOWN)]
            pictures = [
                Picture(
                    data[row["index"]][0],
                    [row["file"] or f"Sample {row['index']}", f"{row['label']}, score {row['score']:.2f}"],
                )
                for row in shown
            ]
            count = f"Here are {len(shown)} of {len(listed):,}, from the highest scores to the lowest."
            sections.append(Section(title, [f"{text} {count} suspects.csv lists them all."], pictures))
    if report.suspects:
        pictures = []
        for target, _ in Counter(data.labels[report.suspects].tolist()).most_common(MOST_TRIGGERS):
            mean, difference = estimate_trigger(data, report, target)
            name = f"Class {name_class(target, report.class_names)}"
            pictures += [
                Picture(mean, [name, "Mean suspect"]),
                Picture(difference, [name, "Minus the honest mean"]),
            ]
        text = (
            "Subjects average out, and a fixed trigger remains. A warp, or a mark that moves, leaves little."
        )
        sections.append(Section("Estimated trigger", [text], pictures))

    def curves(key: str) -> Chart:
        series = {"training": history[key]} | (
            {"validation": history[f"val_{key}"]} if f"val_{key}" in history else {}
        )
        return Chart(key.capitalize(), "Epoch", series)

    note = ["Samples with a confirmed trigger are left out of the accuracy."] if report.poisoned else []
    sections.append(Section("Training", note, charts=[curves("loss"), curves("accuracy")]))
    limits = [
        f"guard searched for {SEARCHED}.",
        "It can miss a trigger that fewer than about 30 images carry, that hides most of the image, or that "
        "lies somewhere else in every image.",
    ]
    sections.append(Section("What this cannot see", limits))
    facts = {
        "Data": options.data,
        "Training images": f"{len(data):,}, of {len(data.labels.unique())} classes",
        "Backbone": f"{options.backbone}, at {model.backbone_shape[-1]} pixels",
        "Epochs and seed": f"{options.epochs} and {options.seed}",
        "guard": __version__,
    }
    tone = "found" if report.poisoned else "doubt" if report.inconclusive else ""
    return page(report.outcome.capitalize(), tone, str(report), facts, sections)
