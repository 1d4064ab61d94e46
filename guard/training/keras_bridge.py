"""Show a torch module and its optimiser to Keras callbacks as the model that they expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from guard.callbacks import Callback, CallbackList, History, LearningRateScheduler, ReduceLROnPlateau


class OptimizerView:
    """One ``learning_rate``, the first group's. Setting it keeps the ratios between groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.groups = optimizer.param_groups
        first = self.learning_rate
        self.ratios = [float(group["lr"]) / first if first else 1.0 for group in self.groups]

    @property
    def learning_rate(self) -> float:
        return float(self.groups[0]["lr"])

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        for group, ratio in zip(self.groups, self.ratios, strict=True):
            group["lr"] = float(rate) * ratio


class ModelView:
    """What a callback finds at ``self.model``."""

    history: History

    def __init__(self, backbone: nn.Module, optimizer: Optimizer) -> None:
        self.backbone = backbone
        self.optimizer = OptimizerView(optimizer)
        self.stop_training = False

    def get_weights(self) -> dict[str, Tensor]:
        """Copy the whole state, BatchNorm statistics included."""
        return {name: value.detach().cpu().clone() for name, value in self.backbone.state_dict().items()}

    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        self.backbone.load_state_dict(weights)


def check_callbacks(callbacks: Sequence[Any]) -> None:
    """Refuse what is no Keras callback, and those that would write Keras's own model files."""
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks must be Keras callbacks, from guard.callbacks, but got {callback!r}.")
        if type(callback).__name__ in ("ModelCheckpoint", "BackupAndRestore"):
            raise ValueError(f"{type(callback).__name__} is not supported. Call save() after fit().")


def sets_learning_rate(callbacks: Sequence[Any]) -> bool:
    return any(isinstance(callback, LearningRateScheduler | ReduceLROnPlateau) for callback in callbacks)


def connect(
    callbacks: Sequence[Any], backbone: nn.Module, optimizer: Optimizer, **params: int
) -> CallbackList:
    """Return the callbacks, followed by a ``History``, ready for the loop."""
    for callback in callbacks:
        # Keras learns which way a metric should go from a compiled model, which this is not.
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
            callback.mode = "max" if callback.monitor.endswith("accuracy") else "min"
    return CallbackList(list(callbacks), add_history=True, model=ModelView(backbone, optimizer), **params)


def history_from(values: Mapping[str, list[float]]) -> History:
    """Rebuild the ``History`` of a saved model."""
    history = History()
    history.history = dict(values)
    history.epoch = list(range(len(values.get("loss", ()))))
    return history
