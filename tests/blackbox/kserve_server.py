"""KServe's own server, around an ONNX file, on a loopback port that it prints."""

import logging
import socket
import sys

import kserve
import numpy as np
import onnxruntime
import uvicorn
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer


class Digits(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session, self.ready = onnxruntime.InferenceSession(sys.argv[1], options), True

    def get_input_types(self):
        return [{"name": "pixels", "datatype": "UINT8", "shape": [-1, 16, 16, 1]}]

    def run(self, images):
        return self.session.run(None, {"images": images.transpose(0, 3, 1, 2).astype(np.float32)})[0]

    def predict(self, payload, headers=None):
        if isinstance(payload, dict):  # KServe's first protocol is TensorFlow Serving's.
            return {"predictions": self.run(np.array(payload["instances"])).tolist()}
        logits = self.run(payload.get_input_by_name("pixels").as_numpy() / 255)
        output = kserve.InferOutput("logits", list(logits.shape), "FP32", logits.ravel().tolist())
        return kserve.InferResponse("1", self.name, [output])


class Half(Digits):
    def get_input_types(self):
        return [{"name": "pixels", "datatype": "FP16", "shape": [-1, 16, 16, 1]}]

    def predict(self, payload, headers=None):
        logits = self.run(payload.get_input_by_name("pixels").as_numpy()).astype(np.float16)
        output = kserve.InferOutput("logits", list(logits.shape), "FP16")
        output.set_data_from_numpy(logits, binary_data=True)
        return kserve.InferResponse("1", self.name, [output], use_binary_outputs=payload.use_binary_outputs)


models = kserve.ModelRepository()
models.update(Digits("digits"))
models.update(Half("half"))
RESTServer(
    "kserve.model_server:app", DataPlane(models), ModelRepositoryExtension(models), 0
).create_application()
logging.disable(logging.INFO)
listener = socket.create_server(("127.0.0.1", 0))  # KServe itself would listen on every interface.
print(f"port {listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_config=None)).run([listener])
