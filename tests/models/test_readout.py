"""A backbone's logits are found among its outputs, in either mode, before training starts."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import guard
from guard.models import blueprint, dissect
from guard.seeding import seeded
from tests.support import Operations, few, same_weights, tiny_network

IMAGES = few(8)[0]
Outputs = namedtuple("Outputs", ["aux_logits", "logits"])


class Backbone(nn.Module):
    """Returns what ``answer`` makes of its features, logits, auxiliary logits and mode."""

    def __init__(self, answer, classes=10):
        super().__init__()
        layers = tiny_network(classes)
        with seeded(1):
            self.body, self.head, self.aux = layers[:-1], layers[-1], nn.Linear(196, classes)
        self.answer = answer

    def forward(self, images):
        features = self.body(images)
        z, aux = self.head(features), self.aux(features)
        return self.answer(SimpleNamespace(features=features, z=z, aux=aux, training=self.training))


ANSWERS = {
    "features first": lambda s: (s.features, s.z),
    "a dict": lambda s: {"aux": s.aux, "out": s.z, "loss": None},
    "a named tuple": lambda s: Outputs(s.aux, s.z),
    "an object": lambda s: SimpleNamespace(logits=s.z),
    "nested maps": lambda s: [[s.features.view(-1, 4, 7, 7)], s.z],
    "probabilities": lambda s: s.z.softmax(1),
    "sigmoids": lambda s: s.z.sigmoid(),
    "probabilities in eval mode": lambda s: s.z if s.training else s.z.softmax(1),
    "both in eval mode": lambda s: s.z if s.training else (s.z.softmax(1), s.z),
    "auxiliary first in training": lambda s: (s.aux, s.z) if s.training else s.z,
    "a convolution's shape": lambda s: s.z[:, :, None, None],
}


@pytest.mark.parametrize("kind", ANSWERS)
@pytest.mark.parametrize("training", [False, True])
def test_the_logits_are_found_and_using_them_reads_no_value(kind, training):
    backbone = Backbone(ANSWERS[kind])
    anatomy = dissect(backbone, IMAGES, classes=10)
    assert anatomy.classes == 10 and same_weights(backbone, Backbone(None))
    answer = backbone.train(training)(IMAGES)
    with Operations() as operations:
        logits = anatomy.readout(answer, training)
    assert not {"_local_scalar_dense", "equal", "allclose", "_to_copy"} & dict(operations.seen).keys()
    truth = Backbone(lambda s: s.z).train(training)(IMAGES)
    assert torch.allclose(logits.softmax(1), truth.softmax(1), atol=1e-5) and logits.requires_grad
    assert anatomy.head is backbone.head


@pytest.mark.parametrize("answer", [lambda s: s.z, lambda s: s.z.sigmoid(), lambda s: s.z[:, 0].sigmoid()])
def test_one_output_stands_for_two_classes(answer):
    backbone = Backbone(answer, classes=1).eval()
    anatomy = dissect(backbone, IMAGES, classes=2)
    second = backbone.head(backbone.body(IMAGES))[:, 0].sigmoid()
    assert anatomy.classes == 2
    assert torch.allclose(anatomy.readout(backbone(IMAGES)).softmax(1)[:, 1], second, atol=1e-5)


def test_two_heads_are_listed_and_the_choice_survives_saving():
    backbone = Backbone(lambda s: (s.aux, s.z)).eval()
    with pytest.raises(ValueError, match=r"output= or --output:\n  0: shape \(2, 10\)\n  1: "):
        dissect(backbone, IMAGES, classes=10)
    for output in (0, 1):
        anatomy = dissect(backbone, IMAGES, output)
        assert anatomy.head is (backbone.aux, backbone.head)[output]
        saved = blueprint.fingerprint(backbone, (1, 16, 16), anatomy.readout.name)
        readout = blueprint.restore(backbone, backbone.state_dict(), (1, 16, 16), saved)
        assert torch.equal(readout(backbone(IMAGES)), backbone(IMAGES)[output])


@pytest.mark.parametrize("kind", ["features first", "both in eval mode", "probabilities", "a dict"])
def test_fit_trains_the_logits_and_predict_gives_their_probabilities(kind, tmp_path):
    data, backbone, twin = few(32), Backbone(ANSWERS[kind]), Backbone(lambda s: s.z)
    model = guard.Plain(backbone).fit(data, epochs=2, validation_data=data, verbose=0)
    expected = guard.Plain(twin).fit(data, epochs=2, verbose=0).predict(data)
    model.save(tmp_path / "m")
    for each in (model, guard.load(tmp_path / "m", backbone=Backbone(ANSWERS[kind]))):
        assert torch.allclose(each.predict(data), expected, atol=1e-3)


@pytest.mark.parametrize("kind", [guard.Plain, guard.Defend])
def test_fit_trains_the_output_that_the_user_names(kind):
    backbone, data = Backbone(lambda s: (s.aux, s.z)), few(32)
    with pytest.raises(ValueError, match="output="):
        kind(backbone).fit(data, epochs=1, verbose=0)
    kind(backbone, output=1).fit(data, epochs=1, verbose=0)
    fresh = Backbone(None)
    assert same_weights(backbone.aux, fresh.aux) and not same_weights(backbone.head, fresh.head)


def test_fit_trains_one_sigmoid_for_two_classes():
    images, digits = few(128)
    data = images, (digits == 0).long()
    model = guard.Plain(Backbone(lambda s: s.z.sigmoid(), 1)).fit(data, epochs=15, batch_size=16, verbose=0)
    assert torch.allclose(model.predict(data)[:, 1:], model.backbone(images), atol=1e-5)
    assert min(model.evaluate(data).per_class) > 0.8
