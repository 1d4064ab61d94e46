"""Fetch a model's configuration and weights from the Hugging Face Hub, and never its code or its pickles."""

import re
from pathlib import Path

PREFIXES = ("hf://", "hf-hub:")
NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")
FETCHED = ("*config.json", "model.safetensors", "model.safetensors.index.json", "model-*.safetensors")


def is_hub_name(name: object) -> bool:
    """Whether it has a hub's prefix. A bare ``owner/name`` could be a mistyped path."""
    return isinstance(name, str) and name.startswith(PREFIXES)


def download(name: str, cached: bool = False) -> Path:
    """Return the folder of ``hf://OWNER/NAME[@REVISION]``. With ``cached``, the hub is not asked."""
    import huggingface_hub

    bare = name.removeprefix(PREFIXES[0]).removeprefix(PREFIXES[1])
    if not NAME.fullmatch(bare):
        raise ValueError(
            f"{name} is not a hub name. One looks like hf://OWNER/NAME or hf://OWNER/NAME@REVISION."
        )
    repository, _, revision = bare.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=list(FETCHED),
            ignore_patterns=["*/*"],
            local_files_only=cached,
        )
    except OSError as error:
        raise OSError(f"{name} cannot be fetched from the Hugging Face Hub: {error}") from error
    return Path(str(folder))


def missing(path: object) -> FileNotFoundError:
    """The error for a model that is not on this machine."""
    is_name = NAME.fullmatch(str(path)) and not Path(str(path)).parent.exists()
    hint = f" If that is a name on the Hugging Face Hub, write hf://{path}." if is_name else ""
    return FileNotFoundError(f"There is no model at {path}.{hint}")
