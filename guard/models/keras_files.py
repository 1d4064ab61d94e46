"""Open ``.keras`` files and configurations that use only Keras's own layers."""

import json
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np

from guard.models.untrusted import allowance, opening, records
from guard.storage import StrPath

WEIGHTS = "model.weights.h5"
LARGEST_JSON = 2**26
OWN_MODULES = re.compile(
    r"builtins|keras|keras(\.src)?\."
    r"(activations|applications|constraints|dtype_policies|initializers|layers|legacy\.layers|models|ops"
    r"|quantizers|random|regularizers)(\.\w+)*"
)
# Keras's own layers that hold a function, a pickle or another framework's program, or that read files.
CODE = re.compile(r"Lambda|__lambda__|TorchModuleWrapper|TFSMLayer|[JF]l?axLayer|\w+Lookup|TextVectorization")
BYTE_GAIN = 0.05  # A model that shrinks its pixels by more than this takes them from 0 to 255.


def library() -> Any:
    """Keras, on the torch backend unless the user has chosen another."""
    import_module("guard.callbacks")
    return import_module("keras")


def check(config: dict[str, Any]) -> None:
    """Refuse anything that is not a layer of Keras's own, or part of one."""
    for record in records(config | {"compile_config": None}):
        name, module = str(record.get("class_name")), record.get("module", "keras")
        if "class_name" in record and (CODE.fullmatch(name) or not OWN_MODULES.fullmatch(str(module))):
            kind = f"a {name} layer" if CODE.fullmatch(name) else f"a custom {name}"
            raise ValueError(
                f"it is a Keras model with {kind}, whose code is never run. Replace that with Keras's own "
                'layers, such as Rescaling, or ask for model.export("model.onnx", format="onnx")'
            )


def build(config: dict[str, Any]) -> Any:
    """Create an untrained model."""
    check(config)
    return library().saving.deserialize_keras_object(config | {"compile_config": None}, safe_mode=True)


@contextmanager
def no_larger_than(stored: int) -> Iterator[None]:
    """Stop the building of a model once it outgrows its weights. Keras has no hook for that."""
    layer, spend = library().layers.Layer, allowance(stored)
    add_weight = layer.add_weight

    def counted(self: Any, *arguments: Any, **options: Any) -> Any:
        shape = options.get("shape") or next(
            (each for each in arguments if isinstance(each, tuple | list)), ()
        )
        spend(abs(math.prod(shape)))
        return add_weight(self, *arguments, **options)

    with patch.object(layer, "add_weight", counted):
        yield


def load(path: StrPath) -> tuple[Any, list[str] | None]:
    """Return the model in a file, and the class names if ``export_keras`` recorded them."""
    with opening(path), zipfile.ZipFile(path) as archive:
        if not {"config.json", "metadata.json", WEIGHTS} <= set(archive.namelist()):
            raise ValueError(f"it lacks config.json, metadata.json or {WEIGHTS}. Save it again with Keras 3")
        config, metadata = (_json(archive, f"{name}.json") for name in ("config", "metadata"))
        check(config)
        with no_larger_than(archive.getinfo(WEIGHTS).file_size):
            model = library().saving.load_model(path, compile=False, safe_mode=True)
        names = metadata.get("class_names")
        return model, [str(name) for name in names] if names else None


def _json(archive: zipfile.ZipFile, name: str) -> Any:
    if archive.getinfo(name).file_size > LARGEST_JSON:
        raise ValueError(f"its {name} is over {LARGEST_JSON >> 20} MiB")
    return json.loads(archive.read(name))


def leaves(model: Any) -> list[Any]:
    """Return a model's layers in order, with those of the models inside it."""
    return [
        leaf for layer in model.layers for leaf in (leaves(layer) if hasattr(layer, "layers") else [layer])
    ]


def takes_bytes(model: Any, shape: tuple[int, ...]) -> bool:
    """Whether the model scales pixels down from 0-255 by itself. ``shape`` is that of a batch for it.

    That shows in what reaches its first layer with learned weights, however the scaling is written.
    """
    first = next((each for each in leaves(model) if hasattr(each, "kernel") or hasattr(each, "gamma")), None)
    if first is None:
        return False
    seen, call = [], first.call

    def record(*arguments: Any, **options: Any) -> Any:
        seen.append(library().ops.convert_to_numpy(arguments[0]).astype(float))
        return call(*arguments, **options)

    with patch.dict(vars(first), call=record):
        for shade in (0, 1):
            model(np.full(shape, shade, np.float32), training=False)
    return bool(seen) and bool(0 < np.abs(seen[len(seen) // 2] - seen[0]).max() < BYTE_GAIN)
