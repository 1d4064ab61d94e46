"""Nothing is lost to an interruption, a full disk or a diverging loss."""

import errno
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import guard
from guard import callbacks
from guard.data import ArrayDataset, crop_flip
from guard.defend import purification
from guard.training.devices import pick_device, repeatable
from guard.trap import Finding, Report
from guard.trap.identity import Identity
from tests.support import TEST, few, network, same_weights, tiny_network


def interrupt(epoch):
    seen = []

    def on_batch(batch, logs):
        if len(seen) == epoch:
            raise KeyboardInterrupt

    return callbacks.LambdaCallback(on_epoch_end=lambda e, logs: seen.append(e), on_train_batch_end=on_batch)


@pytest.mark.parametrize("case", ["guided", "paper", "purified", "own generator", "callbacks"])
def test_a_resumed_run_ends_as_an_unbroken_one(case, tmp_path, monkeypatch):
    searches, purified, supply = [], [], purification.Purifier._supply

    def search(model, setting, context):
        """Declares most of class 2 to be poison."""
        labels, kind = setting.found.labels, "clean-label" if case == "purified" else "mislabelled"
        poison = Finding([2], np.flatnonzero(labels == 2)[:8], "poisoned", kind)
        identity = Identity.of(setting.feed, setting.found, setting.ranks)
        searches.append(
            Report(np.zeros(len(labels), np.float32), labels.numpy(), [poison], identity=identity)
        )
        return searches[-1]

    monkeypatch.setattr(guard.Defend, "_audit", search)
    monkeypatch.setattr(purification, "FEWEST", 2)
    monkeypatch.setattr(purification, "detectability", lambda *_: 0.5)
    monkeypatch.setattr(
        purification.Purifier, "_supply", lambda own: (purified.append(x) or x for x in supply(own))
    )

    def fit(stop):
        data, options, extra = few(), {}, []
        model = guard.Defend(tiny_network(), objective="paper" if case == "paper" else "guided")
        if case == "own generator":
            data = DataLoader(
                ArrayDataset(*few()), 32, shuffle=True, generator=torch.Generator().manual_seed(1)
            )
        if case == "callbacks":
            data, options = few(), {"validation_data": (TEST[0], (TEST[1] + 1) % 10), "batch_size": 16}
            extra = [
                callbacks.EarlyStopping(patience=3, restore_best_weights=True),
                callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            ]
        if case in ("own generator", "callbacks"):
            model = guard.Plain(tiny_network()).compile(lambda p: torch.optim.SGD(p, 0.05, momentum=0.9))
        hooks = [callbacks.BackupAndRestore(str(tmp_path / "backup")), *extra, stop]
        with repeatable(pick_device(None)):
            return model.fit(
                data, epochs=5, augment=lambda x: crop_flip(x, 1), callbacks=hooks, verbose=0, **options
            )

    whole = fit(interrupt(9))
    with pytest.raises(KeyboardInterrupt):
        fit(interrupt(2))
    resumed = fit(interrupt(3))  # Had it started afresh, it would be interrupted again.
    assert same_weights(resumed, whole) and resumed.history.history == whole.history.history
    assert not (tmp_path / "backup").exists()
    assert len(searches) == (2 if isinstance(whole, guard.Defend) else 0)  # None for the resumed run.
    assert len(purified) >= 8 * 10 if case == "purified" else not purified


def test_another_runs_backup_is_refused_and_the_users_files_stay(tmp_path):
    (tmp_path / "notes").touch()

    def fit(seed, stop):
        hooks = [callbacks.BackupAndRestore(str(tmp_path)), interrupt(stop)]
        guard.Plain(tiny_network(), seed=seed).fit(few(), epochs=2, callbacks=hooks, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        fit(0, 1)
    with pytest.raises(ValueError, match="another run"):
        fit(1, 9)
    fit(0, 9)
    assert os.listdir(tmp_path) == ["notes"]


@pytest.mark.parametrize(
    "options", [{"filepath": "{epoch}.keras"}, {"filepath": "{epoch}.weights.h5", "save_weights_only": True}]
)
def test_model_checkpoint_writes_files_that_guard_opens(tmp_path, options):
    save = callbacks.ModelCheckpoint(**options | {"filepath": str(tmp_path / "new" / options["filepath"])})
    model = guard.Plain(network()).fit(few(), epochs=2, callbacks=[save], verbose=0)
    first, second = map(guard.load, sorted((tmp_path / "new").iterdir()))
    assert same_weights(second, model) and not same_weights(first, model)


def test_divergence_keeps_the_last_good_checkpoint(tmp_path):
    # The one update of the second epoch breaks the weights, while its loss is still finite.
    rate = callbacks.LearningRateScheduler(lambda epoch, rate: float("inf") if epoch else 0.01)
    hooks = [rate, callbacks.ModelCheckpoint(str(tmp_path / "m.keras"))]
    with pytest.raises(FloatingPointError, match="learning rate"):
        guard.Plain(network()).fit(few(32), epochs=3, callbacks=hooks, verbose=0)
    assert guard.load(tmp_path / "m.keras").predict(TEST).isfinite().all()


@pytest.mark.parametrize("kind", ["ModelCheckpoint", "BackupAndRestore"])
def test_an_unwritable_path_fails_before_training(tmp_path, kind):
    (tmp_path / "file").touch()
    backbone, hook = tiny_network(), getattr(callbacks, kind)(str(tmp_path / "file" / "m.keras"))
    with pytest.raises(OSError, match="Cannot write"):
        guard.Plain(backbone).fit(few(), callbacks=[hook], verbose=0)
    assert same_weights(backbone, tiny_network())


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmp_path, monkeypatch):
    def fill(epoch, logs):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        if epoch == 1:
            before.append((tmp_path / "m.keras").read_bytes())
            monkeypatch.setattr(os, "fsync", full)

    before, hooks = (
        [],
        [callbacks.LambdaCallback(on_epoch_begin=fill), callbacks.ModelCheckpoint(str(tmp_path / "m.keras"))],
    )
    with pytest.raises(OSError, match="No space"):
        guard.Plain(tiny_network()).fit(few(), epochs=2, callbacks=hooks, verbose=0)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == before
