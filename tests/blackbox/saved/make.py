"""Wrote the answers beside it. Run from tests/blackbox as ``python -m saved.make``, with guard 0.4.0."""

from contextlib import closing

from toys import IMAGES, logits

from guard.blackbox import BlackBox
from guard.blackbox.journal import Journal

MODELS = {
    "rounded": lambda x: logits(x).softmax(1).round(decimals=6),
    "sigmoids": lambda x: logits(x).sigmoid(),
}
for name, model in MODELS.items():
    with closing(Journal(f"saved/{name}-0.4.0.db")) as journal:
        box = BlackBox(model, 10, journal=journal)
        box.check_same_model(IMAGES)
        # As in a search, the second question depends on how the first answer was read.
        box(IMAGES[:20] * box(IMAGES[:20]).amin(1).div(-80).view(-1, 1, 1, 1))
