"""Values for a model that was built on the meta device, without any rank holding all of it.

Note [Unwritten tensors]
New storage starts as NaN (or, for integers, with its write count noted), so that whatever no file, no record and no
initialiser has filled is an error and not garbage.
"""

from collections.abc import Callable, Collection, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import TensorLayout, is_sharded, own_part
from lightning_lockstep.replication.state import broadcast_tensors
from lightning_lockstep.sharding.setup.meta.history import Contents, values_of
from lightning_lockstep.sharding.setup.meta.initialisers import Initialisers
from lightning_lockstep.sharding.setup.meta.notes import MetaNote, refuse_lost, take_notes
from lightning_lockstep.sharding.setup.pretrained import read_sources, take_noted_sources
from lightning_lockstep.sharding.setup.replacements import named_tensors
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor

_ParamInitFn = Callable[[nn.Module], None]


def initialise(
    root: nn.Module, context: ParallelContext, names: Collection[str], param_init_fn: _ParamInitFn | None
) -> None:
    """Fill the freshly allocated tensors in `names`: from files, from the record, or by the model's initialisers.

    All other tensors keep their values. Every rank calls it.
    """
    notes = take_notes(root)
    if not names:
        return
    sources = context.control.together("finding pretrained weights", lambda: take_noted_sources(root))
    tensors = named_tensors(root)
    from_file = {id(tensors[name]) for name in sources}
    missing = {name: tensor for name, tensor in tensors.items() if name in names and id(tensor) not in from_file}
    if missing:
        _fill(root, context, missing, notes, param_init_fn)
    context.control.together("reading pretrained weights", lambda: read_sources(root, sources))


def _fill(
    root: nn.Module,
    context: ParallelContext,
    missing: dict[str, Tensor],
    notes: Mapping[str, MetaNote],
    param_init_fn: _ParamInitFn | None,
) -> None:
    mine = {name: notes[name].contents for name in missing if name in notes}
    contents = context.control.broadcast("comparing what was recorded on the meta device", mine)
    if param_init_fn is None:
        refuse_lost([name for name, kind in contents.items() if kind is Contents.LOST])
    # A tied tensor appears once.
    known = {id(missing[name]): name for name, kind in contents.items() if kind is Contents.KNOWN}
    for name in known.values():
        _replay(context, name, missing[name], notes[name])
    unknown = {name: tensor for name, tensor in missing.items() if id(tensor) not in known}
    if param_init_fn is not None:
        _run_initialisers(root, context, missing, {}, param_init_fn, must_write=unknown)
    elif unknown:
        unrecorded = [name for name in unknown if name in notes and notes[name].view is None]
        meta_writes = {name: notes[name].write_count for name in unrecorded}
        meta_writes = context.control.broadcast("comparing the writes on the meta device", meta_writes)
        _run_initialisers(root, context, unknown, meta_writes, None, must_write=unknown)


def _replay(context: ParallelContext, name: str, tensor: Tensor, note: MetaNote) -> None:
    """Give a tensor the values of its record. The first rank's count, as seeds may differ."""
    ranks = context.dims.model

    def compute() -> Tensor:
        if ranks.rank != 0 and not note.is_shard:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=context.device)
        assert note.view is not None
        return values_of(note.view).to(context.device, tensor.dtype).resolve_conj().contiguous()

    values = context.control.together(f"initialising {name}", compute)
    if note.is_shard:
        local_tensor(tensor).data.copy_(values)
        if TensorLayout.of(tensor).parts == ranks.size:
            return
        values = gather_whole(tensor).detach().to(context.device)
    broadcast_tensors([values], context.group(ranks))
    local_tensor(tensor).data.copy_(own_part(tensor, values))


def _run_initialisers(
    root: nn.Module,
    context: ParallelContext,
    missing: dict[str, Tensor],
    meta_writes: Mapping[str, int],
    param_init_fn: _ParamInitFn | None,
    must_write: Collection[str],
) -> None:
    """Initialise the `missing` tensors, and undo what that writes to others."""
    tensors = named_tensors(root)
    kept = {name: local_tensor(tensor).detach().clone() for name, tensor in tensors.items() if name not in missing}
    counts = {name: torch_compat.write_count(missing[name]) for name in must_write}
    initialisers = Initialisers(root, missing)
    overwritten = []
    if param_init_fn is None:
        overwritten = initialisers.run_the_models_own(meta_writes, context.speaks_for_all)
    else:
        initialisers.run_given(param_init_fn)
    tensors = named_tensors(root)  # an initialiser may have assigned new ones
    for name, values in kept.items():
        local_tensor(tensors[name]).data.copy_(values)
    unwritten = [name for name in must_write if _is_unwritten(tensors[name], missing[name], counts[name])]
    everyones = context.control.sync("initialising a model", unwritten)
    _refuse_unwritten(list(dict.fromkeys(chain(*everyones))))
    _refuse_overwritten(overwritten)
    for name in missing:
        if not is_sharded(tensors[name]):
            broadcast_tensors([tensors[name]], context.group(context.dims.model, tensors[name].device))


def _is_unwritten(tensor: Tensor, allocated: Tensor, write_count: int) -> bool:
    if tensor.is_floating_point():
        return bool(local_tensor(tensor).isnan().any())
    return tensor is allocated and torch_compat.write_count(tensor) == write_count and tensor.numel() > 0


def _refuse_unwritten(lost: list[str]) -> None:
    if lost:
        others = " and others" if len(lost) > 5 else ""
        raise RuntimeError(
            f"Nothing gives values to {', '.join(lost[:5])}{others}, built on the meta "
            "device. Set them under init_module(empty_init=True) or in their module's reset_parameters(), pass "
            "param_init_fn, call lockstep.load_pretrained, or create them on CPU."
        )


def _refuse_overwritten(names: list[str]) -> None:
    if names:
        raise RuntimeError(
            f"The program wrote to {names[0]} on the meta device, where the values are lost, and no initialiser "
            "repeats that. Build the model under init_module(empty_init=True), which records such writes, or pass "
            "param_init_fn to set the values."
        )
