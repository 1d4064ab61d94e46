"""Give an iterable data set indices, by copying one pass of it to a temporary file."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch

from guard.data.arrays import ArrayDataset
from guard.data.feed import Batch
from guard.data.packed import SPARE_DISK

MOST_SAMPLES = 10_000_000
COMPARED_BATCHES = 8


def spool(read: Callable[[], Iterator[Batch]]) -> ArrayDataset:
    """Return the samples of one pass, numbered in the order that they came."""
    labels, count, shape = [], 0, None
    with tempfile.TemporaryFile() as file:
        room = shutil.disk_usage(tempfile.gettempdir()).free - SPARE_DISK
        for x, y, _ in read():
            shape, count = shape or x.shape[1:], count + len(y)
            if x.shape[1:] != shape:
                raise ValueError(f"Images must share one shape, but got {shape} and {x.shape[1:]}.")
            if count > MOST_SAMPLES or file.tell() > room:
                raise ValueError(
                    f"The iterable data set has not ended after {count:,} samples. It must end within "
                    f"{MOST_SAMPLES:,}, and one pass must fit in {tempfile.gettempdir()}."
                )
            file.write(x.numpy(force=True).tobytes())
            labels.append(y.cpu())
        if shape is None:
            raise ValueError("The data is empty: it gave no batches.")
        file.flush()
        data = ArrayDataset(np.memmap(file, np.float32, "r+", shape=(count, *shape)), torch.cat(labels))
    if again := list(islice(read(), COMPARED_BATCHES)):
        x, y = torch.cat([batch.x for batch in again]).cpu(), torch.cat([batch.y for batch in again]).cpu()
        if not torch.equal(y, data.labels[: len(y)]) or not torch.equal(x, data.images[: len(x)]):
            data.unindexed = (
                "the iterable data set gives other samples, or another order, on each pass. "
                "Pass a map-style Dataset, or turn its shuffling and augmentation off."
            )
            warnings.warn(
                "An iterable data set is read once, so any augmentation in it is drawn once, and can hide "
                "a trigger. Use fit(augment=) instead.",
                stacklevel=2,
            )
    return data
