"""An ordinary training script, which test_ranks.py starts under torchrun."""

import json
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import guard
from guard.callbacks import BackupAndRestore, CSVLogger, LambdaCallback, ModelCheckpoint
from guard.cli import main
from guard.seeding import digest
from guard.training import ranks
from tests.support import TEST, TRAIN, few, network, tiny_network
from tests.training.counted import Counted

out, rank = Path(sys.argv[1]), int(os.environ["RANK"])
facts = {"written": []}


def note_writes(event, arguments):
    if (
        event == "open"
        and str(arguments[0]).startswith(str(out))
        and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    ):
        facts["written"].append(str(arguments[0]))


def weights(model):
    return digest(*model.state_dict().values())


class Watched(TensorDataset):
    """Notes which samples are read once training has begun."""

    def __getitem__(self, index):
        read.append(index)
        return super().__getitem__(index)


sys.addaudithook(note_writes)

# Each rank starts from other weights, and shuffles in its own way.
attack = guard.attacks.BadNets(target=7, size=3, position="top_right", seed=11)
poisoned = attack.poison(TRAIN, 0.1)
counted = Counted(poisoned)
report = guard.audit(counted, verbose=0)
facts["reads"] = counted.reads
loader = DataLoader(poisoned, 32, shuffle=True, generator=torch.Generator().manual_seed(rank))
callbacks = [
    CSVLogger(out / "log.csv"),
    ModelCheckpoint(out / "last.keras"),
    BackupAndRestore(str(out / "b")),
]
model = guard.Defend(network(seed=rank)).fit(
    loader, report=report, epochs=6, validation_data=TEST, callbacks=callbacks
)
model.save(out / "model.guard")
result = model.evaluate(TEST, attack=attack)
facts |= {
    "weights": weights(model),
    "loaded": weights(guard.load(out / "model.guard")),
    "history": model.history.history,
    "suspects": [int(index) for index in model.report.suspects],
    "result": [result.accuracy, result.attack_success],
}

data, read = Watched(*few(97)), []  # Seven batches, the last of one sample.
for name, sampler in (("dealt", None), ("own", DistributedSampler(data))):
    facts[name] = []
    watch = LambdaCallback(
        on_epoch_begin=lambda *_: read.clear(), on_epoch_end=lambda *_, n=name: facts[n].append(read[:])
    )
    loader = DataLoader(data, 16, shuffle=sampler is None, sampler=sampler)
    guard.Plain(tiny_network()).fit(loader, epochs=2, callbacks=[watch], verbose=0)

stop = LambdaCallback(on_train_batch_end=lambda batch, logs: setattr(stop.model, "stop_training", True))
stopped = guard.Plain(tiny_network()).fit(few(), epochs=3, batch_size=8, callbacks=[stop] * rank, verbose=0)
facts["stopped"] = [stopped.history.epoch, weights(stopped)]

backup = BackupAndRestore(str(out / "resumed"), delete_checkpoint=False)
first = guard.Plain(tiny_network()).fit(few(), epochs=1, callbacks=[backup], verbose=0)
again = guard.Plain(tiny_network(seed=1)).fit(few(), epochs=1, callbacks=[backup], verbose=0)
facts["resumed"] = weights(first) == weights(again)

shards = Subset(TensorDataset(few()[0], torch.arange(128) // 2 % 10), range(rank, 128, 2))  # Equal labels.
try:
    guard.Plain(tiny_network()).fit(shards, epochs=1, verbose=0)
except ValueError as error:
    facts["refusal"] = str(error)

with suppress(SystemExit):
    main(["audit", sys.argv[2], "--out", str(out / "audit")])
with suppress(SystemExit):
    main(["defend", sys.argv[2], "--backbone", "convnet6", "--epochs", "1", "--out", str(out / "cli")])

ranks.cpu_count = lambda: 6
with ranks.joined().searching():
    facts["threads"] = [torch.get_num_threads()]
facts["threads"].append(torch.get_num_threads())

# Last, since it breaks the group: rank 1 hangs until rank 0 has given up.
ranks.PATIENCE, noted = timedelta(seconds=2), out.parent / "rank0.json"
ranks._ranks_of.cache_clear()
group = ranks.join(torch.device("cpu"))
while rank and not noted.exists():
    time.sleep(0.1)
try:
    facts["hung"] = rank or group.gather(None)
except RuntimeError as error:
    facts["hung"] = str(error)
(out.parent / f"rank{rank}.json").write_text(json.dumps(facts))
