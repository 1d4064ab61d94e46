import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from guard.blackbox import BlackBox, from_onnx, from_torch
from guard.blackbox.box import check_accuracy
from guard.data.convert import to_8_bits
from tests.blackbox import toys
from tests.support import TEST, tiny_network


def test_the_model_gets_its_own_copy_of_8_bit_images():
    given, images = [], torch.rand(130, 3, 4, 4).contiguous(memory_format=torch.channels_last) * 1.1
    box, before = BlackBox(lambda x: given.append(x.clone()) or x.zero_().sum((2, 3))), images.clone()
    assert box(images).shape == (130, 3) and box.queries == 130 and torch.equal(images, before)
    assert torch.equal(torch.cat(given), to_8_bits(images)) and given[0].is_contiguous()


@pytest.mark.parametrize(
    ("query_fn", "cause"),
    [
        (lambda x: torch.rand(len(x)), r"shape \(128, 1\).*Expected \(128, 10\)"),
        (lambda x: torch.rand(len(x), 11), r"shape \(128, 11\)"),
        (lambda x: torch.rand(1, 10), r"shape \(1, 10\)"),
        (lambda x: torch.full((len(x), 10), torch.nan), "NaN"),
        (lambda x: np.arange(len(x)) % 11, "not among"),
        (lambda x: {"scores": 1}, "tensor or array"),
    ],
)
def test_bad_answers_are_refused(query_fn, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        BlackBox(query_fn, 10)(TEST[0])


def test_accuracy_near_chance_is_refused():
    assert check_accuracy(toys.logits(toys.IMAGES), toys.LABELS) > 0.9
    with pytest.raises(ValueError, match="order of the labels"):
        check_accuracy(toys.logits(toys.IMAGES).roll(1, 1), toys.LABELS)


def test_from_torch_preprocesses_and_leaves_the_module_alone():
    module = tiny_network()
    answer = from_torch(module, preprocess=lambda x: 1 - x)(TEST[0])
    assert module.training and module[1].num_batches_tracked == 0
    assert torch.equal(answer, module.eval()(1 - TEST[0]))


@pytest.mark.parametrize(
    ("kind", "shape", "axes", "scale"),
    [(TensorProto.FLOAT, ["n", 3, 8, 8], [2, 3], 1), (TensorProto.UINT8, [4, 8, 8, 3], [1, 2], 255)],
)
def test_from_onnx_takes_layout_type_and_batch_size_from_the_file(tmp_path, kind, shape, axes, scale):
    nodes = [
        helper.make_node("Cast", ["x"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["pixels"], ["y"], axes=axes, keepdims=0),
    ]
    ports = [helper.make_tensor_value_info("x", kind, shape)], [helper.make_tensor_value_info("y", 1, None)]
    graph = helper.make_graph(nodes, "channel means", *ports)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), tmp_path / "m"
    )
    images = torch.randint(256, (6, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255
    assert np.allclose(from_onnx(tmp_path / "m")(images), images.mean((2, 3)) * scale, rtol=1e-4)
