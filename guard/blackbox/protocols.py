"""The inference protocols: how each declares its input, takes images and gives its outputs."""

import io
import json
import re
import struct
import uuid
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from guard.blackbox.endpoint import RETRIED, Endpoint, EndpointError
from guard.blackbox.ports import Port
from guard.blackbox.transport import Reply
from guard.data.classes import MOST_CLASSES

OPEN_TYPES = {
    "BOOL": "bool",
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
}
TENSORFLOW_TYPES = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_UINT8": "uint8"}
JSON_LENGTH = "Inference-Header-Content-Length"
NOT_IMPLEMENTED = 501

Request = tuple[bytes, dict[str, str]]  # A body, and the headers that describe it.


@dataclass(frozen=True)
class Protocol:
    """How to talk to one model.

    Attributes:
        port: What it takes.
        encode: Turns images into a request.
        decode: Turns a reply into its outputs.
        fallback: What to try if the server does not understand the first request.
    """

    port: Port
    encode: Callable[[np.ndarray], Request]
    decode: Callable[[Reply], Any]
    fallback: "Protocol | None" = None


def as_request(body: Any) -> Request:
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode(), {}


def open_inference(endpoint: Endpoint) -> Protocol:
    """The Open Inference Protocol, with its binary tensors where the server has them."""
    model = endpoint.name.removesuffix("/infer")
    found = _one_input(endpoint, _metadata(endpoint, model, lambda model: model["inputs"] or []))
    name, datatype = (found["name"], found["datatype"]) if found else ("input-0", "FP32")
    port = Port.declared(OPEN_TYPES.get(datatype, datatype), found["shape"], False) if found else Port()

    def as_json(x: np.ndarray) -> Request:
        tensor = {"name": name, "shape": x.shape, "datatype": datatype, "data": x.ravel().tolist()}
        return as_request({"inputs": [tensor]})

    def as_binary(x: np.ndarray) -> Request:
        size = {"binary_data_size": x.nbytes}
        tensor = {"name": name, "shape": x.shape, "datatype": datatype, "parameters": size}
        head, _ = as_request({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
        return head + x.astype(x.dtype.newbyteorder("<"), copy=False).tobytes(), headers

    def has_binary(server: Any) -> bool:  # KServe has the extension, and does not list it.
        return server["name"] == "kserve" or "binary_tensor_data" in server["extensions"]

    root, divided, _ = model.rpartition("/models/")
    text = Protocol(port, as_json, _open_outputs)
    if datatype == "FP16" or (divided and _metadata(endpoint, root, has_binary)):
        return Protocol(port, as_binary, _open_outputs, text)
    return text


def _open_outputs(reply: Reply) -> dict[str, np.ndarray]:
    end = int(reply.headers.get(JSON_LENGTH, len(reply.body)))
    outputs = {}
    for place, each in enumerate(json.loads(reply.body[:end])["outputs"]):
        datatype, size = each.get("datatype"), (each.get("parameters") or {}).get("binary_data_size")
        if size is None:
            values = np.array(each["data"], OPEN_TYPES.get(datatype))
        else:
            values, end = _from_bytes(reply.body[end : end + size], datatype), end + size
        outputs[each.get("name", str(place))] = values.reshape(each["shape"])
    return outputs


def _from_bytes(raw: bytes, datatype: str) -> np.ndarray:
    if datatype == "BF16":  # The upper half of a float32.
        return (np.frombuffer(raw, "<u2").astype(np.uint32) << 16).view(np.float32)
    if datatype != "BYTES":
        return np.frombuffer(raw, np.dtype(OPEN_TYPES[datatype]).newbyteorder("<"))
    texts, start = [], 0
    while start < len(raw):  # Each has its length before it.
        end = start + 4 + struct.unpack_from("<I", raw, start)[0]
        texts.append(raw[start + 4 : end].decode())
        start = end
    return np.array(texts, object)


def tensorflow_serving(endpoint: Endpoint) -> Protocol:
    """TensorFlow Serving's ``:predict``, which is also KServe's first protocol."""

    def inputs(model: Any) -> list[Any]:
        return list(model["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"].values())

    port, url = Port(channels_last=True), endpoint.name.removesuffix(":predict") + "/metadata"
    if found := _one_input(endpoint, _metadata(endpoint, url, inputs)):
        shape = [int(dim["size"]) for dim in found["tensor_shape"].get("dim", ())] or [-1] * 4
        port = Port.declared(TENSORFLOW_TYPES.get(found["dtype"], found["dtype"]), shape, True)

    def decode(reply: Reply) -> Any:
        return json.loads(reply.body)["predictions"]

    return Protocol(port, lambda x: as_request({"instances": x.tolist()}), decode)


def image_files(upload: str | None) -> Protocol:
    """One PNG file in each request, and its labels and scores back. ``upload`` is that of ``from_http``."""
    field = upload or "file"
    if not re.fullmatch(r"[\w.\[\]-]+", field):
        raise ValueError(f'upload must be "body", "json" or the name of a form\'s field, but got {upload!r}.')

    def as_body(x: np.ndarray) -> Request:
        return _png(x[0]), {"Content-Type": "image/png"}

    def as_json(x: np.ndarray) -> Request:
        return as_request({"inputs": b64encode(_png(x[0])).decode(), "parameters": {"top_k": MOST_CLASSES}})

    def as_form(x: np.ndarray) -> Request:
        boundary = uuid.uuid4().hex
        part = (
            f'Content-Disposition: form-data; name="{field}"; filename="image.png"\r\nContent-Type: image/png'
        )
        body = f"--{boundary}\r\n{part}\r\n\r\n".encode() + _png(x[0]) + f"\r\n--{boundary}--\r\n".encode()
        return body, {"Content-Type": f"multipart/form-data; boundary={boundary}"}

    def decode(reply: Reply) -> list[Any]:
        answer = json.loads(reply.body)
        is_batch = isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], list)
        return answer if is_batch and not isinstance(answer[0][0], str) else [answer]

    port = Port("uint8", True, (1, None, None, None))
    if upload is None:
        return Protocol(port, as_body, decode, Protocol(port, as_form, decode))
    return Protocol(port, {"body": as_body, "json": as_json}.get(upload, as_form), decode)


def _png(image: np.ndarray) -> bytes:
    """A lossless file, because JPEG would wipe out a faint trigger."""
    if image.shape[2] > 4:
        raise ValueError(f"A PNG file holds up to 4 channels, but these images have {image.shape[2]}.")
    file = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _metadata(endpoint: Endpoint, url: str, find: Callable[[Any], Any]) -> Any:
    """Return part of a server's metadata, or None if it has none. A busy or failing server is an error."""
    try:
        return find(json.loads(endpoint.request(url=url).body))
    except EndpointError as error:
        if error.status is None or error.status in RETRIED or error.status > NOT_IMPLEMENTED:
            raise
    except (LookupError, TypeError, ValueError):
        pass
    return None


def _one_input(endpoint: Endpoint, inputs: list[Any] | None) -> Any:
    if inputs and len(inputs) > 1:
        raise ValueError(f"{endpoint.name} has {len(inputs)} inputs. Pass encode= and decode= to fill them.")
    return inputs[0] if inputs else None
