"""One model gets the same verdict through every adapter."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import guard
from guard.blackbox import from_http, from_keras, from_onnx, from_torch
from tests.support import TEST


@pytest.fixture(scope="module")
def kserve(plain_onnx):
    command = [sys.executable, Path(__file__).with_name("kserve_server.py"), plain_onnx]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield (
                "http://127.0.0.1:"
                + next(line for line in server.stdout if line.startswith("port")).split()[1]
            )
        finally:
            server.kill()


def keras_copy(network):
    """The same weights in Keras's own layers, channels last."""
    assert guard.callbacks  # Imports Keras on the torch backend.
    import keras

    model = keras.Sequential([keras.Input((16, 16, 1))])

    def add(layer, *weights):
        model.add(layer)
        layer.set_weights([weight.detach().numpy() for weight in weights])

    for conv, norm, _ in network.features:
        add(keras.layers.ZeroPadding2D(1))
        add(
            keras.layers.Conv2D(conv.out_channels, 3, conv.stride, use_bias=False),
            conv.weight.permute(2, 3, 1, 0),
        )
        add(
            keras.layers.BatchNormalization(epsilon=norm.eps),
            norm.weight,
            norm.bias,
            norm.running_mean,
            norm.running_var,
        )
        add(keras.layers.ReLU())
    add(keras.layers.GlobalAveragePooling2D())
    add(keras.layers.Dense(10, "softmax"), network.head.weight.T, network.head.bias)
    return model


@pytest.fixture(scope="module")
def expected(detector, plain):
    return detector.scan(from_torch(plain), budget=10_000, verbose=0)


@pytest.mark.parametrize("adapter", ["keras", "onnx", "/v2/models/digits/infer", "/v1/models/digits:predict"])
def test_the_verdict_is_the_torch_modules(adapter, expected, detector, plain, plain_onnx, request):
    if adapter.startswith("/"):
        query_fn = from_http(request.getfixturevalue("kserve") + adapter, batch_size=128)
    else:
        query_fn = from_keras(keras_copy(plain.backbone)) if adapter == "keras" else from_onnx(plain_onnx)
    verdict = detector.scan(query_fn, budget=10_000, verbose=0)
    assert expected.backdoored and expected.target == 7
    for name in ("outcome", "target", "accuracy"):
        assert getattr(verdict, name) == getattr(expected, name)
    assert verdict.score == pytest.approx(expected.score, abs=0.05)


def test_kserve_gets_binary_tensors_which_fp16_needs(kserve, plain):
    scores = from_http(f"{kserve}/v2/models/half/infer")(TEST[0][:40])
    assert scores.dtype == "float16" and torch.allclose(
        torch.tensor(scores).float(), plain(TEST[0][:40]), atol=0.05
    )
