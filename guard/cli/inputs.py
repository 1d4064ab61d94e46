"""Turn the arguments that name data and models into objects."""

import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from guard import blackbox
from guard.blackbox.endpoint import public_name
from guard.data import ArrayDataset, Preprocess
from guard.data.files import ImageFiles
from guard.data.stored import Stored
from guard.data.summary import summarise
from guard.loading import load
from guard.training import Model
from guard.training.progress import say

Images = ArrayDataset | ImageFiles


def class_names(options: Namespace) -> list[str] | None:
    if options.classes is None:
        return None
    try:
        names = [line.strip() for line in options.classes.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{options.classes} is not UTF-8 text.") from error
    if len(names) < 2 or len(set(names)) < len(names):
        raise ValueError(f"{options.classes} must name two or more classes, one per line, each once.")
    return names


def announce(stored: Stored, parts: Mapping[str, Images]) -> dict[str, Any]:
    """Print the classes with their counts, the files that are in two parts, and what was not read."""
    summary = summarise(parts, stored.reader.notes)
    say(str(summary))
    return asdict(summary)


def names_of(data: Images) -> list[str]:
    """Return a name for every output. Arrays may have none, or too few."""
    given = data.class_names or []
    return [*given, *map(str, range(len(given), int(data.labels.max()) + 1))]


def file_name(data: Images, index: int, source: str) -> str:
    """Return a sample's path from the data's folder. A sample of an array has none."""
    if not isinstance(data, ImageFiles):
        return ""
    root, path = Path(source) if Path(source).is_dir() else Path(source).parent, data.paths[index]
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def stamp(data: Images) -> Any:
    """Return something that changes whenever the images do."""
    if isinstance(data, ArrayDataset):
        return data.images
    return [(str(path), (info := path.stat()).st_size, info.st_mtime_ns) for path in data.paths]


def is_url(model: str) -> bool:
    return "://" in model


def model_name(model: str) -> str:
    return public_name(model) if is_url(model) else model


def open_model(options: Namespace) -> tuple[blackbox.QueryFn, Model | None]:
    """Return a query function and, if guard saved the model, the model too."""
    normalise = Preprocess(options.mean, options.std)

    def preprocess(images: Tensor) -> Tensor:
        return normalise(options.scale * (images.flip(1) if options.bgr else images))

    if is_url(options.model):
        layout = options.layout and options.layout == "nhwc"
        limits = {"batch_size": options.batch_size, "timeout": options.timeout}
        headers = _headers(options)
        return blackbox.from_http(
            options.model, headers=headers, preprocess=preprocess, channels_last=layout, **limits
        ), None
    path = Path(options.model)
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if path.suffix.lower() == ".onnx":
        return blackbox.from_onnx(path, preprocess=preprocess), None
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".ckpt", ".bin"):
        raise ValueError(f"{path} is a pickle, which could run code when opened. Ask for it as an ONNX file.")
    model = load(path / "model.guard" if path.is_dir() else path)
    return blackbox.from_torch(model, preprocess=preprocess), model


def _headers(options: Namespace) -> dict[str, str]:
    """Secrets come from the environment, because other users can read a command line."""

    def secret(variable: str) -> str:
        if not os.environ.get(variable):
            # The name is not repeated: it may be the secret itself, given by mistake.
            raise ValueError(
                "--token-env and --header-env need the name of an environment variable that is set."
            )
        return os.environ[variable]

    headers = {name: secret(variable) for name, _, variable in (h.partition("=") for h in options.header_env)}
    return headers | ({"Authorization": f"Bearer {secret(options.token_env)}"} if options.token_env else {})
