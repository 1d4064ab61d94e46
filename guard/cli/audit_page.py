"""The page of ``guard audit``, to which ``guard defend`` adds its training."""

from collections.abc import Mapping, Sequence

from guard.cli.findings import Part, outcome_of, text_of
from guard.cli.review_page import review_of
from guard.reports import Section, page
from guard.trap.summary import SEARCHED
from guard.version import __version__

TONES = {"poisoned": "found", "inconclusive": "doubt", "no backdoor found": ""}
LIMITS = [
    f"guard searched for {SEARCHED}.",
    "It can miss a trigger that fewer than about 30 images carry, or that passes for ordinary "
    "variation, such as a small sticker among busy photographs.",
]


def audit_page(parts: Sequence[Part], facts: Mapping[str, object], more: Sequence[Section] = ()) -> bytes:
    """``facts`` are the command's own settings, and ``more`` follows the findings."""
    counts = {
        f"Images in {part.name}": f"{len(part.data):,}, of {len(part.data.labels.unique())} classes; "
        f"{int(part.report.kept.sum()):,} to keep"
        for part in parts
    }
    outcome, facts = outcome_of(parts), {"Data": parts[0].source, **counts, **facts, "guard": __version__}
    sections = [*more, Section("What this cannot see", LIMITS)]
    return page(outcome.capitalize(), TONES[outcome], text_of(parts), facts, sections, review_of(parts))
