from functools import partial

import pytest
import timm
import torch
from torch import nn

import guard
from guard.callbacks import LambdaCallback
from guard.data import crop_flip
from guard.training import replay
from guard.training.devices import repeatable
from tests.support import TRAIN, network, same_weights, tiny_network

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")


def test_only_networks_whose_python_is_known_are_replayed():
    class Own(nn.Identity):
        pass

    hooked, clipped, patched = network(), network(), network()
    hooked.head.register_forward_hook(lambda *_: None)
    clipped.head.weight.register_hook(lambda gradient: gradient)
    patched.head.forward = patched.head.forward
    assert replay.can_replay(network()) and replay.can_replay(timm.create_model("test_vit"))
    assert not any(map(replay.can_replay, (nn.Sequential(network(), Own()), hooked, clipped, patched)))


def fit_both_ways(monkeypatch, fit):
    """Return how often a graph ran, and whether the weights equal those of eager training."""
    runs, run = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: runs.append(run(graph)))
    with repeatable(torch.device("cuda")):
        replayed = fit()
        monkeypatch.setattr(replay, "PACKAGES", ())
        eager = fit()
    assert replayed.history.history["loss"] == pytest.approx(eager.history.history["loss"])
    return len(runs), same_weights(replayed, eager)


@on_cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("kind", [guard.Plain, guard.Defend, partial(guard.Defend, objective="paper")])
def test_replay_gives_the_weights_of_eager_training(monkeypatch, poisoned, kind, precision):
    def fit():
        backbone = network()
        backbone.drop_rate = 0.2
        model = kind(backbone).compile(precision=precision)
        return model.fit(poisoned, epochs=4, augment=partial(crop_flip, padding=1), verbose=0)

    runs, same = fit_both_ways(monkeypatch, fit)
    assert runs > 40 and same


@on_cuda
def test_a_layer_that_a_callback_freezes_stops_training(monkeypatch):
    def fit():
        backbone = tiny_network()
        freeze = LambdaCallback(on_epoch_begin=lambda epoch, _: backbone[:2].requires_grad_(epoch != 1))
        return guard.Plain(backbone).fit(TRAIN, epochs=3, callbacks=[freeze], verbose=0)

    runs, same = fit_both_ways(monkeypatch, fit)
    assert runs > 40 and same


@on_cuda
def test_a_layer_that_reads_from_the_device_trains_eagerly(monkeypatch):
    def fit():
        backbone = tiny_network()
        backbone[1].momentum = None  # BatchNorm then reads its count of batches.
        return guard.Plain(backbone).fit(TRAIN, epochs=2, verbose=0)

    assert fit_both_ways(monkeypatch, fit) == (0, True)
