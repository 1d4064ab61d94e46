"""The adapters find the scores among a model's outputs, and run whatever batch size it insists on."""

import hashlib

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import guard
from guard.blackbox import BlackBox, from_onnx, from_torch
from guard.blackbox.hashes import sha256_of
from tests.blackbox.toys import IMAGES, LABELS, WEIGHTS, logits, write_onnx
from tests.support import TEST, tiny_network

node = helper.make_node
TRUTH = logits(IMAGES)
ACCURACY = int((TRUTH.argmax(1) == LABELS).sum()) / len(LABELS)
LABEL = node("ArgMax", ["soft"], ["label"], axis=1, keepdims=0)


def zip_map(kind, **labels):
    entry = helper.make_map_type_proto(kind, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    declared = helper.make_value_info("map", helper.make_sequence_type_proto(entry))
    return {
        "outputs": ["label", declared],
        "nodes": [LABEL, node("ZipMap", ["soft"], ["map"], domain="ai.onnx.ml", **labels)],
    }


FILES = {
    "auxiliary first": {
        "outputs": ["aux_logits", "logits"],
        "nodes": [node("Neg", ["logits"], ["aux_logits"])],
    },
    "unnamed features first": {"outputs": ["flat", "soft"]},
    "probabilities and logits": {"outputs": ["soft", "z"], "nodes": [node("Identity", ["logits"], ["z"])]},
    "a label first": {"outputs": ["label", "soft"], "nodes": [LABEL]},
    "a map by number": zip_map(TensorProto.INT64, classlabels_int64s=range(10)),
    "a map by name": zip_map(TensorProto.STRING, classlabels_strings=list("abcdefghij")),
    "every class by rank": {
        "outputs": ["values", "indices"],
        "nodes": [
            node("Constant", [], ["k"], value=numpy_helper.from_array(np.array([10]))),
            node("TopK", ["soft", "k"], ["values", "indices"]),
        ],
    },
    "one image at a time": {"rows": 1},
    "one image, squeezed": {"batch": 1, "outputs": ["z"], "nodes": [node("Squeeze", ["logits"], ["z"])]},
    "a fixed batch": {"batch": 7, "outputs": ["label", "soft"], "nodes": [LABEL]},
}


@pytest.mark.parametrize("kind", FILES)
def test_an_onnx_file_is_scanned_and_evaluated_by_its_scores(kind, tmp_path):
    path = write_onnx(tmp_path / "m.onnx", **FILES[kind])
    assert torch.allclose(BlackBox(from_onnx(path), 10)(IMAGES), TRUTH.log_softmax(1), atol=1e-3)
    assert guard.evaluate(from_onnx(path), (IMAGES, LABELS)).accuracy == ACCURACY > 0.9


def test_outputs_that_disagree_are_listed_for_the_user_to_choose(tmp_path):
    path = write_onnx(tmp_path / "m.onnx", ["flat", "one", "soft"], [node("Neg", ["logits"], ["one"])])
    with pytest.raises(ValueError, match=r"output= or --output:\n  one: shape \(128, 10\)\n  soft: "):
        BlackBox(from_onnx(path), 10)(IMAGES)
    for output in ("soft", 2):
        assert np.allclose(from_onnx(path, output=output)(IMAGES), TRUTH.softmax(1), atol=1e-5)
    with pytest.raises(ValueError, match=r"(?s)no scores in an output 'sofa'.*soft"):
        from_onnx(path, output="sofa")(IMAGES)


def test_a_huge_fixed_batch_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(ValueError, match="limit is 1,024 images"):
        from_onnx(write_onnx(tmp_path / "m.onnx", batch=4_000_000))


def test_the_hash_covers_external_weights(tmp_path):
    paths = []
    for sign in (1, -1):
        (folder := tmp_path / str(sign)).mkdir()
        saving = {"save_as_external_data": True, "location": "weights"}
        paths.append(write_onnx(folder / "m.onnx", weights=sign * WEIGHTS, **saving))
    assert paths[0].read_bytes() == paths[1].read_bytes()
    for path in paths:
        both = path.read_bytes() + path.with_name("weights").read_bytes()
        assert sha256_of(path) == hashlib.sha256(both).hexdigest()
    whole = write_onnx(tmp_path / "m.onnx")
    assert sha256_of(whole) == hashlib.sha256(whole.read_bytes()).hexdigest()


@pytest.mark.parametrize("batch", [None, {0: torch.export.Dim("batch")}])
def test_an_exported_module_runs_at_any_batch_size(batch):
    network, images = tiny_network().eval(), TEST[0][:7]
    program = torch.export.export(network, (images[:3].clone(),), dynamic_shapes=(batch,))
    for given in (program, program.module()):
        assert torch.allclose(from_torch(given)(images), network(images), atol=1e-5)


@pytest.mark.parametrize("layer", [nn.BatchNorm2d(1), nn.Dropout()])
def test_a_module_exported_in_training_mode_is_refused(layer):
    with pytest.raises(ValueError, match="exported in training mode"):
        from_torch(torch.export.export(nn.Sequential(layer, nn.Flatten()), (IMAGES[:2],)))


def test_outputs_that_agree_only_on_ordinary_images_are_not_taken_for_one():
    def model(x):
        return logits(x), torch.where(x.flatten(1).amin(1, keepdim=True) == 1, -logits(x), logits(x))

    box = BlackBox(model, 10)
    box(IMAGES)
    with pytest.raises(ValueError, match="agreed at first"):
        box(torch.ones(1, 1, 8, 8))


def test_a_choice_that_comes_after_the_adapters_is_not_ignored(tmp_path):
    with pytest.raises(ValueError, match="give output= to that"):
        BlackBox(from_onnx(write_onnx(tmp_path / "m.onnx", ["soft", "logits"])), 10, output=0)(IMAGES)
