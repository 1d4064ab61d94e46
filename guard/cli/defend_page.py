"""What the page of ``guard defend`` adds to that of ``guard audit``."""

from argparse import Namespace

from guard.cli.audit_page import audit_page
from guard.cli.findings import Part
from guard.defend import Defend
from guard.reports import Chart, Section


def defend_page(model: Defend, part: Part, options: Namespace) -> bytes:
    assert model.history is not None
    history = model.history.history

    def curves(key: str) -> Chart:
        series = {"training": history[key]} | (
            {"validation": history[f"val_{key}"]} if f"val_{key}" in history else {}
        )
        return Chart(key.capitalize(), "Epoch", series)

    note = ["The model was trained around the suspects, and they are left out of the accuracy."]
    training = Section("Training", note * model.report.poisoned, charts=[curves("loss"), curves("accuracy")])
    facts = {
        "Backbone": f"{options.backbone}, at {model.backbone_shape[-1]} pixels",
        "Epochs and seed": f"{options.epochs} and {options.seed}",
    }
    return audit_page([part], facts, [training])
