"""Streams saved weights into a model, each rank reading only its own rows."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import Box, TensorLayout, is_sharded
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.sharding.setup.meta.building import can_be_watched, record_file_reads
from lightning_lockstep.sharding.setup.meta.file_reads import involves_file, is_cut_from, unchanged_source
from lightning_lockstep.sharding.setup.meta.history import MetaView, history_of
from lightning_lockstep.sharding.setup.options import check_switches
from lightning_lockstep.sharding.setup.tensor_sources import TensorSource
from lightning_lockstep.sharding.setup.transformers_models import (
    convert_keys,
    extra_files,
    finish_tying,
    followers,
    is_known_spare,
    transformers_models,
)
from lightning_lockstep.sharding.setup.weight_files import SavedTensor, list_tensors, read_config
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)

# On a layer on the meta device: the source of each of its tensors, by the tensor's name in the layer.
_NOTED_SOURCES = "_lockstep_pretrained"
# So many values at each end of two saved tensors tell whether they are copies of one tied weight.
_SAMPLE = 2**18


def load_pretrained(
    module: nn.Module, source: str | os.PathLike[str], *, strict: bool = True, ignore_mismatched_sizes: bool = False
) -> None:
    """Fill `module` from a Hugging Face model folder, a weight file, or an index of such files.

    A model of Transformers gets its weights renamed, joined and split as `from_pretrained` does it. A module on the
    meta device only notes the source, and is filled when it is sharded. Call this before PEFT or anything else renames
    the module's tensors.

    Once the ranks are connected, a module on the meta device needs the files only on rank 0.

    Args:
        strict: Make it an error that parameters are missing from a file that has tensors to spare, which suggests
            other names for the same weights.
        ignore_mismatched_sizes: Leave a tensor that was saved with another shape to its initialiser.
    """
    check_switches({"strict": strict, "ignore_mismatched_sizes": ignore_mismatched_sizes})
    module = torch_compat.uncompiled(module)
    path = Path(source).expanduser().absolute()
    for _, model in transformers_models(module):
        finish_tying(model)
    with torch.device("cpu"):  # the caller may be inside `torch.device("meta")`
        try:
            saved = list_tensors(path, extra_files(module))
        except FileNotFoundError:
            if _speaks_for_all() or _has_real_state(module):
                raise
            log.warning(f"Rank {dist.get_rank()} lacks the files in {path}, and so waits for rank 0's weights.")
            record_file_reads(path, {tensor: [] for tensor in _saved_tensors(module)})
            return
        sources = _find_sources(module, saved)
        _check_sources(module, path, saved, sources, strict)
        sources = _of_right_shape(module, path, sources, ignore_mismatched_sizes)
        _untie_what_differs(module, sources)
    tensors = named_tensors(module)
    sources = _with_tied_names(tensors, sources)
    read_sources(module, {name: each for name, each in sources.items() if not tensors[name].is_meta})
    later = {name: each for name, each in sources.items() if tensors[name].is_meta}
    _note_sources(module, later)
    if later:
        groups = _group_tied(tensors, later)
        record_file_reads(path, {tensors[names[0]]: [later[name] for name in names] for names in groups})


def update_noted_sources(root: nn.Module) -> None:
    """Leave a source noted for just the tensors that have a file's values now. See Note [Files in histories]."""
    for name, tensor in named_tensors(root).items():
        owner, _, attribute = name.rpartition(".")
        layer = root.get_submodule(owner)
        noted = vars(layer).get(_NOTED_SOURCES, {}).pop(attribute, None)
        source = _present_source(name, tensor, noted) if tensor.is_meta else None
        if source is not None:
            _note_sources(layer, {attribute: source})


def _present_source(name: str, tensor: Tensor, noted: TensorSource | None) -> TensorSource | None:
    history = history_of(local_tensor(tensor))
    if history is None:
        if noted is not None and noted.shape == tensor.shape and can_be_watched(tensor):
            raise ValueError(
                f"{name} was replaced after load_pretrained, by a tensor on the meta device that has no values. Make "
                "the new one under init_module(empty_init=True), or on CPU."
            )
        return noted
    if is_sharded(tensor):
        is_loaded_as_shard = not involves_file(history)
        return noted if noted is not None and (is_loaded_as_shard or is_cut_from(history, noted)) else None
    return unchanged_source(MetaView.of(tensor), noted)


def take_noted_sources(root: nn.Module) -> dict[str, TensorSource]:
    """Remove the notes that `load_pretrained` left on the layers, and return them by the tensors' present names."""
    return {
        f"{path}.{attribute}".removeprefix("."): source
        for path, layer in root.named_modules()
        for attribute, source in vars(layer).pop(_NOTED_SOURCES, {}).items()
    }


def read_sources(root: nn.Module, sources: Mapping[str, TensorSource]) -> None:
    """Fill this rank's part of each named tensor from its source."""
    tensors = named_tensors(root)
    for first, *tied in _group_tied(tensors, sources):
        target = tensors[first]
        for name in (first, *tied):
            if sources[name].shape != target.shape:
                raise ValueError(
                    f"{_describe_shapes(name, target, sources[name])} It was resized on the meta device, after "
                    "load_pretrained. Keep the saved sizes, or resize a model that is built with from_pretrained."
                )
        box = TensorLayout.of(target).box
        if not box.numel:
            continue
        with torch.device("cpu"), torch.no_grad():
            values = sources[first].read(box)
            for name in tied:
                if sources[name] != sources[first] and not _are_equal(values, sources[name].read(box)):
                    raise ValueError(
                        f"{first} and {name} are one tensor in the module, but their saved values differ. Build the "
                        "module without that tie: in Transformers, with tie_word_embeddings=False."
                    )
            local_tensor(target).detach().copy_(values)


def _has_real_state(module: nn.Module) -> bool:
    """Whether any of the tensors that a file would have is real, and so would not be filled when it is sharded."""
    return any(not tensor.is_meta for tensor in _saved_tensors(module))


def _saved_tensors(module: nn.Module) -> list[Tensor]:
    state = module.state_dict(keep_vars=True)
    return [tensor for name, tensor in named_tensors(module).items() if name in state]


def _note_sources(root: nn.Module, sources: Mapping[str, TensorSource]) -> None:
    """Note each source on its tensor's layer, which keeps its tensors when a wrapper changes their names."""
    for name, source in sources.items():
        owner, _, attribute = name.rpartition(".")
        vars(root.get_submodule(owner)).setdefault(_NOTED_SOURCES, {})[attribute] = source


def _find_sources(module: nn.Module, saved: Mapping[str, SavedTensor]) -> dict[str, TensorSource]:
    """Find the source of each of the module's tensors that the files have."""
    models = dict(transformers_models(module))
    tensors = named_tensors(module)
    sources: dict[str, TensorSource] = {
        name: saved[name] for name in tensors if name in saved and not name.startswith(tuple(models))
    }
    for prefix, model in models.items():
        own = {key.removeprefix(prefix): each for key, each in saved.items() if key.startswith(prefix)}
        sources |= {prefix + name: each for name, each in convert_keys(model, own).items()}
    return {name: sources[name] for name in tensors if name in sources}


def _check_sources(
    module: nn.Module, path: Path, saved: Mapping[str, SavedTensor], sources: Mapping[str, TensorSource], strict: bool
) -> None:
    """Refuse files that do not fit the module, and name the parameters that they lack."""
    tensors = named_tensors(module)
    if not sources:
        inner = [prefix.removesuffix(".") for prefix, _ in transformers_models(module) if prefix]
        hint = f", such as its {inner[0]}" if inner else ""
        raise ValueError(
            f"{path} holds no tensor of this {type(module).__name__}: it has keys like {min(saved, default='')!r}, "
            f"and the module has {min(tensors, default='')!r}. Pass the module that was saved{hint}."
        )
    used = {origin.key: origin for source in sources.values() for origin in source.origins()}
    spare = sorted(saved.keys() - used.keys())
    found = {id(tensors[name]) for name in sources}
    absent = [name for name, parameter in module.named_parameters() if id(parameter) not in found]

    _refuse_quantised(used.values(), spare)
    if absent and "quantization_config" in read_config(path):
        _refuse_packed([saved[key] for key in spare], absent[0])
    unknown = [key for key in spare if not is_known_spare(module, key)]
    if strict and absent and unknown:
        raise ValueError(
            f"{path} lacks {absent[0]} ({len(absent)} parameters in all), and has {unknown[0]}, which the module "
            "lacks. If those are new, as a task's head is, pass strict=False. Otherwise, build the module that was "
            "saved, and call load_pretrained before anything renames its weights."
        )
    if absent and _speaks_for_all():
        log.warning(f"Not in {path}, and so left to their initialisers: {', '.join(absent)}.")


def _of_right_shape(
    module: nn.Module, path: Path, sources: Mapping[str, TensorSource], ignores_others: bool
) -> dict[str, TensorSource]:
    """The sources that have their tensors' shapes. Any other is an error, unless it is to be ignored."""
    tensors = named_tensors(module)
    others = [name for name, source in sources.items() if source.shape != tensors[name].shape]
    if others and not ignores_others:
        raise ValueError(
            f"{_describe_shapes(others[0], tensors[others[0]], sources[others[0]])} Keep the saved sizes. If that "
            "tensor is new, as a task's head is, pass ignore_mismatched_sizes=True."
        )
    if others and _speaks_for_all():
        log.warning(f"Of another shape in {path}, and so left to their initialisers: {', '.join(others)}.")
    return {name: source for name, source in sources.items() if name not in others}


def _describe_shapes(name: str, tensor: Tensor, source: TensorSource) -> str:
    origin = next(source.origins())
    what = origin.key if origin is source else f"what is made of {origin.key}"
    return f"{name} has the shape {tuple(tensor.shape)}, but {what} in {origin.file} has {source.shape}."


def _speaks_for_all() -> bool:
    """Like `ParallelContext.speaks_for_all`. There may be no context yet, and a lone caller must not start one."""
    return not dist.is_initialized() or dist.get_rank() == 0


def _refuse_quantised(used: Iterable[SavedTensor], spare: list[str]) -> None:
    """Refuse values of 8 bits or fewer whose scales lie unused beside them. They mean nothing without those."""
    for saved in used:
        if saved.dtype.itemsize == 1 and saved.dtype != torch.bool:
            layer = saved.key[: saved.key.rfind(".") + 1]
            scale = next((other for other in spare if other.startswith(layer)), None)
            if scale:
                raise ValueError(
                    f"{saved.key} in {saved.file} is quantised to {saved.dtype}, and the module has no place for "
                    f"{scale}. Use weights that are not quantised, or load these with from_pretrained, which applies "
                    "their scales."
                )


def _refuse_packed(spare: list[SavedTensor], absent: str) -> None:
    """Refuse a quantised model whose weights are packed into integers, under names of their own."""
    for saved in spare:
        if saved.dtype in (torch.uint8, torch.int8, torch.int32):
            raise ValueError(
                f"{saved.file.parent} is quantised: it has {saved.key}, and lacks {absent}. Use weights that are not "
                "quantised, or load these with from_pretrained, which unpacks them."
            )


def _group_tied(tensors: Mapping[str, Tensor], names: Iterable[str]) -> list[list[str]]:
    """Group `names` by their tensor."""
    groups: defaultdict[int, list[str]] = defaultdict(list)
    for name in names:
        groups[id(tensors[name])].append(name)
    return list(groups.values())


def _with_tied_names(tensors: Mapping[str, Tensor], sources: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """Give a tied tensor a source under each of its names, since a layer may yet be replaced or copied."""
    by_tensor = {id(tensors[name]): source for name, source in sources.items()}
    return {name: by_tensor[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_tensor} | dict(sources)


def _untie_what_differs(module: nn.Module, sources: Mapping[str, TensorSource]) -> None:
    """Untie the weights that a model of Transformers ties and the files do not, as `from_pretrained` does.

    A sample decides, so that no rank reads them whole. `read_sources` compares the rest of those that stay tied.
    """
    tensors = named_tensors(module)
    for prefix, model in transformers_models(module):
        ties = followers(model)
        for follower, leader in list(ties.items()):
            name, other = prefix + follower, prefix + leader
            if name not in sources or other not in sources:
                continue
            tied = tensors[name]
            if tied is tensors[other] and not is_sharded(tied) and _differ_at_the_ends(sources[name], sources[other]):
                owner, _, attribute = name.rpartition(".")
                own = nn.Parameter(torch.empty_like(tied, device=tied.device), tied.requires_grad)
                setattr(module.get_submodule(owner), attribute, own)
                del ties[follower]


def _differ_at_the_ends(one: TensorSource, other: TensorSource) -> bool:
    if not one.shape or 0 in one.shape:
        return False
    rows, *rest = one.shape
    count = min(rows, math.ceil(_SAMPLE / math.prod(rest)))
    boxes = (Box((start, *(0 for _ in rest)), (count, *rest)) for start in (0, rows - count))
    return not all(_are_equal(one.read(box), other.read(box)) for box in boxes)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other.to(one.dtype))
