"""Hosted models that take an image file and answer with labels, behind a real FastAPI server on loopback."""

import base64
import io
import socket
import threading

import numpy as np
import pytest
import torch
import uvicorn
from fastapi import FastAPI, Request, UploadFile
from PIL import Image

import guard
from guard.blackbox import BlackBox, from_http
from guard.blackbox.forms import Resolution
from tests.blackbox import toys
from tests.support import NAMES

IMAGES, LABELS = toys.IMAGES[:6], toys.LABELS[:6]
app = FastAPI()


def classify(content, top=10, names=NAMES):
    image = torch.tensor(np.array(Image.open(io.BytesIO(content), formats=["PNG"]))) / 255
    scores, labels = toys.logits(image[None]).softmax(1)[0].topk(min(top, 10))
    return [{"label": names[k], "score": p} for k, p in zip(labels.tolist(), scores.tolist(), strict=True)]


@app.post("/hosted")
async def hosted(request: Request):
    if request.headers["Content-Type"] == "image/png":
        return classify(await request.body(), top=5)
    body = await request.json()
    return classify(base64.b64decode(body["inputs"]), body["parameters"]["top_k"])


@app.post("/form")
async def form(file: UploadFile):
    return {"predictions": classify(await file.read())}


@app.post("/photo")
async def photo(photo: UploadFile):
    return [classify(await photo.read(), names=[f"LABEL_{k}" for k in range(10)])]


@pytest.fixture(scope="module")
def host():
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],))
        thread.start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize(("path", "upload"), [("hosted", "json"), ("form", None), ("photo", "photo")])
def test_every_pixel_arrives_and_every_score_returns(host, path, upload):
    box = BlackBox(from_http(f"{host}/{path}", upload=upload), 10, class_names=NAMES)
    assert torch.allclose(box(IMAGES), toys.logits(IMAGES).log_softmax(1), atol=1e-3) and not box.doubts


def test_the_best_five_can_be_evaluated_and_scanned(host):
    model = from_http(f"{host}/hosted")
    assert guard.evaluate(model, (IMAGES, LABELS), class_names=NAMES).accuracy == 1
    (box := BlackBox(model, 10, class_names=NAMES))(IMAGES)
    assert box.resolution == Resolution.TOP
