"""Open a saved model or report."""

from typing import Any

import torch
from torch import Tensor, nn

from guard import storage
from guard.defend import Defend
from guard.models import blueprint
from guard.training import Model, Plain
from guard.trap import Report


def load(path: storage.StrPath, *, backbone: nn.Module | None = None) -> Any:
    """Open a file written by ``model.save`` or ``report.save``. No code in it can run.

    It returns the model, in eval mode, or the report.

    Args:
        path: The file.
        backbone: A module to load the weights into. A timm model is rebuilt by name and needs none,
            unless its layers were changed after it was created.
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
                f"The backbone in {path} is not one that timm can rebuild by name. "
                "Build it as you did for training, and pass it as backbone=."
            )
        _require_weights_for(fields["blueprint"], tensors, path)
        backbone = blueprint.build(fields["blueprint"])
    model = {"Defend": Defend, "Plain": Plain}[fields["class"]](backbone)
    model._restore(fields, tensors)
    return model.eval()


def _require_weights_for(plan: dict[str, Any], tensors: dict[str, Tensor], path: storage.StrPath) -> None:
    """Refuse to build a backbone that is larger than the file, which would be a way to exhaust the memory."""
    weights = storage.unnest("backbone", tensors)
    if plan["arguments"].get("depth", 0) <= len(weights):
        with torch.device("meta"):
            needed = sum(weight.numel() for weight in blueprint.build(plan).parameters())
        if needed <= sum(weight.numel() for weight in weights.values()):
            return
    raise ValueError(f"{path} cannot be opened: it declares a larger backbone than it has weights for.")
