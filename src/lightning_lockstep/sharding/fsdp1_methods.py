"""The methods of FSDP1's wrapper class that programs call, made to work on our models."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.sharding.clipping import clip_grad_norm_
from lightning_lockstep.sharding.model import sharded_models
from lightning_lockstep.sharding.plain import add_method
from lightning_lockstep.sharding.tensors.whole import gather_whole


def add_fsdp1_methods(root: nn.Module) -> None:
    """Give a sharded root those that programs call on their model, unless it has something of that name."""
    methods: dict[str, Callable[..., object]] = {
        "clip_grad_norm_": _clip_grad_norm,
        "no_sync": _no_sync,
        "summon_full_params": _summon_full_params,
    }
    for name, function in methods.items():
        if name not in dir(root):  # `hasattr` would find that of an inner model, through a wrapper like PEFT's
            add_method(root, name, function)


@contextlib.contextmanager
def state_dict_type(
    original: Callable[..., AbstractContextManager[None]],
    module: nn.Module,
    state_dict_type: StateDictType,
    state_dict_config: Any = None,
    optim_state_dict_config: Any = None,
) -> Iterator[None]:
    """Stand in for FSDP1's context. For a full state dict, every rank calls `state_dict()`. The others have shards."""
    models = sharded_models(module)
    with contextlib.ExitStack() as stack:
        if not models:
            stack.enter_context(original(module, state_dict_type, state_dict_config, optim_state_dict_config))
        elif state_dict_type is StateDictType.FULL_STATE_DICT:
            for model in models:
                hook = functools.partial(_make_full, model.context, state_dict_config or FullStateDictConfig())
                stack.enter_context(model.root.register_state_dict_post_hook(hook))
        yield


def _make_full(
    context: ParallelContext, config: FullStateDictConfig, _: nn.Module, state: dict[str, Any], prefix: str, __: object
) -> None:
    context.control.sync("gathering a full state dict")
    keeps = not config.rank0_only or context.dims.model.rank == 0
    for name in [name for name in state if name.startswith(prefix)]:
        value = state[name]
        if is_sharded(value):
            value = gather_whole(value)
        if keeps:
            state[name] = value.cpu() if config.offload_to_cpu and isinstance(value, Tensor) else value
        else:
            del state[name]


def _clip_grad_norm(root: nn.Module, max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Clip the gradients of all of `root`, and return their total norm from before. Every rank calls it."""
    models = sharded_models(root)
    for model in models:
        if model.unsynced_parameters():
            model.sync_gradients()
    return clip_grad_norm_(models[0].context, root.parameters(), max_norm, norm_type)


@contextlib.contextmanager
def _no_sync(root: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for model in sharded_models(root):
            stack.enter_context(model.no_sync())
        yield


def _summon_full_params(_: nn.Module, /, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """FSDP1's is a static method, which gets the module as its first argument."""
    return FullyShardedDataParallel.summon_full_params(*args, **kwargs)
