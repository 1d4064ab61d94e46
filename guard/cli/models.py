"""Turn the arguments that name a model into a query function."""

import os
from argparse import Namespace
from pathlib import Path

from torch import Tensor

from guard import blackbox
from guard.blackbox.endpoint import public_name
from guard.data import Preprocess
from guard.loading import load
from guard.training import Model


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
