"""What the page needs for a review: the suspects by group, and honest images to compare them with."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import chain, groupby, zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from guard.cli import inputs
from guard.cli.findings import COLUMNS, Part
from guard.data.convert import resize
from guard.reports import sheet
from guard.reports.thumbnails import GRADES, data_uri, thumbnails
from guard.text import printable
from guard.trap.decisions import AUTO, DROP, KEEP
from guard.trap.estimate import FEWEST_AVERAGED, estimate_mark, moments
from guard.trap.findings import ALL_TO_ALL, CLEAN_LABEL, LABEL_NOISE, MISLABELLED, POISONED, UNCONFIRMED
from guard.trap.locate import locate_mark

MOST_PICTURED = 20_000
MOST_MARKS = 50
MOST_LOCATED, LOCATED_PIXELS = 24, 8 * 224**2  # To locate one suspect's mark costs 50 passes.
MOST_CLASSES, HONEST = 100, 8  # Honest images, of each class that is shown.
SHARP = 96  # Suspects, from the top of each group in turn, that are as sharp as the honest images.
SHARP_BYTES, OTHER_BYTES = 3_000_000, 10_000_000
SMALL_SIDE = 64  # Smaller images are shown as squares of pixels.

KINDS = {
    MISLABELLED: (
        "Wrongly labelled poison",
        "These share a trigger, and seem to show other things than their label. A model would learn to give "
        "that label to anything with the trigger.",
    ),
    ALL_TO_ALL: (
        "Poison across classes",
        "These share a trigger with images of other classes, and seem to be wrongly labelled. A model would "
        "learn to change its answer wherever it sees the trigger.",
    ),
    CLEAN_LABEL: (
        "Shared mark, right labels",
        "These share a mark, and seem to be rightly labelled. It may be a harmless watermark, or a "
        "clean-label attack. Keep them only if you know where the mark comes from, since a model may learn "
        "to give this label to anything that bears it.",
    ),
    LABEL_NOISE: (
        "Label noise",
        "These seem to be wrongly labelled, but share no mark that guard can see. Such mistakes cost "
        "accuracy, and teach no trigger.",
    ),
    UNCONFIRMED: (
        "Unconfirmed",
        "These stand apart, but could not be confirmed as poison. Drop them if they share a mark or are "
        "wrongly labelled. Keep them if they are just one sort of their class.",
    ),
    "": ("Decided by you", "guard did not suspect these."),
}
UNMARKED = ("", LABEL_NOISE)  # These come last.

Key = tuple[int, int]  # A part's place among the parts, and a sample's index in it.


def review_of(parts: Sequence[Part]) -> dict[str, Any] | None:
    """Return the data of reports/templates/review.js, or None if there is nothing to decide.

    Each sample has its ``line`` of the CSV file, all but the decision, so the script escapes nothing.
    """
    samples: dict[Key, dict[str, Any]] = {}
    groups: dict[tuple[int, int, str], list[Key]] = defaultdict(list)
    for place, part in enumerate(parts):
        for row, sample in zip(part.rows, _samples(part), strict=True):
            samples[place, row["index"]] = sample
            groups[place, sample["label"], row["kind"]].append((place, row["index"]))
    if not samples:
        return None
    order = sorted(groups, key=lambda key: (key[2] in UNMARKED, key[0], -len(groups[key])))
    in_turn = [
        key
        for _, some in groupby(order, lambda key: key[2] in UNMARKED)
        for key in chain(*zip_longest(*(groups[each] for each in some)))
        if key
    ][:MOST_PICTURED]
    honest = _honest(parts[0], [samples[key] for key in in_turn])

    def image_of(key: Key) -> Tensor:
        return parts[key[0]].data[key[1]][0]

    pictures = thumbnails([*in_turn[:SHARP], *chain(*honest.values())], image_of, SHARP_BYTES)
    pictures |= thumbnails(sorted(in_turn[SHARP:]), image_of, OTHER_BYTES)
    names, described = [printable(name) for name in inputs.names_of(parts[0].data)], []
    names += [printable(name) for part in parts for name in inputs.names_of(part.data)[len(names) :]]
    picturing = _Marks(parts[0])
    marks = {
        key: picturing.of(parts[key[0]], [i for _, i in groups[key]], *key[1:]) for key in order[:MOST_MARKS]
    }
    boxed = {key for group, mark in marks.items() if mark.get("box") for key in groups[group]}
    for index, spot in _spots(
        parts[0], [key[1] for key in in_turn if key[0] == 0 and key not in boxed]
    ).items():
        samples[0, index]["spot"] = spot
    for place, label, kind in order:
        keys, part, mark = groups[place, label, kind], parts[place], marks.get((place, label, kind), {})
        name = names[label] + (f" ({part.name})" if len(parts) > 1 else "")
        title, meaning = KINDS.get(kind, (printable(kind).capitalize(), "These stand apart."))
        described.append(
            mark
            | {
                "name": name,
                "kind": title,
                "title": f"{title}: {len(keys):,} labelled {name}",
                "meaning": meaning + " The yellow box shows where the mark lies." * bool(mark.get("box")),
                "samples": [samples[key] | {"picture": pictures.get(key)} for key in keys],
            }
        )
    return {
        "groups": described,
        "honest": {label: [pictures[key] for key in keys] for label, keys in honest.items()},
        "names": {label: names[label] for label in {*honest, *(key[1] for key in groups)}},
        "smooth": min(image_of(in_turn[0]).shape[1:]) > SMALL_SIDE,
        "header": ",".join(COLUMNS),
        "auto": [AUTO + DROP, AUTO + KEEP],
    }


def _samples(part: Part) -> list[dict[str, Any]]:
    """``kept`` is what guard would do by itself."""
    ids, kept = np.array([row["index"] for row in part.rows], int), part.found.kept
    others = np.full(len(ids), -1) if part.report.resembles is None else part.report.resembles[ids]
    table = sheet(COLUMNS[:-1], ([row[key] for key in COLUMNS[:-1]] for row in part.rows))
    lines = table.decode("utf-8-sig").split("\r\n")[1:-1]  # The sheet spells out line breaks in names.
    return [
        {
            "line": line,
            "name": printable(row["file"] or f"Sample {row['index']}"),
            "label": int(part.report.labels[row["index"]]),
            "resembles": int(other),
            "score": row["score"],
            "kept": bool(kept[row["index"]]),
            "decision": "" if row["decision"].startswith(AUTO) else row["decision"],
        }
        for row, line, other in zip(part.rows, lines, others, strict=True)
    ]


def _spots(training: Part, ids: list[int]) -> dict[int, str]:
    """Return the first few of these that are poison, each darkened except where it shows the trigger."""
    spots, status = {}, training.found.status
    count = min(MOST_LOCATED, LOCATED_PIXELS // training.data[0][0][0].numel())
    for index in [index for index in ids if status[index] == POISONED][:count]:
        if (heat := locate_mark(training.data, training.found, index)) is not None:
            image = training.data[index][0]
            spots[index] = data_uri(
                image * (0.15 + 0.85 * resize(heat[None, None], image.shape[1:])[0]), GRADES[1]
            )
    return spots


def _fit(part: Part) -> np.ndarray:
    return np.flatnonzero(part.report.kept & ~part.report.set_apart)


def _honest(training: Part, samples: Sequence[dict[str, Any]]) -> dict[int, list[Key]]:
    """Return some fit samples of the suspects' labels, of the classes that they resemble, and of others."""
    fit, wanted = _fit(training), list[int]()
    labels = training.report.labels[fit]
    for key in ("label", "resembles"):
        wanted += [label for label, _ in Counter(sample[key] for sample in samples).most_common()]
    present, honest = np.unique(labels).tolist(), {}
    wanted += present if len(present) <= MOST_CLASSES // 4 else []
    for label in [label for label in dict.fromkeys(wanted) if label in present][:MOST_CLASSES]:
        ids = fit[labels == label]
        honest[label] = [(0, int(index)) for index in ids[:: max(1, len(ids) // HONEST)][:HONEST]]
    return honest


class _Marks:
    """Pictures each group's mark against fit training samples: those of its class, if it belongs there."""

    def __init__(self, training: Part) -> None:
        self.training, self.fit, self.honest_mean = training, _fit(training), cache(self._honest_mean)

    def of(self, part: Part, ids: list[int], label: int, kind: str) -> dict[str, Any]:
        if len(ids) < FEWEST_AVERAGED or not len(self.fit) or kind in UNMARKED:
            return {}
        own_class = kind in (CLEAN_LABEL, UNCONFIRMED) and label in self.training.report.labels[self.fit]
        mean, difference, box = estimate_mark(
            part.data, np.array(ids), self.honest_mean(label if own_class else None)
        )
        return {"mean": data_uri(mean, GRADES[1]), "difference": data_uri(difference, GRADES[1]), "box": box}

    def _honest_mean(self, label: int | None) -> Tensor:
        ids = self.fit if label is None else self.fit[self.training.report.labels[self.fit] == label]
        return moments(self.training.data, ids)[0]
