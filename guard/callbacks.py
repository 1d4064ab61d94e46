"""Keras's own callbacks, importable without TensorFlow.

A bare ``import keras`` looks for TensorFlow. Unless Keras is already imported or ``KERAS_BACKEND``
is set, this module imports it on the torch backend. The environment is left as it was found.
"""

import os
from unittest.mock import patch

with patch.dict(os.environ, KERAS_BACKEND=os.environ.get("KERAS_BACKEND") or "torch"):
    from keras.callbacks import (
        BackupAndRestore,
        Callback,
        CallbackList,
        CSVLogger,
        EarlyStopping,
        History,
        LambdaCallback,
        LearningRateScheduler,
        ModelCheckpoint,
        ReduceLROnPlateau,
    )

__all__ = [
    "BackupAndRestore",
    "CSVLogger",
    "Callback",
    "CallbackList",
    "EarlyStopping",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "ModelCheckpoint",
    "ReduceLROnPlateau",
]
