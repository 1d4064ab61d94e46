"""Make a query function from a TFLite file."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from guard.blackbox.ports import Adapter, Port, in_parts
from guard.data import Preprocess
from guard.data.arrays import Transform
from guard.models.untrusted import opening
from guard.storage import StrPath

USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))

# The places of fields in their tables, and two values of enumerations, in TFLite's metadata_schema.fbs.
SUBGRAPHS, INPUTS, OUTPUTS, PROCESS_UNITS, ASSOCIATED_FILES = 3, 2, 3, 4, 6
UNIT_TYPE, UNIT_OPTIONS, MEAN, STD, FILE_NAME, FILE_TYPE = 0, 1, 0, 1, 0, 2
NORMALISATION, AXIS_LABELS = 1, 2
LARGEST_LABELS = 2**24


def from_tflite(
    path: StrPath, *, preprocess: Transform | None = None, output: str | int | None = None
) -> Adapter:
    """Query a TFLite file, quantised or not. This needs the ``tflite`` extra.

    Images are stretched to its size. Its metadata, if any, gives the normalisation and the class names.
    Without that, a quantised input's range says how pixels are scaled, and a float input gets [0, 1].

    Args:
        path: The file.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what the input stands for, before any quantisation.
            It replaces the file's own normalisation.
        output: Which of several outputs holds the scores, by name or position.
    """
    try:
        from ai_edge_litert.interpreter import Interpreter
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("A TFLite file needs LiteRT: pip install ai-edge-litert") from error

    content = Path(path).read_bytes()
    with opening(path):
        interpreter = Interpreter(model_content=content, num_threads=torch.get_num_threads())
        if len(inputs := interpreter.get_input_details()) != 1:
            raise ValueError(f"it must take one batch of images, but has {len(inputs)} inputs")
        index, dtype, (step, zero) = (inputs[0][key] for key in ("index", "dtype", "quantization"))
        batch, shape = int(inputs[0]["shape"][0]), inputs[0]["shape_signature"].tolist()
        port = Port.declared("float32" if step else np.dtype(dtype).name, [batch, *shape[1:]], True)
        interpreter.allocate_tensors()
        recorded, names = _metadata(content, path)
        if preprocess is None and port.dtype != "uint8":
            preprocess = recorded or (_from_range(dtype, step, zero) if step else None)

    def predict(x: np.ndarray) -> dict[str, np.ndarray]:
        if step:
            x = np.clip(np.rint(x / step + zero), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
        try:
            if None in port.shape and x.shape != tuple(interpreter.get_input_details()[0]["shape"]):
                interpreter.resize_tensor_input(index, x.shape)
                interpreter.allocate_tensors()
            interpreter.set_tensor(index, x)
            interpreter.invoke()
        except RuntimeError as error:
            raise ValueError(f"{path} cannot run on images of shape {x.shape}: {error}") from error
        return {
            each["name"]: _dequantised(interpreter.get_tensor(each["index"]), *each["quantization"])
            for each in interpreter.get_output_details()
        }

    adapter = Adapter.through(port, lambda x: in_parts(predict, x, batch, True), preprocess, output, names)
    return adapter.stretching()


def _dequantised(values: np.ndarray, step: float, zero: int) -> np.ndarray:
    return (values.astype(np.float32) - zero) * np.float32(step) if step else values


def _from_range(dtype: Any, step: float, zero: int) -> Preprocess:
    """A quantised input's levels span what the converter's sample images did."""
    low, high = (step * (level - zero) for level in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    for start, end in USUAL_RANGES:
        if np.dtype(dtype).itemsize == 1 and abs(low - start) + abs(high - end) < (end - start) / 4:
            return Preprocess([-start / (end - start)], [1 / (end - start)])
    raise ValueError(
        f"its quantised input spans {low:.3g} to {high:.3g}, and no metadata says how pixels get there. "
        "Give its normalisation, with preprocess= or --scale, --mean and --std"
    )


def _metadata(content: bytes, path: StrPath) -> tuple[Preprocess | None, list[str] | None]:
    """Return the normalisation and the class names that the file records. LiteRT has no reader for them."""
    from ai_edge_litert.schema_py_generated import Model

    model = Model.GetRootAs(content)
    entries = [model.Metadata(place) for place in range(model.MetadataLength())]
    found = [each.Buffer() for each in entries if each.Name() == b"TFLITE_METADATA"]
    if not found:
        return None, None
    buffer = model.Buffers(found[0])
    outside = content[buffer.Offset() : buffer.Offset() + buffer.Size()]  # As in a file of over 2 GB.
    graphs = _Table(outside or buffer.DataAsNumpy().tobytes()).tables(SUBGRAPHS)[:1]
    normalisations = [
        Preprocess(*(unit.table(UNIT_OPTIONS).floats(field) / 255 for field in (MEAN, STD)))
        for graph in graphs
        for tensor in graph.tables(INPUTS)
        for unit in tensor.tables(PROCESS_UNITS)
        if unit.byte(UNIT_TYPE) == NORMALISATION
    ]
    labels = [
        file.text(FILE_NAME)
        for graph in graphs
        for tensor in graph.tables(OUTPUTS)
        for file in tensor.tables(ASSOCIATED_FILES)
        if file.byte(FILE_TYPE) == AXIS_LABELS
    ]
    names = None
    if labels and zipfile.is_zipfile(path):  # Associated files are in an archive at the end of the model.
        with zipfile.ZipFile(path) as archive, archive.open(labels[0]) as file:
            names = file.read(LARGEST_LABELS).decode("utf-8-sig").strip().splitlines()
    return next(iter(normalisations), None), names


class _Table:
    """A FlatBuffers table, by default the root, whose fields are read by their place."""

    def __init__(self, content: bytes, pointer: int = 0) -> None:
        from flatbuffers.table import Table

        self._content, self._table = content, Table(content, Table(content, 0).Indirect(pointer))

    def tables(self, field: int) -> list["_Table"]:
        offset = self._offset(field)
        count, start = (self._table.VectorLen(offset), self._table.Vector(offset)) if offset else (0, 0)
        return [_Table(self._content, start + 4 * place) for place in range(count)]

    def table(self, field: int) -> "_Table":
        return _Table(self._content, self._table.Pos + self._offset(field))

    def floats(self, field: int) -> Any:
        offset = self._offset(field)
        return np.frombuffer(self._content, "<f4", self._table.VectorLen(offset), self._table.Vector(offset))

    def byte(self, field: int) -> int:
        return self._content[self._table.Pos + offset] if (offset := self._offset(field)) else 0

    def text(self, field: int) -> str:
        return str(self._table.String(self._table.Pos + self._offset(field)).decode())

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))
