"""Open a saved model, report, trigger or filter."""

from typing import Any

from torch import nn

from guard import storage
from guard.blackbox import QueryFn
from guard.defaults import DEFAULT_ENCODER
from guard.defend import Defend
from guard.detect.trigger import load_trigger
from guard.models import blueprint
from guard.models.encoder import EncoderChoice
from guard.models.keras_backbone import as_module
from guard.models.untrusted import opening
from guard.remedy import Filter, Repair
from guard.training import Model, Plain
from guard.trap import Report


def load(
    path: storage.StrPath,
    *,
    backbone: nn.Module | None = None,
    query_fn: QueryFn | None = None,
    encoder: EncoderChoice = DEFAULT_ENCODER,
) -> Any:
    """Open a saved model, report, trigger or filter. No code in the file can run. A model comes in eval mode.


    Args:
        path: The file.
        backbone: A module to load the weights into. A timm, transformers or Keras model is rebuilt and
            needs none, unless it has layers of your own or was changed after it was created.
        query_fn: For a filter, the model that it was fitted for.
        encoder: For a filter, the one that it was fitted with, if that was not the default.
    """
    kind = storage.kind_of(path)
    if kind == "report":
        return load_report(path)
    if kind == "filter":
        if query_fn is None:
            raise ValueError(f"{path} holds a filter. Pass the model that it screens, as query_fn=.")
        return Filter._from_file(path, query_fn, encoder)
    if kind == "trigger":
        return load_trigger(path)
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
    model = {"Defend": Defend, "Plain": Plain, "Repair": Repair}[fields["class"]](backbone)
    model.backbone = as_module(backbone)  # Repair made a copy.
    model._restore(fields, tensors)
    return model.eval()
