"""The one training loop, and the Keras-style model built on it."""

from guard.training.devices import pick_device
from guard.training.loop import Logs, train
from guard.training.model import Model
from guard.training.optimizers import adamw
from guard.training.plain import Plain
from guard.training.steps import DeviceStep, Step, classification_step

__all__ = [
    "DeviceStep",
    "Logs",
    "Model",
    "Plain",
    "Step",
    "adamw",
    "classification_step",
    "pick_device",
    "train",
]
