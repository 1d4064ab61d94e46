"""The ways of training that speed.py times. Each runs in a process of its own, and prints its figures.

    python -m recipes.benchmarks.harness.contenders loop|defend|graphs|art JOB.json

Only what a contender needs is imported, because its peak memory is measured.
"""

import copy
import json
import re
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import guard
import guard.models
import guard.storage
from guard.data import crop_flip
from recipes.benchmarks.harness.settings import PREPROCESS

BATCH_SIZE = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Job = dict[str, Any]


def peak_mib() -> float:
    """This process's largest resident size, on Linux. getrusage would count its parent's too."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def tight_loop(network: nn.Module, images: Tensor, labels: Tensor, job: Job, device: str = DEVICE) -> None:
    """As fast as plain torch goes: no loader, no logs, channels-last weights, and a fused optimiser."""
    network.to(device, memory_format=torch.channels_last).train()
    images, labels = images.to(device), labels.to(device)
    optimizer = torch.optim.AdamW(network.parameters(), job["rate"], weight_decay=0.05, fused=True)
    steps = job["epochs"] * -(-len(labels) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, job["rate"], steps, pct_start=0.15, anneal_strategy="linear", cycle_momentum=False
    )
    for _ in range(job["epochs"]):
        for ids in torch.randperm(len(labels), device=device).split(BATCH_SIZE):
            x = PREPROCESS(crop_flip(images[ids], images.shape[-1] // 8) / 255)
            with torch.autocast(device, torch.bfloat16, enabled=job["precision"] == "bfloat16"):
                loss = F.cross_entropy(network(x.contiguous(memory_format=torch.channels_last)), labels[ids])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    network.cpu().eval()


def defend(network: nn.Module, images: Tensor, labels: Tensor, job: Job) -> None:
    model = guard.Defend(network, preprocess=PREPROCESS, seed=job["seed"], device=DEVICE)
    augment = partial(crop_flip, padding=images.shape[-1] // 8)
    model.compile(precision=job["precision"], cuda_graphs=job["contender"] == "graphs")
    model.fit((images, labels), epochs=job["epochs"], batch_size=BATCH_SIZE, augment=augment, verbose=0)


def main() -> None:
    contender, job = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
    with np.load(job["data"]) as file:
        images, labels = torch.from_numpy(file["x_train"]), torch.from_numpy(file["y_train"])
    torch.manual_seed(job["seed"])
    network = timm.create_model(**job["backbone"])
    torch.empty(1, device=DEVICE)  # Neither side pays for opening the GPU.
    fresh, start = copy.deepcopy(network) if contender == "art" else network, time.perf_counter()

    def report(name: str, trained: nn.Module) -> None:
        seconds = time.perf_counter() - start
        peak = torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else peak_mib()
        guard.storage.save(f"{job['out']}-{name}.guard", "contender", {}, trained.state_dict())
        print(json.dumps({name: {"seconds": seconds, "peak_mib": peak}}), flush=True)

    ours = contender in ("defend", "graphs")
    (defend if ours else tight_loop)(network, images, labels, job | {"contender": contender})
    report(contender if ours else "loop", network)
    if contender == "art":  # Its first training is the tight loop, so one run gives both rows.
        from recipes.benchmarks.baselines.art_filters import flag

        kept = torch.ones(len(labels), dtype=torch.bool)
        kept[flag("activation_clustering", network, PREPROCESS(images / 255), labels, 0)] = False
        tight_loop(fresh, images[kept], labels[kept], job)
        report("art", fresh)


if __name__ == "__main__":
    main()
