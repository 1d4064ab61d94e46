import csv
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import guard
from guard import callbacks
from tests.support import TEST, few, same_weights, tiny_network


def fit(backbone=None, optimizer=None, **options):
    model = guard.Plain(backbone or tiny_network()).compile(optimizer)
    return model.fit(few(), **{"epochs": 3, "verbose": 0} | options)


def test_history_is_keras_own_and_shows_learning():
    history = fit(validation_data=TEST, batch_size=16).history
    assert isinstance(history, callbacks.History) and history.epoch == [0, 1, 2]
    assert set(history.history) == {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert history.history["loss"][-1] < history.history["loss"][0]


def test_early_stopping_restores_the_best_weights_with_their_batch_statistics():
    shuffled = TEST[0], (TEST[1] + 1) % 10  # Learning the true labels makes this loss rise.
    stop = callbacks.EarlyStopping(patience=1, restore_best_weights=True)
    model = fit(epochs=20, batch_size=16, validation_data=shuffled, callbacks=[stop])
    losses = model.history.history["val_loss"]
    assert len(losses) < 20 and losses[-1] > min(losses)
    assert float(
        torch.nn.functional.cross_entropy(model(shuffled[0]).detach(), shuffled[1])
    ) == pytest.approx(min(losses))


def test_early_stopping_knows_that_accuracy_should_rise():
    stop = callbacks.EarlyStopping("val_accuracy", patience=5)
    model = fit(validation_data=TEST, batch_size=16, callbacks=[stop])
    assert stop.best == max(model.history.history["val_accuracy"]) > model.history.history["val_accuracy"][0]


def test_csv_logger(tmp_path):
    model = fit(callbacks=[callbacks.CSVLogger(tmp_path / "log.csv")])
    with open(tmp_path / "log.csv") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == model.history.history["loss"]


def test_a_scheduler_sets_the_exact_rate():
    def sgd(rate):
        return lambda parameters: torch.optim.SGD(parameters, rate)

    scheduled = fit(
        optimizer=sgd(5.0), callbacks=[callbacks.LearningRateScheduler(lambda epoch, rate: 0.125)]
    )
    assert scheduled.history.history["learning_rate"] == [0.125] * 3
    assert same_weights(scheduled, fit(optimizer=sgd(0.125)))


def test_reduce_on_plateau():
    reduce = callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
    rates = fit(epochs=4, callbacks=[reduce]).history.history["learning_rate"]
    assert rates == pytest.approx([5e-3, 5e-3, 2.5e-3, 1.25e-3])


def test_a_seed_fixes_training_and_the_global_generators_are_untouched():
    backbone = tiny_network()
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first = fit(backbone)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert np.array_equal(before[2], np.random.get_state()[1])
    assert same_weights(first, fit())
    assert not same_weights(first, guard.Plain(tiny_network(), seed=1).fit(few(), epochs=3, verbose=0))


def test_frozen_layers_stay_frozen():
    backbone = tiny_network()
    backbone[:2].requires_grad_(False)
    fit(backbone)
    assert same_weights(backbone[:2], tiny_network()[:2]) and not same_weights(backbone, tiny_network())


def test_progress_goes_to_standard_error_and_can_be_silenced(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    fit(verbose=0)
    assert capsys.readouterr() == ("", "")
    fit(verbose=1)
    output = capsys.readouterr()
    assert output.out == "" and "━" in output.err and "Epoch 3/3 - loss" in output.err


def test_a_diverging_loss_stops_with_its_cause():
    with pytest.raises(FloatingPointError, match="learning rate"):
        fit(optimizer=lambda parameters: torch.optim.SGD(parameters, 1e30))


def spoiled(pixel=0.0, label=None):
    x, y = few()
    x[70, 0, 3, 3] = pixel
    y[70] = y[70] if label is None else label
    return x, y


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (spoiled(label=10), r"Sample 70 .* label 10.* 0\.\.9"),
        (spoiled(label=-1), "Sample 70 .* label -1"),
        (spoiled(pixel=torch.nan), "Sample 70 .* NaN"),
        ((few()[0], torch.full((128,), 4)), r"only one class \(4\)"),
        (DataLoader(TensorDataset(*few(0))), "empty"),
        (DataLoader(TensorDataset(*few(3)), batch_size=8, drop_last=True), "drop_last"),
        (few()[0], "no labels"),
        ((few()[0], few(5)[1]), "128 images but 5 labels"),
        ((few()[0].repeat(1, 3, 1, 1), few()[1]), "cannot take"),
    ],
)
@pytest.mark.parametrize("kind", ["Plain", "Defend"])
def test_bad_data_is_refused_before_training(kind, data, cause):
    backbone = tiny_network()
    with pytest.raises(ValueError, match=cause):
        getattr(guard, kind)(backbone).fit(data, verbose=0)
    assert same_weights(backbone, tiny_network())


def test_an_optimizer_for_another_network_is_refused():
    with pytest.raises(ValueError, match="none of the backbone's"):
        fit(optimizer=torch.optim.SGD(tiny_network().parameters(), 0.1))
