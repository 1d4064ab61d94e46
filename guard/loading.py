"""Open a saved model."""

from torch import nn

from guard import storage
from guard.defend import Defend
from guard.models import blueprint
from guard.training import Model, Plain


def load(path: storage.StrPath, *, backbone: nn.Module | None = None) -> Model:
    """Open a file written by ``model.save``, and return the model in eval mode. No code in it can run.

    Args:
        path: The file.
        backbone: A module to load the weights into. A timm model is rebuilt by name and needs none,
            unless its layers were changed after it was created.
    """
    fields, tensors = storage.load(path, "model")
    if backbone is None:
        if fields["blueprint"] is None:
            raise ValueError(
                f"The backbone in {path} is not one that timm can rebuild by name. "
                "Build it as you did for training, and pass it as backbone=."
            )
        backbone = blueprint.build(fields["blueprint"])
    model = {"Defend": Defend, "Plain": Plain}[fields["class"]](backbone)
    model._restore(fields, tensors)
    return model.eval()
