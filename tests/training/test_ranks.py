import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import guard
from tests.support import few
from tests.training.counted import Counted


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    out, data = root / "out", root / "data.npz"
    out.mkdir()
    np.savez(data, **dict(zip(("x_train", "y_train"), few(100), strict=True)))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("ranks_script.py"), out, data]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("OMP_NUM_THREADS", None)  # Then torchrun sets it to 1.
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((root / f"rank{rank}.json").read_text()) for rank in (0, 1))
    return SimpleNamespace(first=first, second=second, out=out, stdout=done.stdout, stderr=done.stderr)


def test_both_ranks_end_with_the_same_defended_model(run):
    assert run.first["weights"] == run.second["weights"] == run.first["loaded"] == run.second["loaded"]
    assert run.first["history"] == run.second["history"]
    accuracy, attack_success = run.second["result"]
    assert accuracy > 0.9 and attack_success < 0.05


def test_there_is_one_report_with_the_data_sets_own_indices(run, poisoned):
    assert run.first["suspects"] == run.second["suspects"]
    assert set(poisoned.indices) <= set(run.first["suspects"]) and len(run.first["suspects"]) < 150
    assert run.stderr.count(str(guard.load(run.out / "model.guard").report)) == 1


def test_the_ranks_share_the_audits_reading_and_find_what_one_process_finds(run, poisoned):
    counted = Counted(poisoned)
    assert guard.audit(counted, device="cpu", verbose=0).suspects == run.first["suspects"]
    # At least two passes over the data are shared.
    assert max(run.first["reads"], run.second["reads"]) < counted.reads - len(poisoned)


def test_each_rank_searches_on_its_share_of_the_cores(run):
    assert run.first["threads"] == run.second["threads"] == [3, 1]


def test_a_hung_rank_is_noticed(run):
    assert "Timed out" in run.first["hung"]


def test_only_the_leader_writes(run):
    assert run.first["written"] and not run.second["written"]
    assert len((run.out / "log.csv").read_text().splitlines()) == 7
    assert (run.out / "last.keras").exists() and not (run.out / "b").exists()


@pytest.mark.parametrize(("sampler", "repeats"), [("dealt", 0), ("own", 1)])
def test_the_ranks_share_each_epoch_between_them(run, sampler, repeats):
    for first, second in zip(run.first[sampler], run.second[sampler], strict=True):
        assert set(first + second) == set(range(97)) and len(first + second) == 97 + repeats
    assert run.first[sampler][0] != run.first[sampler][1]


def test_a_callback_in_one_rank_stops_both(run):
    assert run.first["stopped"] == run.second["stopped"] and run.first["stopped"][0] == [0]


def test_both_ranks_resume_from_the_leaders_backup(run):
    assert run.first["resumed"] and run.second["resumed"]


def test_ranks_with_different_samples_are_refused(run):
    assert "different data" in run.first["refusal"] and run.first["refusal"] == run.second["refusal"]


def test_the_commands_report_once(run):
    assert run.stdout.count("keep.csv") == 1 and (run.out / "audit" / "keep.csv").exists()
    assert run.stdout.count("Wrote the model") == 1 and (run.out / "cli" / "report.html").exists()
