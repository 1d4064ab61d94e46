"""Tell a model file's format by its content, and say what to do about one that guard does not open."""

import zipfile
from pathlib import Path

PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin", ".joblib")
TAKEN = "guard takes ONNX, .keras and TFLite files, timm and transformers folders, and its own models."
TO_ONNX = "Ask for it as an ONNX file, or export one with torch.onnx.export where its code can do no harm"


def format_of(path: Path) -> str:
    """Return "guard", "onnx", "keras" or "tflite". Any other file is refused."""
    with path.open("rb") as file:
        start = file.read(4096)
    if start[4:8] == b"TFL3":
        return "tflite"
    if start[8:9] == b"{" and start[5:8] == bytes(3):  # The length of a safetensors header, and its start.
        if b'"guard"' in start or path.suffix != ".safetensors":
            return "guard"
        raise ValueError(f"{path} holds weights but no architecture. Give the folder with its config.json.")
    if start.startswith(b"\x89HDF"):
        raise ValueError(
            f"{path} is an HDF5 file of Keras 2, or of weights alone, which could run code when opened. "
            'Convert it where that can do no harm: keras.saving.load_model(path).save("model.keras").'
        )
    members = _members(path) if start.startswith(b"PK") else set()
    if "metadata.json" in members and "config.json" in members:
        return "keras"
    if "constants.pkl" in members or path.suffix == ".pt2":
        raise ValueError(f"{path} is a TorchScript or torch.export program, which could run code. {TO_ONNX}.")
    if "data.pkl" in members or start.startswith(b"\x80") or path.suffix.lower() in PICKLES:
        raise ValueError(
            f"{path} is a pickle, which could run code when opened. {TO_ONNX}. A timm or transformers "
            "model can also come as a folder with model.safetensors."
        )
    if path.suffix == ".pb":
        raise ValueError(f"{path} is a TensorFlow graph, which could run code. Convert it with tf2onnx.")
    if (suffix := path.suffix.lower()[1:]) in ("onnx", "keras", "tflite", "guard"):
        return suffix
    raise ValueError(f"{path} is not a model that guard knows. {TAKEN}")


def _members(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}
