"""Make a query function from an inference server."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from guard.blackbox.endpoint import Endpoint, EndpointError
from guard.blackbox.ports import Adapter, Part, Port, in_parts
from guard.blackbox.protocols import Protocol, as_request, image_files, open_inference, tensorflow_serving
from guard.blackbox.transport import Reply
from guard.data.arrays import Transform
from guard.models.outputs import candidates

LARGEST_REQUEST = 2**25  # Half of what Triton takes by default.
TOO_LARGE = 413
NOT_UNDERSTOOD = (400, 415, 422, 500)


def from_http(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    preprocess: Transform | None = None,
    output: str | int | None = None,
    channels_last: bool | None = None,
    upload: str | None = None,
    encode: Callable[[np.ndarray], Any] | None = None,
    decode: Callable[[bytes], Any] | None = None,
    batch_size: int = 32,
    timeout: float = 60.0,
    retries: int = 5,
) -> Adapter:
    """Query a model over HTTP. Its input's name, type and layout come from the server's metadata.

    Args:
        url: ``.../v2/models/NAME/infer`` for the Open Inference Protocol, or
            ``.../v1/models/NAME:predict`` for TensorFlow Serving. Any other is sent one PNG file at a
            time, and answers with its labels and scores.
        headers: Sent with each request, such as ``Authorization``. They appear in no message.
        preprocess: Takes an N×C×H×W batch in [0, 1] to what a floating-point input expects.
        output: Which of several outputs holds the scores, by name or position.
        channels_last: The layout, where the server declares none. By default only TensorFlow's is.
        upload: How a PNG file is sent: "body", "json" for Hugging Face's form that asks for every score, or
            the name of a multipart form's field. By default the body or, if that fails, the field "file".
        encode: Turns an array of images into a body: bytes, or anything that JSON can hold.
        decode: Turns the answer's bytes into N×K scores, or a list of labels and scores for each image.
        batch_size: The most images in one request. Fewer are sent to stay under 32 MiB, or after a 413.
        timeout: The seconds that one request may take, to the end of its answer.
        retries: How often to repeat a request that timed out, broke off, or got 408, 425, 429, 500, 502,
            503 or 504. Waits double, and are at least what ``Retry-After`` asks, up to five minutes.
    """
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, but got {batch_size}.")
    endpoint = Endpoint(url, headers or {}, timeout, retries)
    own: dict[str, Any] = {}
    if encode:
        own |= {"encode": lambda x: as_request(encode(x))}
    if decode:
        own |= {"decode": lambda reply: decode(reply.body)}
    if encode and decode:
        protocol = Protocol(Port(), **own)
    elif not encode and (upload or not endpoint.name.endswith(("/infer", ":predict"))):
        files, channels_last = image_files(upload), None
        protocol = replace(files, fallback=files.fallback and replace(files.fallback, **own), **own)
    elif endpoint.name.endswith("/infer"):
        protocol = open_inference(endpoint)
        protocol = replace(protocol.fallback or protocol, **own) if own else protocol
    elif endpoint.name.endswith(":predict"):
        protocol = replace(tensorflow_serving(endpoint), **own)
    else:
        raise ValueError(
            f"{endpoint.name} ends in neither /infer nor :predict, so its protocol is unknown. "
            "Give the whole inference URL, or pass decode= as well as encode=."
        )
    port = protocol.port if channels_last is None else replace(protocol.port, channels_last=channels_last)
    return Adapter.through(port, _Client(endpoint, protocol, batch_size), preprocess, output)


class _Client:
    """Sends images in requests as large as the server takes, and remembers how large that is."""

    def __init__(self, endpoint: Endpoint, protocol: Protocol, batch_size: int) -> None:
        self.endpoint, self.protocol, self.fixed = endpoint, protocol, protocol.port.shape[0]
        self.size = self.fixed or batch_size

    def __call__(self, x: np.ndarray) -> Iterator[Part]:
        if self.fixed:
            yield from in_parts(self._ask, x, self.fixed, True)
            return
        while len(x):
            part = x[: self.size]
            answer = self._ask(part)
            if answer is not None:
                yield answer, len(part), len(part)
                x = x[len(part) :]

    def _ask(self, x: np.ndarray) -> Any:
        """Return the outputs, or None after lowering ``size`` because these are too many images."""
        divisible = len(x) > 1 and not self.fixed
        request = self.protocol.encode(x)
        if divisible and len(request[0]) > LARGEST_REQUEST:
            self.size = max(1, len(x) * LARGEST_REQUEST // len(request[0]))
            return None
        try:
            reply = self.endpoint.request(*request)
        except EndpointError as error:
            if error.status == TOO_LARGE and divisible:
                self.size = len(x) // 2
                return None
            if error.status not in NOT_UNDERSTOOD or self.protocol.fallback is None:
                raise
            self.protocol = self.protocol.fallback
            return self._ask(x)
        if self.protocol.fallback:
            self.protocol = replace(self.protocol, fallback=None)
        return self._decode(reply, len(x))

    def _decode(self, reply: Reply, images: int) -> Any:
        try:
            outputs = self.protocol.decode(reply)
            candidates(outputs, images)
            return outputs
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
            pass  # Such an error can quote the answer, which can echo the credentials.
        said = self.endpoint.excerpt(reply.body)
        raise ValueError(f"{self.endpoint.name} gave no score for each class. It said: {said}")
