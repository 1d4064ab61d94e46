"""Keep all that training needs in order to go on after an interruption."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from guard import storage
from guard.callbacks import BackupAndRestore, Callback, CallbackList
from guard.training.ranks import Ranks

PLAN_FILE = "backup-plan.guard"
# What Keras's callbacks carry from one epoch to the next.
REMEMBERED = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")


def plan_file(callbacks: list[Any]) -> Path | None:
    """Return where a plan may keep what it took long to learn, if one of the callbacks asks for backups."""
    requests = [callback for callback in callbacks if isinstance(callback, BackupAndRestore)]
    return Path(requests[0].backup_dir) / PLAN_FILE if requests else None


class Backup(Callback):
    """Does the work of Keras's ``BackupAndRestore``, in one file that is replaced atomically.

    Keras's own writes two files that a kill can leave at odds, forgets the other callbacks' state, and
    deletes its whole folder. This must be the last callback.

    Args:
        request: The user's ``BackupAndRestore``.
        hooks: The callbacks that run before this one.
        networks: All that train.
        optimizer: Theirs.
        memory: The loss's running state.
        identity: Tells this run from any other.
        ranks: Only the leader touches the file.
    """

    def __init__(
        self,
        request: Any,
        hooks: CallbackList,
        networks: nn.Module,
        optimizer: Optimizer,
        memory: dict[str, Tensor],
        identity: str,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        self.path, self.delete = Path(request.backup_dir) / "backup.guard", request.delete_checkpoint
        self.others, self.ranks = list(hooks.callbacks), ranks
        self.networks, self.optimizer, self.memory, self.identity = networks, optimizer, memory, identity

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        stopped = any(self.ranks.gather(self.model.stop_training))
        if not self.ranks.leads:
            return
        tensors = storage.nest("networks", self.networks.state_dict()) | storage.nest("memory", self.memory)
        numbers: dict[str, dict[str, Any]] = {}
        for index, state in self.optimizer.state_dict()["state"].items():
            numbers[str(index)] = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
            tensors |= storage.nest(
                f"optimizer/{index}", {k: v for k, v in state.items() if isinstance(v, Tensor)}
            )
        for index, callback in enumerate(self.others):
            tensors |= storage.nest(f"best/{index}", getattr(callback, "best_weights", None) or {})
        fields = {
            "identity": self.identity,
            "epochs": epoch + 1,
            "stopped": stopped,
            "rates": [float(group["lr"]) for group in self.optimizer.param_groups],
            "optimizer": numbers,
            "history": {key: list(map(float, values)) for key, values in self.model.history.history.items()},
            "callbacks": [
                {
                    name: np.asarray(vars(c)[name]).item()
                    for name in REMEMBERED
                    if np.isscalar(vars(c).get(name))
                }
                for c in self.others
            ],
        }
        storage.save(self.path, "backup", fields, tensors)

    def on_train_begin(self, logs: Any = None) -> None:
        saved = self.ranks.share(lambda: storage.load(self.path, "backup") if self.path.exists() else None)
        if saved is None:
            return
        fields, tensors = saved
        if fields["identity"] != self.identity:
            raise ValueError(
                f"{self.path} is the backup of another run: the data, backbone, seed, optimiser or callbacks "
                "differ. Delete it to start afresh, or name another folder."
            )
        self.networks.load_state_dict(storage.unnest("networks", tensors))
        self.memory |= {k: v.to(self.memory[k]) for k, v in storage.unnest("memory", tensors).items()}
        groups = self.optimizer.param_groups[:]
        state = {
            int(i): s | storage.unnest(f"optimizer/{i}", tensors) for i, s in fields["optimizer"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.optimizer.param_groups = groups  # Callbacks hold on to these.
        for group, rate in zip(groups, fields["rates"], strict=True):
            group["lr"] = rate
        for index, (callback, remembered) in enumerate(zip(self.others, fields["callbacks"], strict=True)):
            vars(callback).update(remembered)
            if best := storage.unnest(f"best/{index}", tensors):
                callback.best_weights = best
        self.model.history.history, self.model.history.epoch = (
            fields["history"],
            list(range(fields["epochs"])),
        )
        self.model.initial_epoch, self.model.stop_training = fields["epochs"], fields["stopped"]

    def on_train_end(self, logs: Any = None) -> None:
        if self.delete and self.ranks.leads:
            self.path.unlink(missing_ok=True)
            self.path.with_name(PLAN_FILE).unlink(missing_ok=True)
            with suppress(OSError):  # Anything else in the folder is the user's.
                self.path.parent.rmdir()
