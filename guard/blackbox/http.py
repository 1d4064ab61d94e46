"""Make a query function from an inference server."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from guard.blackbox.box import QueryFn
from guard.blackbox.endpoint import Endpoint, EndpointError
from guard.blackbox.ports import Port, pick_scores
from guard.data.arrays import Transform

OPEN_TYPES = {"FP16": "float16", "FP32": "float32", "FP64": "float64", "UINT8": "uint8"}
TENSORFLOW_TYPES = {"DT_HALF": "float16", "DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_UINT8": "uint8"}


@dataclass(frozen=True)
class Protocol:
    port: Port
    encode: Callable[[np.ndarray], Any]
    decode: Callable[[bytes], Any]


def from_http(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    preprocess: Transform | None = None,
    channels_last: bool | None = None,
    encode: Callable[[np.ndarray], Any] | None = None,
    decode: Callable[[bytes], Any] | None = None,
    batch_size: int = 32,
    timeout: float = 60.0,
    retries: int = 5,
) -> QueryFn:
    """Query a model over HTTP. Its input's name, type and layout come from the server's metadata.

    Args:
        url: ``.../v2/models/NAME/infer`` for the Open Inference Protocol, or
            ``.../v1/models/NAME:predict`` for TensorFlow Serving. Any other needs ``encode`` and ``decode``.
        headers: Sent with each request, such as ``Authorization``. They appear in no message.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
        channels_last: The layout, where the server declares none. By default only TensorFlow's is.
        encode: Turns an array of images into a body: bytes, or anything that JSON can hold.
        decode: Turns the answer's bytes into N×K scores.
        batch_size: The most images in one request.
        timeout: The seconds to wait for the server.
        retries: How often to repeat a request that timed out, broke off, or got 408, 425, 429, 500, 502,
            503 or 504. Waits double, and are at least what ``Retry-After`` asks, up to five minutes.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
    endpoint = Endpoint(url, headers or {}, timeout, retries)
    if encode and decode:
        protocol = Protocol(Port(), encode, decode)
    elif endpoint.name.endswith("/infer"):
        protocol = _open_inference(endpoint)
    elif endpoint.name.endswith(":predict"):
        protocol = _tensorflow_serving(endpoint)
    else:
        raise ValueError(
            f"{endpoint.name} ends in neither /infer nor :predict, so its protocol is unknown. "
            "Give the whole inference URL or, in Python, pass encode= and decode=."
        )
    port = protocol.port if channels_last is None else replace(protocol.port, channels_last=channels_last)

    def run(x: np.ndarray) -> np.ndarray:
        body = (encode or protocol.encode)(x)
        answer = endpoint.request(body if isinstance(body, bytes) else json.dumps(body).encode())
        try:
            return np.asarray((decode or protocol.decode)(answer), np.float32)
        except (LookupError, TypeError, ValueError):
            pass  # Such an error can quote the answer, which can echo the credentials.
        raise ValueError(f"{endpoint.name} gave no score for each class. It said: {endpoint.excerpt(answer)}")

    return port.query_fn(run, preprocess, batch_size)


def _declared_input(endpoint: Endpoint, url: str, find: Callable[[Any], list[Any]]) -> Any:
    """Return the one input in a model's metadata, or None if the server does not say."""
    try:
        inputs = find(json.loads(endpoint.request(None, url)))
    except EndpointError as error:
        if error.status is None or error.status >= 500:
            raise
        return None
    except (LookupError, TypeError, ValueError):
        return None
    if len(inputs) > 1:
        raise ValueError(f"{endpoint.name} has {len(inputs)} inputs. Pass encode= and decode= to fill them.")
    return inputs[0] if inputs else None


def _open_inference(endpoint: Endpoint) -> Protocol:
    found = _declared_input(
        endpoint, endpoint.name.removesuffix("/infer"), lambda model: model["inputs"] or []
    )
    name, datatype = (found["name"], found["datatype"]) if found else ("input-0", "FP32")
    port = Port.declared(OPEN_TYPES.get(datatype, datatype), found["shape"], False) if found else Port()

    def encode(x: np.ndarray) -> Any:
        return {
            "inputs": [{"name": name, "shape": x.shape, "datatype": datatype, "data": x.ravel().tolist()}]
        }

    def decode(answer: bytes) -> np.ndarray:
        return pick_scores(np.reshape(each["data"], each["shape"]) for each in json.loads(answer)["outputs"])

    return Protocol(port, encode, decode)


def _tensorflow_serving(endpoint: Endpoint) -> Protocol:
    def inputs(model: Any) -> list[Any]:
        return list(model["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"].values())

    port = Port(channels_last=True)
    if found := _declared_input(endpoint, endpoint.name.removesuffix(":predict") + "/metadata", inputs):
        shape = [int(dim["size"]) for dim in found["tensor_shape"].get("dim", ())] or [-1] * 4
        port = Port.declared(TENSORFLOW_TYPES.get(found["dtype"], found["dtype"]), shape, True)

    def decode(answer: bytes) -> np.ndarray:
        rows = json.loads(answer)["predictions"]
        named = isinstance(rows[0], dict)
        return pick_scores([[row[name] for row in rows] for name in sorted(rows[0])] if named else [rows])

    return Protocol(port, lambda x: {"instances": x.tolist()}, decode)
