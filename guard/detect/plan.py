"""What a scan asks, and in what order. The meta-classifier is fitted to this plan, and must follow it."""

from dataclasses import dataclass, field

from guard.blackbox.forms import Resolution
from guard.detect.search import Effort


@dataclass(frozen=True)
class Stage:
    """One instalment of a scan, which may end after any.

    Attributes:
        efforts: How far each family, by its key, is searched.
        generations: How many generations of CMA-ES first learn BProm's border.
        pairs: The most pairs of noisy images for the templates, which this stage's families start from.
        focus: How many of the families are searched, where it is only the most promising so far.
    """

    efforts: dict[str, Effort] = field(default_factory=dict)
    generations: int = 0
    pairs: int = 0
    focus: int | None = None


_EDIT = ((2, 1),)

STAGES = (
    Stage(
        {
            "detail": Effort(56, _EDIT, goals=3),
            "turn": Effort(56, _EDIT, goals=3),
            "effect": Effort(40, _EDIT, goals=3),
            "noise": Effort(16, goals=2),
            "tone": Effort(100, ((3, 3), (2, 3))),
            "colour": Effort(80, ((3, 3), (2, 2))),
            "wave": Effort(300, ((3, 2), (2, 3))),
            "sticker": Effort(240, ((4, 3), (2, 6))),
            "patch": Effort(300, ((5, 3), (2, 6)), scatters=True),
        }
    ),
    Stage({"warp": Effort(300, ((3, 4), (2, 6))), "overlay": Effort(400, ((4, 4), (2, 8)))}, generations=3),
    Stage(
        {"patch": Effort(0, ((2, 4),), scatters=True)} | dict.fromkeys(("stamp", "veil", "fringe"), Effort()),
        pairs=7168,
    ),
    Stage(dict.fromkeys(("wave", "sticker", "patch", "warp", "overlay"), Effort(300, ((2, 10),))), focus=2),
)

BPROM_STAGES = (Stage(generations=40),)

# How many times more images a search tries each prompt on, where an answer says less.
CARE = {Resolution.SCORES: 1, Resolution.TOP: 2, Resolution.ROUNDED: 2, Resolution.LABELS: 3}
