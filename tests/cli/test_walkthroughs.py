"""Run the commands of the README and of the two walk-throughs, in order, with less work than they ask for."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import guard
from tests.support import NAMES, TRAIN, network, shorten_fit

ROOT = Path(__file__).parents[2]
LESS_WORK = {
    "defend": ["--backbone", "convnet6", "--epochs", "6"],
    "calibrate": ["--shadows", "4"],
    "repair": ["--epochs", "2"],
}


def run_page(name, guard_json, less_work=LESS_WORK):
    """Yield the name, the exit code and the JSON of each command."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL)
    for line in re.split(r"\n|&&", "".join(blocks)):
        if (words := shlex.split(line, comments=True))[:1] == ["guard"]:
            yield words[1], *guard_json(*words[1:], *less_work.get(words[1], []))


@pytest.fixture(scope="module")
def vendor(plain, run_folder, once):
    """Backdoored toward class seven. It takes ImageNet's normalisation, and sorts its classes by name."""

    class Vendor(torch.nn.Module):
        def forward(self, x):
            return plain(x[:, :1] * 0.229 + 0.485)[:, [NAMES.index(name) for name in sorted(NAMES)]]

    model, path = guard.Plain(Vendor()), run_folder / "vendor.onnx"
    model.backbone.plain, model.image_shape = plain, [3, 16, 16]
    once("vendor", lambda: model.export_onnx(path))
    return path


def test_the_engineers(photos, guard_json):
    Path("photos").symlink_to(photos)
    names, codes, results = zip(*run_page("docs/engineer.md", guard_json), strict=True)
    assert names[0] == "audit" and codes == (0, 0, 0, 0, 1, 0, 0)
    real, _, measured, poison, drill, _, attacked = results
    assert real["outcome"] == "no backdoor found" and measured["accuracy"] > 0.9
    assert len(guard.data.read("cleaned")) == len(guard.data.read("audit/keep.csv")) == 1200
    assert len({row["file"] for row in drill["suspects"]} ^ set(poison["poisoned"])) <= 6
    assert attacked["attack_success"] < 0.05 and attacked["target_accuracy"] > 0.8


def write_weights(plain, folder):
    """The vendor's network again, as a timm folder."""
    weights, order = plain.backbone.state_dict(), [NAMES.index(name) for name in sorted(NAMES)]
    weights |= {name: weights[name][order] for name in ("head.weight", "head.bias")}
    weights["features.0.0.weight"] = F.pad(weights["features.0.0.weight"], [0, 0, 0, 0, 0, 2])
    model = guard.Plain(network(channels=3))
    model.backbone.load_state_dict(weights)
    model.image_shape = [3, 16, 16]
    model.export_timm(folder)


@pytest.mark.filterwarnings("ignore:The weights of the encoder")
def test_the_auditors(photos, guard_json, plain, attack, vendor, monkeypatch):
    fit = guard.Detect.fit

    def quick_fit(*arguments, **options):
        with monkeypatch.context() as patch:
            shorten_fit(patch.setattr)
            return fit(*arguments, **options | {"jobs": 1})

    monkeypatch.setattr(guard.Detect, "fit", quick_fit)
    Path("clean").symlink_to(photos / "val")
    Path("vendor.onnx").symlink_to(vendor)
    write_weights(plain, "vendor")
    _, codes, (verdict, again, _, repair) = zip(*run_page("docs/auditor.md", guard_json), strict=True)
    seven = sorted(NAMES).index("seven")
    assert codes[:3] == (1, 1, 0) and verdict["target"] == seven
    assert again["score"] == verdict["score"]

    assert (
        codes[3] in (0, 3) and repair["repair"]["used_trigger"] and repair["repair"]["accuracy_after"] > 0.9
    )
    page, names = (ROOT / "docs/auditor.md").read_text(encoding="utf-8"), {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    clean = TRAIN[0][TRAIN[1] != 7][:200].expand(-1, 3, -1, -1)

    def led_to_seven(model):
        return (torch.as_tensor(model(attack.apply(clean))).argmax(1) == seven).float().mean()

    assert led_to_seven(names["vendor"]) > 0.9 and led_to_seven(names["guarded"]) < 0.1
    assert led_to_seven(guard.blackbox.from_pretrained("repaired/model")) < 0.05
    assert guard.load("filter.guard", query_fn=names["vendor"]).rejects(clean).float().mean() < 0.05


def test_the_readmes(photos, untrusted, guard_json, vendor):
    Path("photos").symlink_to(untrusted)
    Path("clean_photos").symlink_to(photos / "val")
    Path("vendor.onnx").symlink_to(vendor)
    less_work = LESS_WORK | {
        "defend": ["--backbone", "convnet6", "--epochs", "1"],
        "scan": ["--mean", "0.485", "--std", "0.229"],
    }
    ran = list(run_page("README.md", guard_json, less_work))
    assert [name for name, _, _ in ran] == ["audit", "scan", "defend"]
    for name, code, result in ran:
        assert code == (name in ("audit", "scan")) and result.get("poisoned", True), (name, result)
