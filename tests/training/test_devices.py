from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import guard
from guard.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback, ModelCheckpoint
from guard.data import ArrayDataset, Preprocess, as_feed, crop_flip, in_memory
from guard.defend.guided import GuidedStep
from guard.models.anatomy import dissect
from guard.training import loop, pick_device
from guard.training.runner import Runner
from tests.support import TEST, TRAIN, Operations, few, network, pictures, tiny_network


def guided_step(runner):
    return GuidedStep(runner, (torch.arange(128) < 20).float(), [3], torch.ones(10), lambda epoch: 1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_and_keeps_float32_weights(precision):
    model, types = guard.Plain(tiny_network()).compile(precision=precision), set()
    model.backbone[0].register_forward_hook(
        lambda layer, x, y: types.add(y.dtype) if layer.training else None
    )
    model.fit(TRAIN, epochs=4, verbose=0)
    assert getattr(torch, precision) in types and model.evaluate(TEST).accuracy > 0.8
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be one of"):
        guard.Plain(tiny_network()).compile(precision="half")


def test_logarithms_stay_in_float32():
    backbone, (x, _) = tiny_network(), few()
    step = guided_step(Runner(backbone, dissect(backbone, x), x, torch.bfloat16))
    with Operations() as operations:
        step(next(iter(as_feed(few()))), 0)
    assert ("convolution", torch.bfloat16) in operations.seen
    assert {kind for name, kind in operations.seen if "log" in name or name == "exp"} == {torch.float32}


def test_a_defended_step_never_reads_from_its_device(monkeypatch):
    """The meta device holds no values, so any reading raises."""
    monkeypatch.setattr(guard.data.feed, "_room", lambda device: 2**30)
    backbone, device = network(), torch.device("meta")
    anatomy = dissect(backbone, few()[0])
    step = guided_step(Runner(backbone.to(device), anatomy, few()[0]))
    feed = as_feed(few()).on(device)
    assert feed.dataset.tensors[0].is_meta
    for step.pushing, batch in zip((False, True), feed.mapped(crop_flip).mapped(Preprocess()), strict=True):
        step.losses(batch.to(device))["loss"].backward()
    assert backbone.head.weight.grad.is_meta


def test_the_loss_is_read_after_each_batch_only_for_a_callback_that_wants_it(monkeypatch, tmp_path):
    monkeypatch.setattr(loop, "READING_INTERVAL", 1e9)
    reads, read = [], loop._Tally.read
    monkeypatch.setattr(loop._Tally, "read", lambda *arguments: reads.append(1) or read(*arguments))

    def readings(batch_size, *callbacks):
        operations = Operations()
        reads.clear()
        watch = LambdaCallback(
            on_epoch_begin=lambda *_: operations.__enter__(),
            on_epoch_end=lambda *_: operations.__exit__(None, None, None),
        )
        model = guard.Plain(tiny_network()).compile(partial(torch.optim.SGD, lr=0.01))
        model.fit(few(), epochs=1, batch_size=batch_size, callbacks=[watch, *callbacks], verbose=0)
        return len(reads) + sum(name == "_local_scalar_dense" for name, _ in operations.seen)

    usual = (
        EarlyStopping("loss"),
        ModelCheckpoint(tmp_path / "m.keras"),
        BackupAndRestore(str(tmp_path / "b")),
    )
    assert (
        readings(8, *usual)
        == readings(64)
        < readings(8, LambdaCallback(on_train_batch_end=lambda batch, logs: None))
    )


def test_images_go_in_channels_last_unless_the_backbone_cannot_take_them():
    class Viewing(nn.Module):
        def forward(self, maps):
            return maps.view(len(maps), -1)

    for flatten, expected in ((nn.Flatten(), True), (Viewing(), False)):
        backbone, layouts = nn.Sequential(nn.Conv2d(3, 4, 8, 8), flatten, nn.Linear(64, 4)), []
        backbone.register_forward_pre_hook(lambda _, x, seen=layouts: seen.append(not x[0].is_contiguous()))
        guard.Plain(backbone).fit(pictures(64), epochs=1, verbose=0)
        assert layouts[-1] == expected and backbone[0].weight.is_contiguous()


def test_a_compiled_backbone_is_traced_once_and_gives_each_batchs_own_features(monkeypatch):
    graphs = []
    compiler = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    monkeypatch.setattr(torch, "compile", compiler)
    model = guard.Plain(tiny_network()).compile(jit_compile=True).fit(few(), epochs=2, verbose=0)
    assert len(graphs) == 1 and model.state_dict().keys() == guard.Plain(tiny_network()).state_dict().keys()
    backbone, (x, _) = model.backbone, few()
    runner = Runner(backbone, dissect(backbone, x), x, jit_compile=True)
    for images in x.split(64):
        assert torch.allclose(runner.features_and_logits(images)[0], backbone[:-1](images), atol=1e-5)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch, "empty", lambda size, device: type("Empty", (), {"device": torch.device(device)})
    )
    assert pick_device(None) == torch.device("cuda:1") and pick_device("cuda:0") == torch.device("cuda:0")


def test_a_loader_of_plain_tensors_is_read_by_the_batch(monkeypatch):
    monkeypatch.delattr(TensorDataset, "__getitem__")
    x, y = few()
    batch = next(iter(as_feed(DataLoader(TensorDataset(x, y), 16, sampler=range(5, 50)))))
    assert torch.equal(batch.x, x[5:21]) and torch.equal(batch.y, y[5:21])


def test_in_memory_keeps_pixels_labels_and_names_and_refuses_normalised_images():
    images, labels = pictures(100)
    source = ArrayDataset(images, labels, lambda image: image.flip(2))
    source.class_names = list("abcd")
    held = in_memory(source)
    assert torch.equal(held.images / 255, images.flip(3)) and torch.equal(held.labels, labels)
    assert held.images.dtype == torch.uint8 and held.class_names == list("abcd")
    with pytest.raises(ValueError, match="already normalised"):
        in_memory(ArrayDataset(4 * images - 2, labels))
