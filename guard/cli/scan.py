"""``guard scan``: a verdict on one model, with the evidence for it."""

import json
from argparse import Namespace
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from guard import storage
from guard.blackbox import QueryFn
from guard.blackbox.box import ForeignAnswersError
from guard.blackbox.hashes import sha256_of
from guard.blackbox.journal import Journal, key_of
from guard.cli import Result, inputs, models, output
from guard.cli.scan_page import scan_page
from guard.detect import Detect, Meta, Verdict
from guard.detect.inputs import declared_by, with_inputs
from guard.storage import write_atomically
from guard.training.progress import say

PRODUCTS = ("verdict.json", "report.html", "answers.db", "trigger.guard")
CODES = {"no backdoor found": 0, "backdoored": 1, "inconclusive": 3}
READING = ("bgr", "scale", "mean", "std", "layout", "output")  # The options that change a model's answers.
LATER = ("output", "images", "size", "grey", "classes")  # Unset, they leave a scan that 0.4.0 began its name.
FEW_ANSWERS = 300


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    replaying = not models.is_url(options.model) and options.model.endswith(".db")
    meta = _saved_detector(options)
    query_fn = None if replaying else models.open_model(options)
    subject = _saved_model(Path(options.model)) if replaying else models.identify(options.model)
    if query_fn and options.images:
        channels, height, width = getattr(query_fn, "input_shape", (None,) * 3)
        query_fn.input_shape = 1 if options.grey else channels, options.size or height, options.size or width
    declared = declared_by(query_fn) if query_fn else _declared_in(Path(options.model))
    meta = with_inputs(meta, options.images, inputs.class_names(options), declared, options.seed)
    detector = Detect(meta, seed=options.seed)
    if (size := getattr(query_fn, "stretches_to", None)) and size != (own := meta.probe.shape[1:]):
        say(f"The {own[0]}×{own[1]} images are stretched to the model's {size[0]}×{size[1]}.")
    subject |= {"detector_sha256": options.detector and sha256_of(options.detector), "seed": options.seed}
    if options.images:
        subject["images_sha256"] = key_of(meta.probe.images.mul(255).round()).hex()
    if options.classes:
        subject["classes"] = meta.class_names
    reading = {} if replaying else {"reading": {name: getattr(options, name) for name in READING}}
    earlier = _earlier_verdict(out, work)
    _require_own_trigger(out / "trigger.guard")
    extends = not replaying and _extends(earlier, subject | reading, options.budget)
    output.refuse_to_replace([out / name for name in PRODUCTS], work, options.overwrite or extends)
    limits = {"budget": options.budget, "false_alarm_rate": options.false_alarm_rate}
    unset = [name for name in LATER if not getattr(options, name)]
    settings = output.settings_of(options, subject, free=("model", "batch_size", "upload", *limits, *unset))
    with output.workspace(work, settings, options.overwrite) as progress:
        answers = Path(options.model) if replaying else progress / "answers.db"
        if extends and not answers.exists() and (out / "answers.db").exists():
            write_atomically(answers, (out / "answers.db").read_bytes())
        if query_fn:
            verdict = _scan(detector, query_fn, answers, limits, options.overwrite)
            with closing(Journal(answers)) as journal:
                journal.note(subject)
        else:
            verdict = detector.replay(answers, **limits)
        output.claim(work)
        data = subject | reading | {"budget": options.budget, "date": str(datetime.now(UTC).date())}
        data |= verdict.to_dict()
        write_atomically(out / "answers.db", answers.read_bytes())
        write_atomically(out / "report.html", scan_page(verdict, meta.probe, data))
        (out / "trigger.guard").unlink(missing_ok=True)
        if verdict.trigger:
            verdict.trigger.save(out / "trigger.guard")
        output.write_json(out / "verdict.json", data)
    return Result(f"{verdict}\nWrote {out / 'report.html'}.", data, CODES[verdict.outcome])


def _saved_detector(options: Namespace) -> Meta | None:
    if options.images:
        output.require_apart(options.out, options.images)
    elif options.size or options.grey:
        raise ValueError("--size and --grey say how to read --images. A detector's images keep their shape.")
    else:
        options.detector = options.detector or Path("detector.guard")
    if options.detector and not options.detector.exists():
        raise FileNotFoundError(
            f"There is no detector at {options.detector}. Scan with --images FOLDER, or make one with guard "
            "calibrate."
        )
    return Detect(options.detector).meta


def _declared_in(answers: Path) -> dict[str, Any]:
    with closing(Journal(answers)) as journal:
        return journal.declared


def _scan(
    detector: Detect, query_fn: QueryFn, answers: Path, limits: dict[str, Any], afresh: bool
) -> Verdict:
    try:
        return detector.scan(query_fn, answers=answers, **limits)
    except ForeignAnswersError as error:
        if not afresh:
            raise ValueError(
                "The model no longer gives the answers that were saved. Add --overwrite to start afresh."
            ) from error
    except (ValueError, TypeError, OSError):
        _forget_if_few(answers)
        raise
    answers.unlink()
    return _scan(detector, query_fn, answers, limits, afresh=False)


def _forget_if_few(answers: Path) -> None:
    """A scan that failed its first checks should not stand in the way of one with mended options."""
    with closing(Journal(answers)) as journal:
        spent = journal.spent
    if spent <= FEW_ANSWERS:
        answers.unlink()


def _saved_model(answers: Path) -> dict[str, Any]:
    """Say which model gave these answers, as far as they record it."""
    if not answers.is_file():
        raise FileNotFoundError(f"There are no saved answers at {answers}.")
    with closing(Journal(answers)) as journal:
        notes = {key: value for key, value in journal.notes.items() if isinstance(value, str)}
    return {
        "model": notes.get("model", str(answers)),
        "model_sha256": notes.get("model_sha256"),
        "replayed_from": str(answers),
    }


def _earlier_verdict(out: Path, work: Path) -> dict[str, Any]:
    """Return the verdict in ``out``, if any. Files there that no scan wrote are never replaced."""
    with suppress(OSError, ValueError, TypeError):
        verdict = dict(json.loads((out / "verdict.json").read_bytes()))
        if {"detector_sha256", "outcome", "queries"} <= verdict.keys():
            return verdict
    for path in (out / name for name in PRODUCTS):
        if path.exists() and not (work / "claimed").exists():
            raise FileExistsError(
                f"{path} exists, and no scan left a verdict beside it. Choose another --out."
            )
    return {}


def _require_own_trigger(path: Path) -> None:
    with suppress(ValueError):
        if not path.exists() or storage.kind_of(path) == "trigger":
            return
    raise FileExistsError(f"{path} exists, and is not a scan's trigger. Choose another --out.")


def _extends(earlier: dict[str, Any], scan: dict[str, Any], budget: int) -> bool:
    """Whether this is an earlier scan that did not pass the model, with more budget."""
    return (
        earlier.get("outcome") in ("inconclusive", "backdoored")
        and budget > earlier.get("budget", earlier["queries"])
        and all(earlier.get(key, value) == value for key, value in scan.items())
    )
