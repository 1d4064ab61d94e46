import json
import os
import re
import subprocess
import sys

import pytest

from guard.cli import main
from tests.support import write_images

COMMANDS = ["defend", "calibrate", "scan", "poison", "evaluate", "demo"]


def test_the_demo_prints_what_it_measured(capsys):
    assert main(["demo", "--epochs", "8"]) == 0
    rows = [re.split(r"\s*│\s*", line)[1:4] for line in capsys.readouterr().out.splitlines() if "│" in line]
    table = {name: cells for name, *cells in rows}
    plain, defended = (float(cell.rstrip("%")) for cell in table["Attack success"])
    assert plain > 90 and defended < 5
    assert table["Scan"] == ["backdoored", "no backdoor found"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_does_not_wait_for_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "guard", command, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "--json" in result.stdout
    assert "guard.cli" in result.stderr and not re.search(r"\b(torch|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("demo --shadows 1", "--shadows: must be at least 4"),
        ("scan", "required: MODEL_OR_URL"),
        ("scan model --bugdet 5", "unrecognized arguments: --bugdet"),
        ("sacn", "invalid choice"),
    ],
)
@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_a_bad_option_gets_a_message_and_exit_code_2(line, cause, as_json, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split() + as_json)
    out, err = capsys.readouterr()
    assert cause in err and (cause in json.loads(out)["error"] if as_json else not out)


PRINT_A_PASS = """
import sys, types, guard.cli
sys.modules["guard.cli.scan"] = types.SimpleNamespace(run=lambda options: guard.cli.Result("passed", {}))
sys.exit(guard.cli.main(["scan", "model", *sys.argv[1:]]))
"""


@pytest.mark.parametrize("options", [[], ["--json", "--debug"]])
@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_a_failure_to_print_exits_with_2(options, streams):
    reader, writer = os.pipe()
    os.close(reader)
    code = subprocess.call([sys.executable, "-c", PRINT_A_PASS, *options], **dict.fromkeys(streams, writer))
    os.close(writer)
    assert code == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("defend nowhere --out out", "no data at nowhere"),
        ("defend data --backbone resnet81 --out out", "Did you mean resnet18"),
        ("defend data --backbone resnet18.nonsense --out out", "resnet18.a1_in1k"),
        ("defend data --backbone convnet6 --pretrained --out out", "no pretrained weights"),
        ("defend data --backbone convnet6 --device gpu --out out", "device 'gpu'"),
        ("defend data --out data/out", "inside the data"),
        ("defend data --out file/out", "Cannot write"),
        ("defend data/a --out out", "no label"),
        ("defend broken --out out", r"a/\\x1b\[2J.png"),
        ("calibrate data", "at least 100"),
        ("calibrate data --out file", "exists"),
        ("scan model.onnx", "guard calibrate"),
        ("scan model.onnx --detector file", "not a file saved by guard"),
        ("evaluate file.pt data", "could run code"),
        ("evaluate file.onnx data", "not an ONNX model"),
        ("evaluate http://127.0.0.1/infer data --token-env UNSET_VARIABLE", "environment variable"),
        ("poison data --attack bandets --out out", "badnets"),
        ("poison data --target z --out out", "neither a class"),
        ("poison data --option sighs=3 --out out", "sighs"),
        ("poison data --out . --overwrite", "inside --out"),
        ("poison data --out parts --overwrite", "not written by guard"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(line, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_images(
        tmp_path, "data/a/1.png", "data/b/2.png", "broken/a/1.png", "broken/b/2.png", "parts/train/a/1.png"
    )
    for name in ("file", "file.pt", "file.onnx", "broken/a/\x1b[2J.png"):
        (tmp_path / name).write_text("text")
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and re.search(cause, err) and err.count("guard: ") == 1
    assert "Traceback" not in err and "--debug" not in err and "\x1b" not in err


@pytest.mark.parametrize(
    ("run", "cause"), [(lambda _: 1 / 0, "ZeroDivision"), (lambda _: sys.exit(1), "Exit")]
)
def test_a_crash_does_not_exit_with_the_code_for_backdoored(run, cause, monkeypatch, guard_json):
    monkeypatch.setattr("guard.cli.scan.run", run)
    code, data = guard_json("scan", "model.onnx")
    assert code == 2 and cause in data["error"]
