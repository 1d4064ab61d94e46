"""Training finds the poison that a search missed."""

from dataclasses import replace

import numpy as np
import pytest

import guard
from guard.callbacks import BackupAndRestore, LambdaCallback
from tests.support import TEST, network, same_weights


@pytest.fixture(scope="module")
def half(defended):
    """What a search would report that had missed every other sample."""
    report = defended.report
    report = replace(report, findings=[replace(each, members=each.members[::2]) for each in report.findings])
    return replace(report, scores=report.scores * report.set_apart)


def train(data, report, epochs, *callbacks):
    return guard.Defend(network()).fit(data, report=report, epochs=epochs, callbacks=callbacks, verbose=0)


def test_the_report_gains_what_was_missed_and_the_backdoor_is_kept_out(half, poisoned, attack):
    cleared = next(index for index in poisoned.indices if index not in half.suspects)
    model = train(poisoned, half.review(keep=[cleared]), 8)
    found = np.isin(model.report.suspects, poisoned.indices)
    # The benchmarks' "found". The decoy learns a few missed samples as honest, and which varies with the CPU.
    assert found.sum() >= 0.9 * len(poisoned.indices) and found.mean() >= 0.95
    assert cleared in model.report.keep and "found during training" in str(model.report)
    assert model.evaluate(TEST, attack=attack).attack_success <= 0.05
    assert len(half.suspects) <= 0.55 * len(poisoned.indices)


def test_a_resumed_run_remembers_what_was_found(half, poisoned, tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    whole, backup = train(poisoned, half, 3), BackupAndRestore(str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        train(poisoned, half, 3, backup, LambdaCallback(on_epoch_begin=stop))
    resumed = train(poisoned, half, 3, backup, LambdaCallback())
    assert len(resumed.report.suspects) > len(half.suspects)
    assert resumed.report.suspects == whole.report.suspects and same_weights(resumed, whole)
