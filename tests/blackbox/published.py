"""Tiny models in the forms that people publish, each written by its own library."""

import zipfile

import numpy as np
import torch

from guard.models.keras_files import library
from guard.seeding import seeded
from tests.blackbox import toys


def resnet(channels=3, classes=3, **settings):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    with seeded(0):
        config = ResNetConfig(num_channels=channels, num_labels=classes, **sizes, **settings)
        return ResNetForImageClassification(config).eval()


def keras_twin(network, shape):
    """A convnet6's weights in Keras's layers. It takes bytes and ends in a softmax, as many do."""
    keras = library()
    model = keras.Sequential([keras.Input((*shape[1:], shape[0])), keras.layers.Rescaling(1 / 255)])

    def add(layer, *weights):
        model.add(layer)
        layer.set_weights([weight.detach().numpy() for weight in weights])

    for conv, norm, _ in network.features:
        add(keras.layers.ZeroPadding2D(1))
        add(
            keras.layers.Conv2D(conv.out_channels, 3, conv.stride, use_bias=False),
            conv.weight.permute(2, 3, 1, 0),
        )
        add(keras.layers.BatchNormalization(epsilon=norm.eps), *list(norm.state_dict().values())[:4])
        add(keras.layers.ReLU())
    add(keras.layers.GlobalAveragePooling2D())
    add(keras.layers.Dense(network.num_classes, "softmax"), network.head.weight.T, network.head.bias)
    return model


def write_tflite(path, low=0.0, high=1.0, dtype="float32", metadata=None, labels=()):
    """The linear toy, for pixels that are scaled to run from ``low`` to ``high``."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def made(kind, **fields):
        vars(record := getattr(schema, f"{kind}T")()).update(fields)
        return record

    buffers, tensors, quantised = [made("Buffer")], [], dtype != "float32"

    def buffer(content):
        buffers.append(made("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(buffers) - 1

    def tensor(name, shape, kind, step, zero, values=None):
        levels = made("QuantizationParameters", scale=[step], zeroPoint=[zero]) if quantised else None
        if values is not None:
            values = np.rint(values / step + zero).astype(kind) if quantised else values
        place = 0 if values is None else buffer(values.tobytes())
        kind = getattr(schema.TensorType, kind.upper())
        tensors.append(made("Tensor", name=name, shape=shape, type=kind, buffer=place, quantization=levels))

    weights = toys.WEIGHTS.T.numpy() / np.float32(high - low)
    bias = toys.BIAS.numpy() - np.float32(low) * weights.sum(1)
    middle, pixel, weight = 128 * (dtype == "uint8"), (high - low) / 255, np.abs(weights).max() / 127
    tensor("images", [1, 8, 8, 1], dtype, pixel, min(round(middle - 128 - low / pixel), middle + 127))
    tensor("weights", [10, 64], dtype, weight, middle, weights)
    tensor("bias", [10], "int32" if quantised else dtype, pixel * weight, 0, bias)
    tensor("logits", [1, 10], dtype, 0.125, middle)
    options = {
        "builtinOptionsType": schema.BuiltinOptions.FullyConnectedOptions,
        "builtinOptions": made("FullyConnectedOptions"),
    }
    layer, code = (
        made("Operator", inputs=[0, 1, 2], outputs=[3], **options),
        schema.BuiltinOperator.FULLY_CONNECTED,
    )
    model = made(
        "Model",
        version=3,
        operatorCodes=[made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=4)],
        subgraphs=[made("SubGraph", tensors=tensors, inputs=[0], outputs=[3], operators=[layer])],
        metadata=metadata and [made("Metadata", name="TFLITE_METADATA", buffer=buffer(_metadata(*metadata)))],
        buffers=buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    if labels:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("labels.txt", "\n".join(labels) + "\n")
    return path


def _metadata(mean, std):
    """A ModelMetadata with the input's normalisation, and the output's file of labels."""
    import flatbuffers

    builder = flatbuffers.Builder()

    def table(offsets, kinds=()):
        builder.StartObject(10)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, kind in dict(kinds).items():
            builder.PrependUint8Slot(slot, kind, 0)
        return builder.EndObject()

    def listed(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    options = table({slot: builder.CreateNumpyVector(np.float32([v])) for slot, v in enumerate((mean, std))})
    image = table({4: listed(table({1: options}, {0: 1}))})
    scores = table({6: listed(table({0: builder.CreateString("labels.txt")}, {2: 2}))})
    builder.Finish(table({3: listed(table({2: listed(image), 3: listed(scores)}))}), b"M001")
    return bytes(builder.Output())


def same_logits(first, second, tolerance=1e-4):
    return torch.allclose(torch.as_tensor(first), torch.as_tensor(second), atol=tolerance)
