"""The HTTP adapter, against a small server on loopback that fails as it is told to."""

import json
import logging
import socket
import ssl
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trustme

import guard
from guard.blackbox import BlackBox, EndpointError, endpoint, from_http, http

IMAGES = torch.randint(256, (5, 3, 4, 6), generator=torch.Generator().manual_seed(0)) / 255
MEANS = IMAGES.mean((2, 3))
JSON_LENGTH = "Inference-Header-Content-Length"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        known = server.about if self.path == "/v2" else server.metadata
        if server.metadata_faults:
            self.reply(server.metadata_faults.pop(0), {}, {})
        else:
            self.reply(*((200, {}, known) if known else (404, {}, {"error": "none"})))

    def do_POST(self):
        size = int(self.headers["Content-Length"])
        if size > self.server.largest:
            return self.reply(413, {}, {})  # Without reading it, as many servers do.
        raw = self.rfile.read(size)
        end = int(self.headers.get(JSON_LENGTH, size))
        body = json.loads(raw[:end]) | ({"binary": raw[end:]} if end < size else {})
        self.server.seen.append((self.path, self.headers, body))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            self.server.over.wait(5)
        elif fault == "cut":
            self.reply(200, {"Content-Length": 1000}, {})
        elif isinstance(fault, bytes):
            with suppress(OSError):
                self.wfile.write(fault)
                while not self.server.over.wait(0.02):
                    self.wfile.write(b"1")
        elif fault:
            self.reply(*fault, {"error": f"{self.path} {self.headers['Authorization']}"})
        else:
            answer = self.server.answer(body)
            self.reply(*(answer if isinstance(answer, tuple) else (200, {}, answer)))

    def reply(self, status, headers, body):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.metadata, server.about, server.largest = None, None, 2**30
        server.faults, server.metadata_faults, server.seen = [], [], []
        server.answer = lambda body: {"predictions": np.mean(body["instances"], (1, 2)).tolist()}
        server.host, server.over = f"127.0.0.1:{server.server_port}", threading.Event()
        server.url = f"{'https' if context else 'http'}://{server.host}/v1/models/m:predict"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    with serving() as server:
        server.waits = []
        monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=server.waits.append, time=time.time))
        yield server


def test_requests_keep_to_the_batch_limit(server):
    assert np.allclose(from_http(server.url, batch_size=2)(IMAGES), MEANS)
    assert [len(body["instances"]) for _, _, body in server.seen] == [2, 2, 1]


def test_tensorflow_servings_metadata_and_named_outputs(server):
    dims = [{"size": size, "name": ""} for size in ("-1", "3", "4", "6")]
    signature = {"inputs": {"x": {"dtype": "DT_UINT8", "tensor_shape": {"dim": dims}}}}
    server.metadata = {"metadata": {"signature_def": {"signature_def": {"serving_default": signature}}}}
    server.answer = lambda body: {
        "predictions": [{"classes": 1, "scores": np.mean(x, (1, 2)).tolist()} for x in body["instances"]]
    }
    assert np.allclose(from_http(server.url)(IMAGES), 255 * MEANS)


def test_open_inference_with_a_fixed_batch_and_labels_beside_the_scores(server):
    def answer(body):
        (tensor,) = body["inputs"]
        assert (tensor["name"], tensor["datatype"], tensor["shape"]) == ("in", "FP64", [2, 3, 4, 6])
        scores = np.reshape(tensor["data"], tensor["shape"]).mean((2, 3))
        return {
            "outputs": [{"shape": [2, 1], "data": ["a", "b"]}, {"shape": [2, 3], "data": scores.tolist()}]
        }

    server.metadata, server.answer = (
        {"inputs": [{"name": "in", "datatype": "FP64", "shape": [2, 3, 4, 6]}]},
        answer,
    )
    assert np.allclose(from_http(f"http://{server.host}/v2/models/m/infer")(IMAGES), MEANS)


def test_a_users_own_encoder_and_decoder(server):
    server.answer = lambda body: {"out": np.mean(body["in"], (2, 3)).tolist()}
    with pytest.raises(ValueError, match="protocol is unknown"):
        from_http(f"http://{server.host}/api", encode=np.ndarray.tolist)
    codec = {"encode": lambda x: {"in": x.tolist()}, "decode": lambda body: json.loads(body)["out"]}
    assert np.allclose(from_http(f"http://{server.host}/api", **codec)(IMAGES), MEANS)


def test_passing_faults_are_retried_and_retry_after_is_honoured(server):
    query_fn = from_http(server.url, timeout=0.5)
    later = formatdate(time.time() + 100, usegmt=True)
    server.faults = [(429, {"Retry-After": "7"}), (503, {"Retry-After": later}), "hang", "cut", (502, {})]
    assert np.allclose(query_fn(IMAGES), MEANS)
    assert server.waits == [7, pytest.approx(100, abs=10), 2, 4, 8]


@pytest.mark.parametrize(
    ("fault", "tries", "cause"),
    [
        ((503, {}), 3, "HTTP 503"),
        ((401, {}), 1, "HTTP 401"),
        ((429, {"Retry-After": "86400"}), 1, "wait of 86400 s"),
        ((302, {"Location": "/elsewhere"}), 1, "HTTP 302"),
        ((200, {}), 1, "no score for each class"),
    ],
)
def test_retries_are_bounded_and_no_credential_is_shown(server, caplog, fault, tries, cause):
    caplog.set_level(logging.DEBUG)
    server.faults, secrets = [fault] * 9, ["pass-phrase", "query-key", "bearer-token"]
    url = f"http://me:{secrets[0]}@{server.host}/v1/models/m:predict?key={secrets[1]}"
    with pytest.raises((EndpointError, ValueError), match=cause) as error:
        from_http(url, headers={"Authorization": f"Bearer {secrets[2]}\n"}, retries=2)(IMAGES)
    path, headers, _ = server.seen[-1]
    assert len(server.seen) == tries and secrets[1] in path and secrets[2] in headers["Authorization"]
    shown = "".join(traceback.format_exception(error.value)) + caplog.text
    assert not any(secret in shown for secret in secrets)


def test_a_login_in_the_url_becomes_basic_authentication(server):
    from_http(f"http://me:a%40b@{server.host}/v1/models/m:predict")(IMAGES)
    assert server.seen[0][1]["Authorization"] == "Basic bWU6YUBi"


def test_only_http_urls_are_opened(tmp_path):
    with pytest.raises(ValueError, match="must look like"):
        from_http(f"file://{tmp_path}/infer")


def binary_answer(body):
    """Answer with each channel's name and mean, both as binary tensors, if the request has one."""
    (tensor,) = body["inputs"]
    assert tensor["parameters"] == {"binary_data_size": len(body["binary"])} and "data" not in tensor
    kind = {"FP16": "<f2", "FP32": "<f4"}[tensor["datatype"]]
    means = np.frombuffer(body["binary"], kind).reshape(tensor["shape"]).mean((2, 3))
    tensors = {"BYTES": b"\3\0\0\0red\5\0\0\0green\4\0\0\0blue" * len(means)}
    tensors[tensor["datatype"]] = means.astype(kind).tobytes()
    outputs = [
        {"name": name, "datatype": name, "shape": means.shape, "parameters": {"binary_data_size": len(raw)}}
        for name, raw in tensors.items()
    ]
    head = json.dumps({"outputs": outputs}).encode()
    return 200, {JSON_LENGTH: len(head)}, head + b"".join(tensors.values())


@pytest.mark.parametrize(("datatype", "extensions"), [("FP32", ["binary_tensor_data"]), ("FP16", [])])
def test_binary_tensors_are_used_where_the_server_has_them(server, datatype, extensions):
    server.about, server.answer = {"name": "triton", "extensions": extensions}, binary_answer
    server.metadata = {"inputs": [{"name": "in", "datatype": datatype, "shape": [-1, 3, 4, 6]}]}
    rows = from_http(f"http://{server.host}/v2/models/m/versions/2/infer", batch_size=2)(IMAGES)
    assert np.allclose([[row[name] for name in ("red", "green", "blue")] for row in rows], MEANS, atol=1e-3)


def test_a_server_that_does_not_understand_them_gets_json_from_then_on(server):
    def answer(body):
        if "binary" in body:
            return 422, {}, {}
        means = np.reshape(body["inputs"][0]["data"], (-1, 3, 24)).mean(2)
        return {"outputs": [{"name": "y", "datatype": "FP32", "shape": means.shape, "data": means.tolist()}]}

    server.about, server.answer = {"name": "kserve", "extensions": []}, answer
    assert np.allclose(from_http(f"http://{server.host}/v2/models/m/infer", batch_size=3)(IMAGES), MEANS)
    assert ["binary" in body for _, _, body in server.seen] == [True, False, False]


def test_a_request_is_bounded_in_bytes(server, monkeypatch):
    monkeypatch.setattr(http, "LARGEST_REQUEST", 3500)
    assert np.allclose(from_http(server.url)(IMAGES), MEANS)
    assert [len(body["instances"]) for _, _, body in server.seen] == [2, 2, 1]


def test_a_413_shrinks_requests_for_good_even_if_the_server_hangs_up(server):
    codec = {"encode": lambda x: b'{"n": %d}' % len(x) + b" " * len(x) * 2**22, "decode": json.loads}
    server.largest, server.answer = 2**23 + 100, lambda body: [[0.5, 0.5]] * body["n"]
    query_fn = from_http(server.url, **codec)
    assert query_fn(IMAGES).shape == (5, 2) and not server.waits
    assert [body["n"] for _, _, body in server.seen] == [2, 2, 1]
    server.largest = 100
    with pytest.raises(EndpointError, match="HTTP 413"):
        query_fn(IMAGES)


def test_busy_metadata_is_not_taken_for_none(server):
    server.metadata_faults = [429] * 3
    with pytest.raises(EndpointError, match="HTTP 429"):
        from_http(server.url, retries=2)


def test_a_huge_fixed_batch_in_the_metadata_is_refused(server):
    server.metadata = {"inputs": [{"name": "in", "datatype": "FP32", "shape": [4_000_000, 3, 4, 6]}]}
    with pytest.raises(ValueError, match="limit is 1,024 images"):
        from_http(f"http://{server.host}/v2/models/m/infer")


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX-Slow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_the_timeout_ends_an_answer_that_drips(server, start):
    query_fn = from_http(server.url, retries=0, timeout=0.5)
    server.faults = [start]
    with pytest.raises(EndpointError, match=r"no whole answer came within 0\.5 s"):
        query_fn(IMAGES)


def test_a_bad_certificate_is_not_retried_and_a_trusted_one_works(server, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with serving(context) as secure:
        with pytest.raises(EndpointError, match=r"try 1: .*CERTIFICATE_VERIFY_FAILED"):
            from_http(secure.url)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert np.allclose(from_http(secure.url)(IMAGES), MEANS) and not server.waits
        secure.faults = [b"HTTP/1.0 200 OK\r\n\r\n"]
        with pytest.raises(EndpointError, match="no whole answer"):
            from_http(secure.url, encode=lambda x: {}, decode=json.loads, retries=0, timeout=0.5)(IMAGES)


@pytest.mark.parametrize(
    ("host", "headers", "proxied"),
    [
        ("127.0.0.1", {}, False),
        ("localhost", {"Authorization": "Bearer token"}, False),
        ("model.test", {"Authorization": "Bearer token"}, False),
        ("model.test", {}, True),
    ],
)
def test_a_proxy_never_sees_credentials_or_a_local_request(server, monkeypatch, host, headers, proxied):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    with serving() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
        monkeypatch.setenv("no_proxy", "")
        assert np.allclose(from_http(server.url.replace("127.0.0.1", host), headers=headers)(IMAGES), MEANS)
        assert (len(proxy.seen), len(server.seen)) == (proxied, not proxied)


def test_requests_say_that_they_are_guards_unless_told_otherwise(server):
    from_http(server.url)(IMAGES), from_http(server.url, headers={"user-agent": "audit"})(IMAGES)
    agents = [headers.get_all("User-Agent") for _, headers, _ in server.seen]
    assert agents == [[f"backdoor-guard/{guard.__version__}"], ["audit"]]


@pytest.mark.parametrize(
    "row",
    [
        lambda best: [{"label": name, "score": score} for name, score in best],
        lambda best: {"labels": [name for name, _ in best], "scores": [score for _, score in best]},
        dict,
        list,
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_list_of_labels_and_scores(server, row, batch_size):
    names = ["red", "green", "blue"]

    def answer(body):
        scores = torch.tensor(body["instances"]).mean((1, 2)).mul(10).softmax(1).tolist()
        ranked = [sorted(zip(names, each, strict=True), key=lambda pair: -pair[1]) for each in scores]
        return {"predictions": [row(best) for best in ranked]}

    server.answer = answer
    box = BlackBox(from_http(server.url, batch_size=batch_size), 3, class_names=names)
    assert torch.allclose(box(IMAGES), MEANS.mul(10).log_softmax(1), atol=1e-5)
