"""The HTTP adapter, against a small server on loopback that fails as it is told to."""

import json
import logging
import threading
import time
import traceback
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from guard.blackbox import EndpointError, endpoint, from_http

IMAGES = torch.randint(256, (5, 3, 4, 6), generator=torch.Generator().manual_seed(0)) / 255
MEANS = IMAGES.mean((2, 3))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(
            *((200, {}, self.server.metadata) if self.server.metadata else (404, {}, {"error": "none"}))
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, body))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "hang":
            self.server.over.wait(5)
        elif fault == "cut":
            self.reply(200, {"Content-Length": 1000}, {})
        elif fault:
            self.reply(*fault, {"error": f"{self.path} {self.headers['Authorization']}"})
        else:
            self.reply(200, {}, self.server.answer(body))

    def reply(self, status, headers, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.metadata, server.faults, server.seen, server.waits = None, [], [], []
        server.answer = lambda body: {"predictions": np.mean(body["instances"], (1, 2)).tolist()}
        server.host, server.over = f"127.0.0.1:{server.server_port}", threading.Event()
        server.url = f"http://{server.host}/v1/models/m:predict"
        monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=server.waits.append, time=time.time))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.over.set()
        server.shutdown()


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
        from_http(f"http://{server.host}/api")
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
