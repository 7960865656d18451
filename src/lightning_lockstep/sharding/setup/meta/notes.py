"""Ends the recording of a model, and notes what is known of its meta tensors before sharding changes them."""

import weakref
from typing import NamedTuple

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import has_sharded_parameters, is_sharded
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.sharding.setup.meta.building import recorder_of, stop_watching
from lightning_lockstep.sharding.setup.meta.file_reads import involves_file
from lightning_lockstep.sharding.setup.meta.history import Contents, Heir, MetaView, history_of, next_number
from lightning_lockstep.sharding.setup.meta.leftovers import make_real
from lightning_lockstep.sharding.setup.pretrained import update_noted_sources
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import search

# On a layer: a note for each of its meta tensors, by the tensor's name in the layer.
_NOTES = "_lockstep_meta_notes"
_DEEPEST_ATTRIBUTE = 4


class MetaNote(NamedTuple):
    """What was known of a meta tensor before it was sharded."""

    view: MetaView | None  # None if nothing was recorded
    is_shard: bool  # the user had sharded it, and `view` is this rank's part
    write_count: int

    @property
    def contents(self) -> Contents:
        return Contents.UNRECORDED if self.view is None else self.view.history.contents

    @property
    def involves_file(self) -> bool:
        return self.view is not None and involves_file(self.view.history)


def note_meta_tensors(root: nn.Module) -> None:
    """Note each meta tensor on its layer, which keeps the note if a wrapper changes the names. A first note stays."""
    tensors = [local_tensor(tensor) for tensor in (*root.parameters(), *root.buffers())]
    recorders = dict.fromkeys(filter(None, map(recorder_of, tensors)))
    for layer in root.modules():
        _run_assigned_reset(layer)
    for recorder in recorders:
        recorder.take_back_unused_draws()

    has_record = bool(recorders)
    for path, layer in root.named_modules():
        for name, tensor in named_tensors(layer, recurse=False).items():
            local = local_tensor(tensor)
            stop_watching(local)
            full_name = f"{path}.{name}".removeprefix(".")
            history = history_of(local)
            if history is not None and history.memory is not None:  # a view of it has got its values already
                make_real(local, full_name)
            elif history is not None:
                has_record = True
                history.heir = Heir(full_name, weakref.ref(tensor), MetaView.of(local))
            if tensor.is_meta:
                vars(layer).setdefault(_NOTES, {}).setdefault(name, _note(layer, tensor))
    update_noted_sources(root)
    if has_record:
        for path, layer in root.named_modules():
            _fill_attributes(path or type(root).__name__, layer)
    for recorder in recorders:
        recorder.set_up_at = next_number()


def take_notes(root: nn.Module) -> dict[str, MetaNote]:
    """Remove the notes from the layers, and return them by the tensors' present names."""
    return {
        f"{path}.{name}".removeprefix("."): note
        for path, layer in root.named_modules()
        for name, note in vars(layer).pop(_NOTES, {}).items()
    }


def _note(layer: nn.Module, tensor: Tensor) -> MetaNote:
    local = local_tensor(tensor)
    # An assigned `reset_parameters` cannot be recorded on shards, so it runs with the other initialisers.
    is_left_to_reset = is_sharded(tensor) and "reset_parameters" in vars(layer)
    view = None if is_left_to_reset or history_of(local) is None else MetaView.of(local)
    return MetaNote(view, is_sharded(tensor), torch_compat.write_count(tensor))


def _run_assigned_reset(layer: nn.Module) -> None:
    """Record a `reset_parameters` that was assigned to this one layer, as programs do for FSDP1 to call."""
    if "reset_parameters" not in vars(layer) or has_sharded_parameters(layer):
        return
    recorder = next(filter(None, map(recorder_of, (*layer.parameters(), *layer.buffers()))), None)
    if recorder is not None:
        recorder.run_unless_it_ran(vars(layer)["reset_parameters"])


def _fill_attributes(path: str, layer: nn.Module) -> None:
    """Give values to the layer's tensors that are neither parameters nor buffers. Each rank computes its own."""
    for name, value in vars(layer).items():
        for tensor in search(value, Tensor, _DEEPEST_ATTRIBUTE, in_attributes=True):
            if isinstance(tensor, nn.Parameter):  # perhaps another model's
                continue
            with torch_compat.without_subclass_hooks():
                history = history_of(tensor)
                # What a layer derives from its weights, as `weight_norm` does, it derives again in each forward pass.
                is_derived = tensor.grad_fn is not None
            if history is not None and history.heir is not None and not is_derived:
                continue  # see Note [Leftover tensors]
            stop_watching(tensor)
            if history is not None and not is_derived:
                make_real(tensor, f"{path}.{name}")
