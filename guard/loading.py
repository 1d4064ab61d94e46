"""Open a saved model or report."""

from typing import Any

from torch import nn

from guard import storage
from guard.defend import Defend
from guard.models import blueprint
from guard.models.untrusted import opening
from guard.training import Model, Plain
from guard.trap import Report


def load(path: storage.StrPath, *, backbone: nn.Module | None = None) -> Any:
    """Open a file written by ``model.save`` or ``report.save``. No code in it can run.

    It returns the model, in eval mode, or the report.

    Args:
        path: The file.
        backbone: A module to load the weights into. A timm, transformers or Keras model is rebuilt and
            needs none, unless it has layers of your own or was changed after it was created.
    """
    if storage.kind_of(path) == "report":
        return load_report(path)
    return load_model(path, backbone)


def load_report(path: storage.StrPath) -> Report:
    """Open a report as ``load`` does, and refuse any other kind of file."""
    return Report._from_parts(*storage.load(path, "report"))


def load_model(path: storage.StrPath, backbone: nn.Module | None = None) -> Model:
    """Open a model as ``load`` does, and refuse any other kind of file."""
    fields, tensors = storage.load(path, "model")
    if backbone is None:
        if fields["blueprint"] is None:
            raise ValueError(
                f"The backbone in {path} is not one that timm, transformers or Keras can rebuild. "
                "Build it as you did for training, and pass it as backbone=."
            )
        with opening(path):
            backbone = blueprint.build_for(fields["blueprint"], storage.unnest("backbone", tensors))
    model = {"Defend": Defend, "Plain": Plain}[fields["class"]](backbone)
    model._restore(fields, tensors)
    return model.eval()
