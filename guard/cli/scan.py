"""``guard scan``: a verdict on one model, with the evidence for it."""

import json
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from guard.blackbox import QueryFn
from guard.blackbox.box import ForeignAnswersError
from guard.blackbox.hashes import sha256_of
from guard.blackbox.journal import Journal
from guard.cli import Result, models, output
from guard.cli.scan_page import scan_page
from guard.detect import Detect, Verdict
from guard.storage import write_atomically
from guard.training.progress import say

PRODUCTS = ("verdict.json", "report.html", "answers.db")
CODES = {"no backdoor found": 0, "backdoored": 1, "inconclusive": 3}
READING = ("bgr", "scale", "mean", "std", "layout", "output")  # The options that change a model's answers.
FEW_ANSWERS = 300


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    if not options.detector.exists():
        raise FileNotFoundError(f"There is no detector at {options.detector}. Make one with guard calibrate.")
    detector = Detect(options.detector, seed=options.seed)
    assert detector.meta is not None
    replaying = not models.is_url(options.model) and options.model.endswith(".db")
    query_fn = None if replaying else models.open_model(options)
    if (size := getattr(query_fn, "stretches_to", None)) and size != (own := detector.meta.probe.shape[1:]):
        say(f"The detector's {own[0]}×{own[1]} images are stretched to the model's {size[0]}×{size[1]}.")
    subject = _saved_model(Path(options.model)) if replaying else models.identify(options.model)
    subject |= {"detector_sha256": sha256_of(options.detector), "seed": options.seed}
    reading = {} if replaying else {"reading": {name: getattr(options, name) for name in READING}}
    earlier = _earlier_verdict(out, work)
    extends = not replaying and _extends(earlier, subject | reading, options.budget)
    output.refuse_to_replace([out / name for name in PRODUCTS], work, options.overwrite or extends)
    limits = {"budget": options.budget, "false_alarm_rate": options.false_alarm_rate}
    unset = () if options.output else ("output",)  # So that an unfinished scan by 0.4.0 has the same name.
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
        data = subject | reading | {"budget": options.budget} | verdict.to_dict()
        write_atomically(out / "answers.db", answers.read_bytes())
        write_atomically(out / "report.html", scan_page(verdict, detector.meta.probe, subject))
        output.write_json(out / "verdict.json", data)
    return Result(f"{verdict}\nWrote {out / 'report.html'}.", data, CODES[verdict.outcome])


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


def _extends(earlier: dict[str, Any], scan: dict[str, Any], budget: int) -> bool:
    """Whether this is an earlier scan that did not pass the model, with more budget."""
    return (
        earlier.get("outcome") in ("inconclusive", "backdoored")
        and budget > earlier.get("budget", earlier["queries"])
        and all(earlier.get(key, value) == value for key, value in scan.items())
    )
