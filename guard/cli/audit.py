"""``guard audit``: name the poisoned files of a data set, with no training."""

import os
import shutil
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from guard.cli import Result, findings, inputs, output
from guard.cli.audit_page import audit_page
from guard.cli.findings import Part
from guard.data import as_feed
from guard.data.files import ImageFiles
from guard.data.stored import Stored
from guard.loading import load_report
from guard.reports import sheet
from guard.storage import require_writable, write_atomically
from guard.training import pick_device
from guard.training.progress import say
from guard.training.ranks import join
from guard.trap import Report, audit
from guard.trap.decisions import AUTO, Row, read_decisions
from guard.trap.held_out import audit_held_out
from guard.trap.identity import Identity

PRODUCTS = ("report.html", "suspects.csv", "keep.csv", "report.guard", "summary.json")
CODES = {"no backdoor found": 0, "poisoned": 1, "inconclusive": 3}


def run(options: Namespace) -> Result:
    out, work, stored = options.out, options.out / output.UNFINISHED, Stored(options.data)
    products = [out / name for name in PRODUCTS]
    output.require_apart(out, options.data, products)
    given = load_report(options.report) if options.report else None
    rows = read_decisions(options.decisions) if options.decisions else None
    if others := {row.split for row in rows or []} - {"train", *stored.parts}:
        raise ValueError(f"{options.decisions} is not of this data, which has no {min(others)} part.")
    if not join(pick_device(options.device)).leads:  # Under torchrun, one rank writes and reports.
        _search(stored, _read(stored, options), given, rows, options)
        raise SystemExit
    if options.copy_to:
        _require_free(options.copy_to, options)
    output.refuse_to_replace(products, work, options.overwrite)
    say(f"Reading {options.data}...")
    sets = _read(stored, options)
    seen = inputs.announce(stored, sets)

    with output.workspace(work, "audit", options.overwrite):
        parts = _search(stored, sets, given, rows, options)
        output.claim(work)
        parts[0].report.save(out / "report.guard")
        write_atomically(out / "suspects.csv", findings.suspects_sheet(parts))
        write_atomically(out / "keep.csv", _manifest(parts))
        write_atomically(out / "report.html", audit_page(parts, {"Seed": options.seed}))
        copy = _copy(stored, parts, options.copy_to) if options.copy_to else None
        summary = findings.summary_of(parts) | {"data": seen, "copy": copy and str(copy)}
        output.write_json(out / "summary.json", summary)
    lines = [findings.text_of(parts), f"Wrote {out / 'report.html'}, suspects.csv and keep.csv."]
    if any(row["decision"].startswith(AUTO) for part in parts for row in part.rows):
        lines.append(
            "To overrule any of it, decide in report.html, and pass the file that it saves as --decisions."
        )
    if copy:
        lines.append(f"Copied the data to {copy}, less {sum(len(p.left_out) for p in parts):,} images.")
    return Result("\n".join(lines), summary, CODES[findings.outcome_of(parts)])


def _read(stored: Stored, options: Namespace) -> dict[str, inputs.Images]:
    """Return every part, with the training part first. Data that is not divided is that part."""
    names = [part for part in ("train", "val", "test") if part in stored.parts] or ["train"]
    shape = stored.shape(options.size) if options.size else stored.shape()
    return dict(zip(names, stored.read_all(names, shape, inputs.class_names(options)), strict=True))


def _search(
    stored: Stored,
    sets: dict[str, inputs.Images],
    given: Report | None,
    rows: list[Row] | None,
    options: Namespace,
) -> list[Part]:
    """Each part's decisions are its own: all are searched for all that the training part's search found."""
    settings, parts = (
        {"encoder": options.encoder, "seed": options.seed, "device": options.device},
        list[Part](),
    )
    ranks = join(pick_device(options.device))
    for name, data in sets.items():
        if given and not parts:
            feed = as_feed(data)
            if why := given.mismatch(data.labels, Identity.of(feed, ranks.survey(feed), ranks)):
                raise ValueError(f"{options.report} is not of this data: {why}. Leave --report out.")
            report = given
        else:
            if ranks.leads:
                say(f"Searching the {name} part...")
            report = audit_held_out(data, parts[0].found, **settings) if parts else audit(data, **settings)
        parts.append(Part(name, data, report if rows is None else report.with_rows(rows, name), stored.name))
    return parts


def _manifest(parts: Sequence[Part]) -> bytes:
    """List the samples to keep. The paths are absolute, so that the list can be read from anywhere."""

    def file(part: Part, index: int) -> str:
        return os.path.abspath(part.data.paths[index]) if isinstance(part.data, ImageFiles) else ""

    # A file may be listed twice, and be caught only once.
    dropped = {file(part, index) for part in parts for index in part.left_out} - {""}
    rows = []
    for part in parts:
        names, labels = inputs.names_of(part.data), part.data.labels.tolist()
        rows += [[index, file(part, index), names[labels[index]], part.name] for index in part.report.keep]
    return sheet(["index", "file", "label", "split"], (row for row in rows if row[1] not in dropped))


def _require_free(folder: Path, options: Namespace) -> None:
    """The copy never replaces anything, even with --overwrite: the folder may hold someone's only data."""
    output.require_apart(folder, options.data, option="--copy-to")
    if options.out.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"--out lies inside --copy-to {folder}, where it would pass for data. Part them.")
    if folder.is_dir() and any(path.name != output.UNFINISHED for path in folder.iterdir()):
        raise FileExistsError(f"--copy-to {folder} is not empty. Choose a new folder, or empty this one.")
    require_writable(folder)


def _copy(stored: Stored, parts: Sequence[Part], folder: Path) -> Path:
    """Copy out of sight first, so that an interruption leaves nothing that passes for the whole."""
    hidden = folder / output.UNFINISHED
    shutil.rmtree(hidden, ignore_errors=True)
    copy = stored.copy(hidden, {part.name: part.left_out for part in parts})
    for path in list(hidden.iterdir()):
        path.rename(folder / path.name)
    hidden.rmdir()
    return folder / copy.relative_to(hidden)
