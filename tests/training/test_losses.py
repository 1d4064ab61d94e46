import numpy as np
import pytest
import timm.data
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.transforms import v2

import guard
from guard.data import ArrayDataset, Batch, crop_flip
from guard.training.criterion import Criterion, class_weights, per_sample
from guard.training.mixing import Mixer, takes_labels
from guard.trap.report import Finding, Report
from tests.support import TEST, few, same_weights, tiny_network

X, Y = few()
SMOOTH = 0.8 * F.one_hot(Y) + 0.02
MIXERS = {
    "mixup": v2.MixUp(num_classes=10),
    "either": v2.Compose(
        [v2.Identity(), v2.RandomChoice([v2.CutMix(num_classes=10), v2.MixUp(num_classes=10)])]
    ),
    "timm": timm.data.Mixup(mixup_alpha=1, cutmix_alpha=1, num_classes=10),
    "own": lambda x, y: ((x + x.flip(0)) / 2, (F.one_hot(y, 10) + F.one_hot(y.flip(0), 10)) / 2),
}


def fit(data=(X, Y), kind=guard.Plain, compiled=None, **options):
    model = kind(tiny_network()).compile(lambda p: torch.optim.SGD(p, 0.1), **compiled or {})
    return model.fit(data, epochs=2, verbose=0, **options)


def close(first, second):
    return all(
        torch.allclose(*pair, atol=1e-5) for pair in zip(first.parameters(), second.parameters(), strict=True)
    )


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), F.cross_entropy])
def test_weights_scale_each_samples_gradient_whatever_the_loss_returns(loss):
    logits, weights, by_class = (
        torch.randn(4, 3, requires_grad=True),
        torch.rand(4),
        torch.tensor([1.0, 2, 0]),
    )
    labels = torch.tensor([0, 1, 2, 1])
    expected = (weights * by_class[labels] * F.cross_entropy(logits, labels, reduction="none")).mean()
    found = Criterion(per_sample(loss, 0), by_class)(logits, labels, weights)
    assert torch.allclose(*(torch.autograd.grad(value, logits)[0] for value in (found, expected)), atol=1e-6)
    assert loss is F.cross_entropy or torch.allclose(found, expected)


def test_smoothing_soft_labels_and_a_torch_loss_train_alike():
    smoothed = fit(compiled={"label_smoothing": 0.2}, validation_data=TEST)
    assert not close(smoothed, fit())
    assert close(smoothed, fit(compiled={"loss": nn.CrossEntropyLoss(label_smoothing=0.2)}))
    for data in ((X, SMOOTH.numpy()), TensorDataset(X, SMOOTH), Subset(ArrayDataset(X, SMOOTH), range(128))):
        assert close(smoothed, fit(data))
    expected = F.cross_entropy(smoothed(TEST[0]).detach(), TEST[1], label_smoothing=0.2)
    assert smoothed.history.history["val_loss"][-1] == pytest.approx(float(expected), rel=1e-4)


def test_class_weights_come_by_index_by_name_or_balanced():
    labels = torch.tensor([0, 0, 0, 1])
    for given in ({1: 3}, {"dog": 3}, [1, 3, 1], np.array([1, 3, 1])):
        assert class_weights(given, labels, 3, ["cat", "dog", "fox"]).tolist() == [1, 3, 1]
    assert class_weights("balanced", labels, 3, None)[:2].tolist() == pytest.approx([2 / 3, 2])
    ignoring = fit(compiled={"loss": nn.CrossEntropyLoss(ignore_index=3)})
    assert close(fit(class_weight={3: 0}), ignoring) and not close(ignoring, fit())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"class_weight": {"cat": 2}}, "no class's index or name"),
        ({"class_weight": [1, 2]}, "each of the 10 classes"),
        ({"class_weight": "auto"}, "balanced"),
        ({"compiled": {"label_smoothing": 1}}, "label_smoothing"),
        ({"compiled": {"loss": nn.CrossEntropyLoss}}, "loss must be"),
        ({"data": (X, 2 * SMOOTH)}, "sum to 1"),
        ({"augment": lambda x, y: x}, "return the two"),
        ({"kind": lambda net: guard.Defend(net, objective="paper"), "augment": MIXERS["mixup"]}, "its own"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        fit(**options)


def test_a_data_set_that_mixes_its_own_samples_is_refused():
    class Mixing(TensorDataset):
        def __getitem__(self, index):
            other = int(torch.randint(len(self), ()))
            return (X[index] + X[other]) / 2, (SMOOTH[index] + SMOOTH[other]) / 2

    with pytest.raises(ValueError, match="mixing spreads poison"):
        guard.audit(DataLoader(Mixing(X), 32))


def test_an_augmentation_of_images_alone_gets_no_labels():
    assert all(map(takes_labels, MIXERS.values()))
    assert not any(map(takes_labels, (None, crop_flip, torch.neg, v2.Compose([v2.Identity()]), nn.Dropout())))


@pytest.mark.parametrize("name", MIXERS)
def test_trapped_and_honest_samples_mix_only_among_themselves(name):
    trapped = torch.arange(33) % 4 == 0
    batch = Batch(trapped.float().view(-1, 1, 1, 1).repeat(1, 1, 8, 8), Y[:33], torch.arange(33))
    for x, y, ids in Mixer(MIXERS[name], trapped)(iter([batch] * 8)):
        assert torch.allclose(x, batch.x[ids]) and sorted(ids.tolist()) == list(range(33))
        assert y.shape == (33, 10) and y.max() <= 1


@pytest.mark.parametrize(
    "options", [{"augment": MIXERS["either"]}, {"compiled": {"loss": F.multi_margin_loss}}]
)
def test_what_a_trapped_sample_shows_teaches_nothing(options, monkeypatch):
    poison = np.arange(0, 128, 5)
    report = Report(
        np.isin(np.arange(128), poison).astype(np.float32),
        Y.numpy(),
        [Finding([2], poison, "poisoned", "mislabelled")],
    )
    monkeypatch.setattr(guard.Defend, "_audit", lambda *_: report)

    def unnormalised(network):  # BatchNorm would pass a little from each image to its batch.
        network[1] = nn.Identity()
        return guard.Defend(network, alpha=0)

    first, second = (
        fit((X.index_fill(0, torch.tensor(poison), v), Y), unnormalised, **options) for v in (0, 1)
    )
    assert close(first, second) and not same_weights(first.backbone[0], tiny_network()[0])
