"""`trainer.save_checkpoint`, `ckpt_path=` and ModelCheckpoint."""

import contextlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from warnings import warn

from torch import nn
from torch.optim import Optimizer

from lightning_lockstep.adapters.checkpoints import OURS, RESIDUALS, Checkpoints
from lightning_lockstep.adapters.fit_position import FitPosition
from lightning_lockstep.adapters.lightning_compat.resuming import LINK_METHOD
from lightning_lockstep.adapters.modules import unwrap
from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.modules import load_module_state, module_state, parameter_names
from lightning_lockstep.checkpoint.optimizers import load_optimizer_state, with_names
from lightning_lockstep.checkpoint.saving import Path
from lightning_lockstep.checkpoint.stored import in_memory

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

# WeightAveraging keeps the trained weights under "current_model_state".
_BULK = ("state_dict", "optimizer_states", "current_model_state", RESIDUALS)


class TrainerCheckpoints(Checkpoints, _Base):
    _position: FitPosition | None = None
    _hooks: contextlib.ExitStack | None = None
    _removals_after_link: list[Path] | None = None

    if TYPE_CHECKING:

        def _prepare_model_for_loading(self) -> None: ...

    def setup(self, trainer: "Trainer") -> None:
        super().setup(trainer)
        self._save_options("", None)  # a plugin that cannot be used is refused before training
        if trainer.state.fn != "fit":
            return
        self._hooks = contextlib.ExitStack()
        self._position = FitPosition(trainer, self._replace) if self._resumes_exactly() else None
        callbacks: list[Any] = trainer.checkpoint_callbacks
        for callback in callbacks:
            if hasattr(callback, LINK_METHOD) and not self._has_custom_io():
                if self._async_save:
                    self._replace(callback, "file_exists", partial(_exists_or_will, callback.file_exists))
                if callback.save_last == "link":
                    self._replace(callback, LINK_METHOD, self._link)
                    self._removals_after_link = []

    def teardown(self) -> None:
        is_failing = self._is_interrupted()
        try:
            # The writer has logged its error, which must not hide the one that ends the run.
            with contextlib.suppress(Exception) if is_failing else contextlib.nullcontext():
                self._remove_what_waited()
                saving.finish_saving()
            if self._async_save and not is_failing:
                self.barrier("the end of the background saves")  # rank 0 links and prunes after the others are done
        finally:
            if self._hooks is not None:
                self._hooks.close()
            self._hooks = self._removals_after_link = None
            self._saving_alone = False
            super().teardown()

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._position is not None:
            self._position.on_train_start()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._position is not None:
            self._position.on_train_batch_start()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._position is not None:
            self._position.on_train_end()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Sharded tensors stay sharded: they are gathered one at a time, while the file is written."""
        return module_state(self._plain_module())

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return with_names(super().optimizer_state(optimizer), optimizer, parameter_names(self._plain_module()))

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None) -> None:
        def rank_state() -> dict[str, Any]:
            return {"position": None if self._position is None else self._position.state_dict()}

        self._remove_what_waited()
        resumable = rank_state if "optimizer_states" in checkpoint else None
        self._save(checkpoint, filepath, storage_options, _BULK, self._wrapped_modules(), resumable)

    def remove_checkpoint(self, filepath: Path) -> None:
        if self._removals_after_link is None:
            super().remove_checkpoint(filepath)
        else:
            # ModelCheckpoint deletes the old checkpoint first, and only then turns the link away from it.
            self._removals_after_link.append(filepath)

    def load_checkpoint(self, checkpoint_path: Path, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self._load(checkpoint_path, weights_only)
        # What hooks and callbacks keep must not depend on the file.
        checkpoint.update(in_memory({key: value for key, value in checkpoint.items() if key not in _BULK}))
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._prepare_model_for_loading()
        load_module_state(self._plain_module(), checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states, names = checkpoint["optimizer_states"], parameter_names(self._plain_module())
        if len(states) != len(self.optimizers):
            warn(f"The checkpoint has {len(states)} optimizers, and this run {len(self.optimizers)}.", stacklevel=2)
        for optimizer, state in zip(self.optimizers, states, strict=False):
            load_optimizer_state(optimizer, state, names)
        if OURS in checkpoint:
            self._restore_compressors(checkpoint, self._wrapped_modules())
        if self._position is not None:
            ranks = checkpoint[OURS]["ranks"] if OURS in checkpoint else [{}]
            self._position.load_state_dicts([rank.get("position") for rank in ranks])

    def _is_interrupted(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.interrupted

    def _parameters_to_save(self) -> list[nn.Parameter]:
        return list(self._plain_module().parameters())

    def _plain_module(self) -> nn.Module:
        assert self.lightning_module is not None
        return unwrap(self.lightning_module)

    def _wrapped_modules(self) -> dict[str, nn.Module]:
        return {} if self.model is None else {"state_dict": self.model}

    def _replace(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        """Until teardown, and for this one object."""
        assert self._hooks is not None
        if name in vars(owner):
            self._hooks.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._hooks.callback(vars(owner).pop, name, None)
        setattr(owner, name, method)

    def _link(self, trainer: "Trainer", filepath: str, linkpath: str) -> None:
        """Lightning deletes the old link first, and would point the new one at a save that is still under way."""
        if self.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
            saving.after_saves(partial(saving.link, linkpath, filepath), self._saves_in_background(), linkpath)
        self._remove_what_waited()
        self.barrier()

    def _remove_what_waited(self) -> None:
        while self._removals_after_link:
            super().remove_checkpoint(self._removals_after_link.pop())


def _exists_or_will(file_exists: Callable[[Path, "Trainer"], bool], filepath: Path, trainer: "Trainer") -> bool:
    """Without this, ModelCheckpoint would give a new checkpoint the name of one that is being written."""
    will_exist = trainer.strategy.reduce_boolean_decision(saving.is_being_saved(filepath), all=False)
    return will_exist or file_exists(filepath, trainer)
