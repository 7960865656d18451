"""Streams safetensors files into a model, each rank reading only its own rows."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from lightning_lockstep.layout import own_part
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.sharding.setup.options import check_switches
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)

# On a layer on the meta device: the source of each of its tensors, by the tensor's name in the layer.
_NOTED_SOURCES = "_lockstep_pretrained"


class TensorSource(NamedTuple):
    """Where a tensor's values are: a file, and the tensor's name in it."""

    file: Path
    key: str


class _SavedTensor(NamedTuple):
    """What a file's header says of one tensor."""

    file: Path
    shape: tuple[int, ...]
    dtype: str


def load_pretrained(module: nn.Module, source: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Fill `module` from a safetensors file, or from a Hugging Face model folder.

    A module on the meta device only notes the source, and is filled when it is sharded. Call this before PEFT or
    anything else renames the module's tensors. With `strict`, it is an error that parameters are missing from a file
    that has tensors to spare, which suggests other names for the same weights.
    """
    check_switches({"strict": strict})
    tensors = named_tensors(module)
    saved = _read_headers(source)
    sources = _match_names(module, tensors, saved)
    spare = sorted(saved.keys() - {each.key for each in sources.values()})
    for name, (file, key) in sources.items():
        _refuse_quantised(key, saved[key], spare)
        shape = tuple(tensors[name].shape)
        if shape != saved[key].shape:
            raise ValueError(f"{name} has the shape {shape}, but {key} in {file} has {saved[key].shape}.")
    if not sources:
        raise ValueError(
            f"{source} holds no tensor of this {type(module).__name__}: it has keys like {min(saved, default='')!r}, "
            f"and the module has {min(tensors, default='')!r}. Pass the module that was saved."
        )
    found = {id(tensors[name]) for name in sources}
    absent = [name for name, parameter in module.named_parameters() if id(parameter) not in found]
    if strict and absent and spare:
        raise ValueError(
            f"{source} lacks {absent[0]} ({len(absent)} parameters in all), and has {spare[0]}, which the module "
            "lacks. If those are new, as a task's head is, pass strict=False. If transformers renames them as it "
            "loads, build the model with from_pretrained on rank 0, and on the meta device on the other ranks."
        )
    if absent and _speaks_for_all():
        log.warning(f"Not in {source}, and so left to their initialisers: {', '.join(absent)}.")
    read_sources(module, {name: each for name, each in sources.items() if not tensors[name].is_meta})
    _note_sources(module, {name: each for name, each in sources.items() if tensors[name].is_meta})


def take_noted_sources(root: nn.Module) -> dict[str, TensorSource]:
    """Remove the notes that `load_pretrained` left on the layers, and return them by the tensors' present names."""
    return {
        f"{path}.{attribute}".removeprefix("."): source
        for path, layer in root.named_modules()
        for attribute, source in vars(layer).pop(_NOTED_SOURCES, {}).items()
    }


def read_sources(root: nn.Module, sources: Mapping[str, TensorSource]) -> None:
    """Fill this rank's part of each named tensor from its file."""
    tensors = named_tensors(root)
    for name, (file, key) in sources.items():
        # Mapped anew for each tensor, so that the pages read do not stay resident.
        with _open(file) as reader:
            target = tensors[name]
            local_tensor(target).data.copy_(own_part(target, reader.get_tensor(key)))


def _note_sources(root: nn.Module, sources: Mapping[str, TensorSource]) -> None:
    """Note each source on its tensor's layer, which keeps its tensors when a wrapper changes their names."""
    for name, source in sources.items():
        owner, _, attribute = name.rpartition(".")
        vars(root.get_submodule(owner)).setdefault(_NOTED_SOURCES, {})[attribute] = source


def _match_names(module: nn.Module, names: Iterable[str], saved: Mapping[str, _SavedTensor]) -> dict[str, TensorSource]:
    """Find the source of each of the module's tensors that the files have."""
    # Hugging Face stores a model with or without its head, and prefixes the keys only with it.
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    sources = {}
    for name in names:
        key = next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in saved), None)
        if key is not None:
            sources[name] = TensorSource(saved[key].file, key)
    return sources


def _speaks_for_all() -> bool:
    """Like `ParallelContext.speaks_for_all`. There may be no context yet, and a lone caller must not start one."""
    return not dist.is_initialized() or dist.get_rank() == 0


def _refuse_quantised(key: str, saved: _SavedTensor, spare: list[str]) -> None:
    """Refuse values of 8 bits or fewer whose scales lie unused beside them. They mean nothing without those."""
    if saved.dtype.startswith(("F8", "F6", "F4", "I8", "U8")):
        layer = key[: key.rfind(".") + 1]
        scale = next((other for other in spare if other.startswith(layer)), None)
        if scale:
            raise ValueError(
                f"{key} in {saved.file} is quantised to {saved.dtype}, and the module has no place for {scale}. Use "
                "weights that are not quantised, or load these with from_pretrained, which applies their scales."
            )


def _files_in(folder: Path) -> list[Path]:
    """List a model folder's weight files.

    It looks in Transformers' order: the file that the configuration names, the single file, and only then an index.
    """
    config = folder / "config.json"
    named = json.loads(config.read_bytes()).get("transformers_weights") if config.is_file() else None
    usual = (folder / name for name in ("model.safetensors", "model.safetensors.index.json"))
    first = folder / named if named else next(filter(Path.is_file, usual), None)
    if first is None:
        return sorted(folder.glob("*.safetensors"))
    if first.suffix == ".json":
        return sorted({folder / name for name in json.loads(first.read_bytes())["weight_map"].values()})
    return [first]


def _read_headers(source: str | os.PathLike[str]) -> dict[str, _SavedTensor]:
    """Describe each tensor in a file, or in a folder's files, by its key."""
    path = Path(source).expanduser().absolute()
    files = [path] if path.is_file() else _files_in(path)
    if not files:
        raise FileNotFoundError(
            f"There is no safetensors file at {path}. Pass a local file or folder; for a model on a hub, pass the "
            "folder that huggingface_hub.snapshot_download returns."
        )
    saved = {}
    for file in files:
        with _open(file) as reader:
            for key in reader.keys():  # noqa: SIM118
                header = reader.get_slice(key)
                saved[key] = _SavedTensor(file, tuple(header.get_shape()), header.get_dtype())
    return saved


def _open(file: Path) -> Any:
    try:
        from safetensors import safe_open
    except ImportError as error:
        raise ImportError("load_pretrained needs safetensors: pip install safetensors") from error
    return safe_open(file, "pt")
