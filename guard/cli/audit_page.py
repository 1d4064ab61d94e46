"""The page of ``guard audit``, to which ``guard defend`` adds its training."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from guard.cli.findings import Part, outcome_of, text_of
from guard.reports import Picture, Section, page
from guard.text import name_class
from guard.trap.estimate import estimate_trigger
from guard.trap.report import DOUBTFUL, POISONED, SEARCHED
from guard.version import __version__

SHOWN = 24
MOST_TRIGGERS = 3
TONES = {"poisoned": "found", "inconclusive": "doubt", "no backdoor found": ""}
GALLERIES = {  # By status, and by whether they are kept.
    (POISONED, False): ("Suspects", "These carry a trigger, and no model should learn from them."),
    (DOUBTFUL, False): (
        "Doubtful samples, left out",
        "These stand apart. If they are honest, put them back.",
    ),
    (DOUBTFUL, True): ("Doubtful samples, kept", "These stand apart. If they share a mark, remove them."),
}
LIMITS = [
    f"guard searched for {SEARCHED}.",
    "It can miss a trigger that fewer than about 30 images carry, that hides most of the image, or that "
    "lies somewhere else in every image.",
]


def audit_page(parts: Sequence[Part], facts: Mapping[str, object], more: Sequence[Section] = ()) -> bytes:
    """``facts`` are the command's own settings, and ``more`` follows the findings."""
    sections: list[Section] = []
    for part in parts:
        where = f" in the {part.name} part" if len(parts) > 1 else ""
        sections += _galleries(part, where)
        # A few suspects are too few to average, where the training part has shown the trigger already.
        if part.report.suspects and (part is parts[0] or not parts[0].report.poisoned):
            sections.append(_trigger(part, where))
    counts = {
        f"Images in {part.name}": f"{len(part.data):,}, of {len(part.data.labels.unique())} classes; "
        f"{int(part.report.kept.sum()):,} to keep"
        for part in parts
    }
    outcome, facts = outcome_of(parts), {"Data": parts[0].source, **counts, **facts, "guard": __version__}
    sections += [*more, Section("What this cannot see", LIMITS)]
    return page(outcome.capitalize(), TONES[outcome], text_of(parts), facts, sections)


def _galleries(part: Part, where: str) -> Iterator[Section]:
    for key, (title, text) in GALLERIES.items():
        if listed := [row for row in part.rows if (row["status"], row["kept"]) == key]:
            pictures = [
                Picture(
                    part.data[row["index"]][0],
                    [row["file"] or f"Sample {row['index']}", f"{row['label']}, score {row['score']:.2f}"],
                )
                for row in listed[:: -(-len(listed) // SHOWN)]
            ]
            kinds = ", ".join(f"{n:,} {kind}" for kind, n in Counter(r["kind"] for r in listed).most_common())
            count = f"Here are {len(pictures)} of {len(listed):,} ({kinds}), from the highest score down."
            yield Section(title + where, [f"{text} {count} suspects.csv lists them all."], pictures)


def _trigger(part: Part, where: str) -> Section:
    report, pictures = part.report, []
    for target, _ in Counter(report.labels[report.suspects].tolist()).most_common(MOST_TRIGGERS):
        mean, difference = estimate_trigger(part.data, report, target)
        name = f"Class {name_class(target, report.class_names)}"
        pictures += [
            Picture(mean, [name, "Mean suspect"]),
            Picture(difference, [name, "Minus the honest mean"]),
        ]
    text = "Subjects average out, and a fixed trigger remains. A warp, or a mark that moves, leaves little."
    return Section(f"Estimated trigger{where}", [text], pictures)
