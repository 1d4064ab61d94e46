"""Turn the arguments that name a model into a query function."""

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from guard import blackbox
from guard.blackbox.endpoint import public_name
from guard.blackbox.hashes import sha256_of
from guard.blackbox.ports import Adapter
from guard.cli.model_files import format_of
from guard.data import Preprocess
from guard.loading import load_model
from guard.models import hub
from guard.models.folders import Folder

READERS: dict[str, Callable[..., Adapter]] = {
    "keras": blackbox.from_keras,
    "onnx": blackbox.from_onnx,
    "tflite": blackbox.from_tflite,
}


def is_url(model: str) -> bool:
    return "://" in model and not hub.is_hub_name(model)


def identify(model: str) -> dict[str, Any]:
    """Return an opened model's name, with no credential in it, and the hash of its files."""
    if is_url(model):
        return {"model": public_name(model), "model_sha256": None}
    path = file_of(model)
    return {"model": model, "model_sha256": sha256_of(*([path] if path else Folder(model, True).files))}


def open_model(options: Namespace) -> Adapter:
    """Return the query function of a file, a folder, a hub name or a URL."""
    normalise = Preprocess(options.mean, options.std)

    def preprocess(images: Tensor) -> Tensor:
        return normalise(options.scale * (images.flip(1) if options.bgr else images))

    given = options.bgr or options.scale != 1 or normalise != Preprocess()
    reading: dict[str, Any] = {"preprocess": preprocess if given else None, "output": options.output}
    if is_url(options.model):
        layout = options.layout and options.layout == "nhwc"
        sending = {key: vars(options)[key] for key in ("batch_size", "timeout", "upload")}
        headers = _headers(options)
        return blackbox.from_http(options.model, headers=headers, channels_last=layout, **reading, **sending)
    return open_local(options.model, **reading)


def open_local(model: str, **reading: Any) -> Adapter:
    """Return the query function of a model that runs on this machine."""
    path = file_of(model)
    if path is None:
        return blackbox.from_pretrained(model, **reading)
    if not path.exists():
        raise hub.missing(model)
    if (kind := format_of(path)) == "guard":
        return blackbox.from_torch(load_model(path), **reading)
    return READERS[kind](path, **reading)


def file_of(model: str) -> Path | None:
    """Return the model's one file, or None if it is a timm or transformers folder."""
    path = Path(model)
    if path.is_dir() and (path / "model.guard").exists() and not (path / "config.json").exists():
        return path / "model.guard"
    return None if hub.is_hub_name(model) or path.is_dir() else path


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
