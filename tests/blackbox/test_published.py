"""Models as auditors receive them: folders, hub names, .keras and TFLite."""

import json
import zipfile
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import guard
from guard.blackbox import BlackBox, from_keras, from_pretrained, from_tflite
from guard.cli.models import identify, open_local
from guard.data import Preprocess
from guard.models import factory
from guard.models.keras_files import library
from tests.blackbox import toys
from tests.blackbox.published import resnet, same_logits, write_tflite
from tests.support import NAMES, pictures

IMAGES = pictures(4, (3, 16, 16))[0]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    from transformers import ViTImageProcessor

    resnet(id2label=dict(enumerate(["c", "a", "b"]))).save_pretrained(tmp_path / "resnet")
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "resnet")
    return tmp_path / "resnet"


@pytest.fixture
def hub(folder, monkeypatch, tmp_path):
    """Stands in for the download, and notes what it was asked for."""
    asked = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **options: asked.append((name, options)) or folder
    )
    return asked


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViT", {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3]}),
        ("MobileViT", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ConvNext", {"size": {"shortest_edge": 16}, "crop_pct": 1.0}),
    ],
)
def test_a_transformers_folder_answers_as_its_own_processor_and_model_do(folder, kind, settings):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessor")(
        **{"size": {"height": 16, "width": 16}} | settings
    )
    processor.save_pretrained(folder)
    pixels = processor([to_pil_image(image.mul(255).round().byte()) for image in IMAGES], return_tensors="pt")
    model = from_pretrained(folder, device="cpu")
    assert same_logits(model(IMAGES), resnet()(**pixels).logits)
    assert model.stretches_to == (16, 16) and model.class_names == ["c", "a", "b"]


def test_a_timm_folder_gives_its_size_normalisation_and_names(tmp_path):
    network = timm.create_model("convnet6", num_classes=2).eval()
    network.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.4, 0.3), "input_size": (3, 24, 24)}
    timm.models.save_for_hf(network, tmp_path, {"label_names": ["b", "a"]}, safe_serialization=True)
    model = from_pretrained(tmp_path, device="cpu")
    assert same_logits(model(IMAGES), network(Preprocess((0.1, 0.2, 0.3), (0.5, 0.4, 0.3), 24)(IMAGES)), 1e-6)
    assert model.class_names == ["b", "a"]
    with pytest.raises(ValueError, match="takes 3 channels"):
        model(IMAGES[:, :1])
    for arguments, cause in (({"checkpoint_path": "x"}, "other files"), ({"in_chans": 10**6}, "larger")):
        edit(tmp_path / "config.json", model_args=arguments)
        with pytest.raises(ValueError, match=cause):
            from_pretrained(tmp_path)


def test_a_scan_puts_recorded_classes_in_the_datas_order(folder):
    model = from_pretrained(folder, device="cpu")
    own = model(IMAGES).log_softmax(1)
    assert same_logits(
        BlackBox(model, 3, class_names=["a", "b", "c"], logits=True)(IMAGES), own[:, [1, 2, 0]]
    )
    assert same_logits(BlackBox(model, 3, class_names=["b", "c"], logits=True)(IMAGES), own[:, [2, 0, 1]])
    assert same_logits(BlackBox(model, 3, class_names=["x", "y", "a"], logits=True)(IMAGES), own)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "remote code.*ONNX"),
        ("preprocessor_config.json", {"auto_map": {"AutoImageProcessor": "own.Processor"}}, "remote code"),
        ("config.json", {"_attn_implementation": "someone/kernel"}, "remote code"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "own file of weights"),
        ("config.json", {"model_type": "bert"}, "no image classifier 'bert'"),
        ("config.json", {"depths": [2]}, "no whole image classifier"),
        ("config.json", {"depths": [10**9]}, "larger backbone"),
        ("preprocessor_config.json", {"size": {"height": 10**5, "width": 8}}, "4,096 pixels"),
        ("preprocessor_config.json", "other.json", "how its pixels are normalised"),
        ("preprocessor_config.json", "adapter_config.json", "PEFT"),
        ("model.safetensors", "pytorch_model.bin", "pickle.*save_pretrained"),
        ("model.safetensors", "saved_model.pb", "SavedModel"),
    ],
)
def test_a_folder_that_needs_code_or_is_not_whole_is_refused(folder, file, changes, cause):
    edit(folder / file, **changes) if isinstance(changes, dict) else (folder / file).rename(folder / changes)
    with pytest.raises(ValueError, match=cause):
        from_pretrained(folder)


def test_only_a_prefixed_name_is_sent_to_the_hub(hub):
    for opener in (open_local, from_pretrained):
        with pytest.raises(FileNotFoundError, match="write hf://modles/vendor"):
            opener("modles/vendor")
    with pytest.raises(FileNotFoundError, match=r"no model at resnet/typo\.$"):
        factory.configuration("resnet/typo", True)
    assert not hub
    assert open_local("hf://vendor/resnet@v2").class_names == ["c", "a", "b"]
    assert hub[0][0] == "vendor/resnet" and hub[0][1]["revision"] == "v2"
    assert all(pattern.endswith((".json", ".safetensors")) for pattern in hub[0][1]["allow_patterns"])
    assert identify("hf://vendor/resnet")["model_sha256"] == identify("resnet")["model_sha256"]


def test_a_backbone_from_the_hub_keeps_its_weights_and_gets_a_new_head(hub):
    assert factory.names_weights("vendor/resnet") and not factory.names_weights("resnet18")
    assert factory.configuration("vendor/resnet", True).mean == pytest.approx((0.5,) * 3)
    network = factory.create("vendor/resnet", True, 5, 3, 16)
    assert network(IMAGES).logits.shape == (4, 5) and hub[0][0] == "vendor/resnet"
    assert same_logits(network.eval().resnet(IMAGES).pooler_output, resnet().resnet(IMAGES).pooler_output)


def test_each_file_that_could_run_code_is_named_for_what_it_is(tmp_path, folder):
    keras = library()

    class Own(keras.layers.Identity):
        pass

    torch.save({}, tmp_path / "weights")
    for name, layer in {"lambda": keras.layers.Lambda(lambda x: x), "own": Own()}.items():
        keras.Sequential([keras.Input((8, 8, 1)), keras.Sequential([layer])]).save(tmp_path / f"{name}.keras")
    model = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Dense(77)])
    model.save_weights(tmp_path / "old.weights.h5")
    model.save(tmp_path / "small.keras")
    with (
        zipfile.ZipFile(tmp_path / "small.keras") as small,
        zipfile.ZipFile(tmp_path / "vast.keras", "w") as vast,
    ):
        for name in small.namelist():
            vast.writestr(name, small.read(name).replace(b'"units": 77', b'"units": 99999999999'))
    (tmp_path / "cut.keras").write_bytes((tmp_path / "small.keras").read_bytes()[:200])
    causes = {
        "weights": "is a pickle.*torch.onnx.export",
        "lambda.keras": "Keras model with a Lambda layer.*Rescaling",
        "own.keras": "a custom Own",
        "vast.keras": "larger backbone",
        "cut.keras": "cannot be opened",
        "old.weights.h5": "HDF5.*model.keras",
        "resnet/model.safetensors": "Give the folder",
        "resnet/config.json": "not a model that guard knows",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            open_local(str(tmp_path / name))


@pytest.mark.parametrize("scaling", ["none", "layer", "statistics", "arithmetic"])
def test_a_keras_file_gets_bytes_if_it_scales_them_down_itself(scaling, tmp_path):
    keras = library()
    scale = {
        "none": keras.layers.Identity(),
        "layer": keras.layers.Rescaling(1 / 255),
        "statistics": keras.layers.Normalization(mean=0, variance=255**2),
        "arithmetic": lambda x: x / 255,
    }[scaling]
    images, dense = keras.Input((8, 8, 1)), keras.layers.Dense(10)
    model = keras.Model(images, dense(keras.layers.Flatten()(scale(images))))
    dense.set_weights([toys.WEIGHTS.numpy(), toys.BIAS.numpy()])
    model.save(tmp_path / "toy.keras")
    assert same_logits(from_keras(tmp_path / "toy.keras")(toys.IMAGES), toys.logits(toys.IMAGES))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "metadata"),
    [
        ("float32", 0, 1, None),
        ("float32", -1, 1, (127.5, 127.5)),
        ("uint8", -1, 1, None),
        ("int8", 0, 1, None),
        ("int8", 0, 255, None),
        ("int8", -2, 3, (102, 51)),
    ],
)
def test_a_tflite_file_quantised_or_not(dtype, low, high, metadata, tmp_path):
    model = open_local(str(write_tflite(tmp_path / "toy", low, high, dtype, metadata)))
    assert same_logits(model(toys.IMAGES), toys.logits(toys.IMAGES), 1e-4 if dtype == "float32" else 0.25)


def test_an_unusual_quantised_range_needs_its_normalisation(tmp_path):
    path = write_tflite(tmp_path / "toy.tflite", -2, 3, "int8")
    with pytest.raises(ValueError, match=r"spans -2 to 3.*--mean"):
        from_tflite(path)
    assert same_logits(
        from_tflite(path, preprocess=lambda x: 5 * x - 2)(toys.IMAGES), toys.logits(toys.IMAGES), 0.25
    )


def test_evaluate_reads_a_folder_in_the_models_channels_size_and_class_order(tmp_path):
    path = write_tflite(tmp_path / "toy.tflite", -1, 1, "uint8", (127.5, 127.5), NAMES)
    for index in range(30):
        Path(folder := tmp_path / "data" / NAMES[toys.LABELS[index]]).mkdir(parents=True, exist_ok=True)
        to_pil_image(toys.IMAGES[index]).resize((16, 16), Image.NEAREST).save(folder / f"{index}.png")
    assert guard.evaluate(from_tflite(path), tmp_path / "data").accuracy > 0.9
