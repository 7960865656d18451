"""Builds a model on the meta device, and keeps recording what is written to it until it is sharded.

Note [Watched tensors]
A program may go on initialising after its `with` block, where no mode of ours is active. So each recorded tensor then
gets a subclass whose functions run under the recorder. It has its own class again when its model is sharded.
"""

import contextlib
import copy
import functools
import gc
import multiprocessing.context
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.setup.meta.file_reads import FileRead, unchanged_source
from lightning_lockstep.sharding.setup.meta.functions import call_without_shortcuts
from lightning_lockstep.sharding.setup.meta.history import Contents, MetaView, history_of, is_recordable, values_of
from lightning_lockstep.sharding.setup.meta.leftovers import fill_if_left_over, refuse_lost
from lightning_lockstep.sharding.setup.meta.recorder import MetaRecorder
from lightning_lockstep.sharding.setup.tensor_sources import TensorSource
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
        living = gc.get_objects()
        _watch([each for each in living if issubclass(type(each), Tensor)], recorder)
        for layer in (each for each in living if issubclass(type(each), nn.Module)):
            _note_registered(torch_compat.own_buffers(layer))


def record_file_reads(path: Path, sources: Mapping[Tensor, Sequence[TensorSource]]) -> None:
    """Write into the meta tensors' histories that they are loaded. One without a record has one from now on."""
    torch_compat.require(torch_compat.Feature.RECORDING)
    recorder = MetaRecorder.current or next(filter(None, map(recorder_of, sources)), None)
    recorder = recorder or MetaRecorder(torch.device("cpu"))
    with torch_compat.without_function_hooks():
        for tensor in filter(can_be_watched, sources):
            FileRead(path, sources[tensor]).record(tensor, recorder.device)
            _note_registered([tensor])
            if MetaRecorder.current is None:
                _watch([tensor], recorder)


def can_be_watched(tensor: Tensor) -> bool:
    return (_is_plain(type(tensor)) or recorder_of(tensor) is not None) and is_recordable(tensor)


def _is_plain(cls: type[Tensor]) -> bool:
    return cls is Tensor or (issubclass(cls, nn.Parameter) and not torch_compat.has_own_functions(cls))


def _note_registered(tensors: list[Tensor]) -> None:
    with torch_compat.without_subclass_hooks():
        for history in filter(None, map(history_of, tensors)):
            history.is_registered = True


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
        if _is_plain(cls) and history_of(tensor) is not None:
            if issubclass(cls, nn.Parameter):
                _note_registered([tensor])
            if cls not in recorder.watched_classes:
                recorder.watched_classes[cls] = _watched_class(cls, recorder)
            tensor.__class__ = recorder.watched_classes[cls]


def _watched_class(own_class: type[Tensor], recorder: MetaRecorder) -> type[Tensor]:
    def call(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.without_subclass_hooks():
            watched = [each for each in leaves_of_type((args, kwargs), Tensor) if recorder_of(each) is not None]
            _note_registered([each for each in watched if isinstance(each, nn.Parameter)])
            is_property = getattr(function, "__name__", "") == "__get__"
            for tensor in watched:
                settle(tensor, needs_values=not is_property)
            with recorder.recording():
                result = call_without_shortcuts(function, args, kwargs or {})
            _watch(leaves_of_type(result, Tensor), recorder)
            for tensor in watched:
                if not tensor.is_meta:
                    stop_watching(tensor)
        return result

    def deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        settle(tensor)
        with _in_own_class(tensor), recorder.recording():
            copied = copy.deepcopy(tensor, memo)
        _watch([copied], recorder)
        return copied

    def reduce(tensor: Tensor, protocol: int) -> Any:
        settle(tensor)
        with _in_own_class(tensor):
            return _reduce_with_values(tensor, protocol)

    members = {"__torch_function__": classmethod(call), "__deepcopy__": deep_copy, "__reduce_ex__": reduce}
    return type(own_class.__name__, (own_class,), members | {_RECORDER: recorder, _OWN_CLASS: own_class})


def settle(tensor: Tensor, needs_values: bool = False) -> None:
    """Give a watched tensor its values if they are due. See Note [Leftover tensors]."""
    recorder = recorder_of(tensor)
    if recorder is not None:
        with torch_compat.without_subclass_hooks():
            fill_if_left_over(tensor, recorder.set_up_at, needs_values)


def _reduce_with_values(tensor: Tensor, protocol: int) -> Any:
    """A record does not go into a pickle, so the values do."""
    history = history_of(tensor)
    if history is None or history.contents in (Contents.EMPTY, Contents.UNRECORDED):
        return tensor.__reduce_ex__(protocol)
    if history.contents is Contents.LOST:
        refuse_lost([f"a pickled tensor of shape {tuple(tensor.shape)}"])
    view = MetaView.of(tensor)
    is_spawning = multiprocessing.context.get_spawning_popen() is not None
    source = unchanged_source(view) if is_spawning else None
    if source is not None:  # the new rank reads its own rows
        return _loaded_again, (source, *tensor.__reduce_ex__(protocol))
    with Patches() as patches, torch_compat.without_function_hooks():
        real = values_of(view).clone().requires_grad_(tensor.requires_grad)
        torch_compat.swap_contents(tensor, real)
        if not is_spawning:  # the ranks get this memory shared, so it must outlast the pickling
            patches.callback(torch_compat.swap_contents, tensor, real)
        return tensor.__reduce_ex__(protocol)


def _loaded_again(source: TensorSource, rebuild: Callable[..., Tensor], args: tuple[Any, ...]) -> Tensor:
    tensor = rebuild(*args)
    record_file_reads(next(source.origins()).file, {tensor: [source]})
    return tensor


@contextlib.contextmanager
def _in_own_class(tensor: Tensor) -> Iterator[None]:
    recorder = recorder_of(tensor)
    assert recorder is not None
    stop_watching(tensor)
    try:
        yield
    finally:
        _watch([tensor], recorder)
