"""The one training loop, and the Keras-style model built on it."""

from guard.training.loop import Logs, Step, classification_step, pick_device, train
from guard.training.model import Model, Plain
from guard.training.optimizers import adamw

__all__ = ["Logs", "Model", "Plain", "Step", "adamw", "classification_step", "pick_device", "train"]
