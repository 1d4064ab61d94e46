import json
from pathlib import Path

import pytest


@pytest.fixture
def scan(detector, guard_json):
    detector.save("detector.guard")
    return lambda *arguments: guard_json("scan", *arguments)


def test_a_backdoored_file_exits_with_1_and_its_answers_replay(scan, plain_onnx):
    code, verdict = scan(plain_onnx, "--budget", 15_000)
    assert code == 1 and verdict["target"] == 7
    assert json.loads(Path("guard-scan/verdict.json").read_text()) == verdict
    page = Path("guard-scan/report.html").read_text(encoding="utf-8")
    assert all(
        part in page for part in ("Recovered trigger", "<svg", "cannot see", f"{verdict['queries']:,}")
    )
    assert scan(plain_onnx)[0] == 2  # The report exists.
    code, again = scan("guard-scan/answers.db", "--out", "again")
    assert code == 1 and all(again[key] == verdict[key] for key in ("score", "trigger", "queries"))


def test_the_other_exit_codes(scan, defended):
    defended.save("model.guard")
    code, data = scan("model.guard", "--mean", 100)
    assert code == 2 and "pixel range" in data["error"]
    assert scan("model.guard")[0] == 0  # The failed try is not in the way.
    assert scan("model.guard", "--budget", 100, "--overwrite")[0] == 3


def test_credentials_stay_out_of_every_output(scan, defended, monkeypatch):
    given = []
    monkeypatch.setenv("TOKEN", "s3cret")
    monkeypatch.setattr("guard.blackbox.from_http", lambda url, **options: given.append(options) or defended)
    _, verdict = scan(
        "https://me:s3cret@127.0.0.1/m/infer?key=s3cret", "--token-env", "TOKEN", "--budget", 15_000
    )
    assert given[0]["headers"] == {"Authorization": "Bearer s3cret"}
    assert verdict["model"] == "https://127.0.0.1/m/infer"
    assert not any(b"s3cret" in path.read_bytes() for path in Path("guard-scan").iterdir())
