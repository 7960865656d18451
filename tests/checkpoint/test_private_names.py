"""One contract for each private name of torch and Lightning that checkpoints use."""

import inspect

import lightning as L
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_lockstep import torch_compat
from lightning_lockstep.strategies.trainer.fit_loop import FitLoop
from tests.support.training import QUIET


def test_storage_info():
    info = torch_compat.StorageInfo("file", 1, 2)
    assert (info.relative_path, info.offset, info.length, info.transform_descriptors) == ("file", 1, 2, None)


def test_wrapped_module_names():
    wrappers = torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU())
    assert (
        tuple(name for wrapper in wrappers for name, _ in wrapper.named_children()) == torch_compat.WRAPPED_MODULE_NAMES
    )


@pytest.mark.parametrize(
    ("dtype", "kind", "size"), [(torch.float64, torch.DoubleStorage, 8), (torch.uint16, torch.UntypedStorage, 1)]
)
def test_describe_storage(dtype, kind, size):
    tensor = torch.zeros(3, dtype=dtype)
    found_kind, found_size, storage = torch_compat.describe_storage(tensor.__reduce_ex__(2)[1][0])
    assert (found_kind, found_size, storage.data_ptr()) == (kind, size, tensor.data_ptr())


def test_module_versions():
    target = nn.Module().state_dict()
    torch_compat.copy_module_versions(nn.BatchNorm1d(1).state_dict(), target, lambda name: f"new{name}")
    assert target._metadata == {"new": {"version": 2}}


@pytest.mark.parametrize("lightning", [L.pytorch, pytorch_lightning])
def test_lightnings_names(lightning):
    link = lightning.callbacks.ModelCheckpoint._link_checkpoint
    assert list(inspect.signature(link).parameters) == ["trainer", "filepath", "linkpath"]
    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    fit = trainer.fit_loop
    source = inspect.getsource(fit.setup_data)
    assert source.index("self._load_combined_loader_states()") < source.index("iter(self._data_fetcher)")
    # Assigning to a name that has moved would do nothing, in silence.
    assert {
        "_combined_loader",
        "_combined_loader_states_to_load",
        "_data_fetcher",
        "_last_train_dl_reload_epoch",
    } <= vars(fit).keys()
    assert fit.epoch_loop._skip_next_val is False and callable(fit.epoch_loop._should_accumulate)
    assert trainer._logger_connector._callback_metrics is trainer.callback_metrics
    assert lightning.utilities.CombinedLoader([range(1)])._iterator is None
    assert fit.epoch_loop.val_loop._combined_loader is None and lightning.LightningModule()._current_fx_name is None
    assert torch.utils.data.DataLoader([])._iterator is None
    fit.epoch_loop._results.log("training_step", "loss", torch.ones(()), on_step=True, on_epoch=True, batch_size=1)
    assert FitLoop(trainer).unfinished_metrics() == ["loss_epoch"]
    fit._restart_stage, fit._resuming_from_checkpoint = "restarted_mid_epoch", True
    assert fit.restarted_mid_epoch and fit.is_resuming
    fit.on_iteration_done()
    assert not (fit.restarted_mid_epoch or fit.is_resuming)
