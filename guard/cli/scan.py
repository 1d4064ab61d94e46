"""``guard scan``: a verdict on one model, with the evidence for it."""

import hashlib
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from guard.blackbox.journal import Journal
from guard.cli import Result, models, output
from guard.cli.scan_page import scan_page
from guard.detect import Detect, Verdict
from guard.storage import write_atomically

PRODUCTS = ("verdict.json", "report.html", "answers.db")
CODES = {"no backdoor found": 0, "backdoored": 1, "inconclusive": 3}
FEW_ANSWERS = 300


def run(options: Namespace) -> Result:
    out, work = options.out, options.out / output.UNFINISHED
    if not options.detector.exists():
        raise FileNotFoundError(f"There is no detector at {options.detector}. Make one with guard calibrate.")
    detector = Detect(options.detector, seed=options.seed)
    assert detector.meta is not None
    output.refuse_to_replace([out / name for name in PRODUCTS], work, options.overwrite)
    replaying = not models.is_url(options.model) and options.model.endswith(".db")
    query_fn = None if replaying else models.open_model(options)[0]
    subject = {
        "model": models.model_name(options.model),
        "model_sha256": None if models.is_url(options.model) else _sha256(Path(options.model)),
        "detector_sha256": _sha256(options.detector),
        "seed": options.seed,
    }
    limits = {"budget": options.budget, "false_alarm_rate": options.false_alarm_rate}
    settings = output.settings_of(options, subject, free=("model", "batch_size", *limits))
    with output.workspace(work, settings, options.overwrite) as progress:
        answers = Path(options.model) if replaying else progress / "answers.db"
        try:
            verdict: Verdict = (
                detector.scan(query_fn, answers=answers, **limits)
                if query_fn
                else detector.replay(answers, **limits)
            )
        except (ValueError, TypeError, OSError):
            if not replaying:
                _forget_if_few(answers)
            raise
        output.claim(work)
        data = subject | verdict.to_dict()
        write_atomically(out / "answers.db", answers.read_bytes())
        write_atomically(out / "report.html", scan_page(verdict, detector.meta.probe, subject))
        output.write_json(out / "verdict.json", data)
    return Result(f"{verdict}\nWrote {out / 'report.html'}.", data, CODES[verdict.outcome])


def _forget_if_few(answers: Path) -> None:
    """A scan that failed its first checks should not stand in the way of one with mended options."""
    with closing(Journal(answers)) as journal:
        spent = journal.spent
    if spent <= FEW_ANSWERS:
        answers.unlink()


def _sha256(path: Path) -> str:
    with (path / "model.guard" if path.is_dir() else path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
