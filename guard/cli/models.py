"""Turn the arguments that name a model into a query function."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import Tensor

from guard import blackbox
from guard.blackbox.endpoint import public_name
from guard.blackbox.hashes import sha256_of
from guard.blackbox.ports import Adapter
from guard.data import Preprocess
from guard.loading import load_model


def is_url(model: str) -> bool:
    return "://" in model


def identify(model: str) -> dict[str, Any]:
    """Return a model's name, with no credential in it, and the hash of its files."""
    if is_url(model):
        return {"model": public_name(model), "model_sha256": None}
    return {"model": model, "model_sha256": sha256_of(_file(model))}


def open_model(options: Namespace) -> Adapter:
    """Return the query function of a file or a URL."""
    normalise = Preprocess(options.mean, options.std)

    def preprocess(images: Tensor) -> Tensor:
        return normalise(options.scale * (images.flip(1) if options.bgr else images))

    reading = {"preprocess": preprocess, "output": options.output}
    if is_url(options.model):
        layout = options.layout and options.layout == "nhwc"
        limits = {"batch_size": options.batch_size, "timeout": options.timeout}
        headers = _headers(options)
        return blackbox.from_http(options.model, headers=headers, channels_last=layout, **reading, **limits)
    path = _file(options.model)
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if path.suffix.lower() == ".onnx":
        return blackbox.from_onnx(path, **reading)
    if path.suffix.lower() in (".pt", ".pth", ".pkl", ".ckpt", ".bin"):
        raise ValueError(f"{path} is a pickle, which could run code when opened. Ask for it as an ONNX file.")
    return blackbox.from_torch(load_model(path), **reading)


def _file(model: str) -> Path:
    return Path(model) / "model.guard" if Path(model).is_dir() else Path(model)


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
