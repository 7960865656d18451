"""Builds a model on the meta device, and keeps recording what is written to it until it is sharded.

Note [Watched tensors]
A program may go on initialising after its `with` block, where no mode of ours is active. So each recorded tensor then
gets a subclass whose functions run under the recorder. It has its own class again when its model is sharded.
"""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.setup.meta.history import history_of
from lightning_lockstep.sharding.setup.meta.recorder import MetaRecorder, call_without_shortcuts
from lightning_lockstep.trees import leaves_of_type

# On a watched tensor's class: its recorder, and the class that it had.
_RECORDER = "_lockstep_recorder"
_OWN_CLASS = "_lockstep_own_class"


@contextlib.contextmanager
def building_on_meta(device: torch.device) -> Iterator[None]:
    """Inside, new tensors take no memory. Sharding gives them the values that they would have on `device`."""
    torch_compat.require(torch_compat.Feature.RECORDING)
    recorder = MetaRecorder(device)
    with Patches() as patches, torch.device("meta"), recorder.recording():
        hook = nn.modules.module.register_module_module_registration_hook(functools.partial(_note_parent, patches))
        patches.callback(hook.remove)
        yield
    if MetaRecorder.current is None:  # or an outer block goes on
        recorder.end_building()
        # Nothing else tells which objects hold the new storages: `nn.Parameter` makes one that no mode sees.
        _watch([each for each in gc.get_objects() if issubclass(type(each), Tensor)], recorder)


def _note_parent(patches: Patches, parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Let a Transformers model initialise itself, which it skips on the meta device."""

    def init_weights(stock: Callable[[], None]) -> None:
        parent.initialize_weights()  # type: ignore[operator]
        stock()

    if is_of_transformers(type(parent)) and "init_weights" not in vars(parent):
        patches.wrap(parent, "init_weights", init_weights)


def is_of_transformers(cls: type) -> bool:
    return hasattr(cls, "initialize_weights") and hasattr(cls, "post_init")


def recorder_of(tensor: Tensor) -> MetaRecorder | None:
    """None unless the tensor is watched."""
    recorder: MetaRecorder | None = getattr(type(tensor), _RECORDER, None)
    return recorder


def stop_watching(tensor: Tensor) -> None:
    if recorder_of(tensor) is not None:
        is_parameter = vars(tensor).pop(torch_compat.PARAMETER_MARK, False)
        tensor.__class__ = nn.Parameter if is_parameter else getattr(type(tensor), _OWN_CLASS)


def _watch(tensors: list[Tensor], recorder: MetaRecorder) -> None:
    """See Note [Watched tensors]."""
    for tensor in tensors:
        cls = type(tensor)
        is_plain = cls is Tensor or (issubclass(cls, nn.Parameter) and not torch_compat.has_own_functions(cls))
        if is_plain and history_of(tensor) is not None:
            if cls not in recorder.watched_classes:
                recorder.watched_classes[cls] = _watched_class(cls, recorder)
            tensor.__class__ = recorder.watched_classes[cls]


def _watched_class(own_class: type[Tensor], recorder: MetaRecorder) -> type[Tensor]:
    def call(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.without_subclass_hooks():
            with recorder.recording():
                result = call_without_shortcuts(function, args, kwargs or {})
            _watch(leaves_of_type(result, Tensor), recorder)
        return result

    def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        with _in_own_class(tensor), recorder.recording():
            copied = copy.deepcopy(tensor, memo)
        _watch([copied], recorder)
        return copied

    def reduce(tensor: Tensor, protocol: int) -> Any:
        with _in_own_class(tensor):
            return tensor.__reduce_ex__(protocol)

    members = {"__torch_function__": classmethod(call), "__deepcopy__": deep_copy, "__reduce_ex__": reduce}
    return type(own_class.__name__, (own_class,), members | {_RECORDER: recorder, _OWN_CLASS: own_class})


@contextlib.contextmanager
def _in_own_class(tensor: Tensor) -> Iterator[None]:
    recorder = recorder_of(tensor)
    assert recorder is not None
    stop_watching(tensor)
    try:
        yield
    finally:
        _watch([tensor], recorder)
