"""Streams safetensors files into a model, each rank reading only its own rows."""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_lockstep.layout import own_part
from lightning_lockstep.sharding.setup.replacements import named_tensors
from lightning_lockstep.torch_compat import local_tensor

log = logging.getLogger(__name__)

_ATTRIBUTE = "_lockstep_pretrained"

Stored = dict[str, tuple[Path, str]]


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


def load_pretrained(module: nn.Module, source: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Fill `module` from a safetensors file, or from a Hugging Face model folder.

    A module on the meta device only notes the source, and is filled when it is sharded. Call this before PEFT or
    anything else renames the module's tensors. With `strict`, it is an error that parameters are missing from a file
    that has tensors to spare, which suggests other names for the same weights.
    """
    tensors = named_tensors(module)
    keys = _keys_in(source)
    # Hugging Face stores a model with or without its head, and prefixes the keys only with it.
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    stored: Stored = {}
    for name in tensors:
        key = next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in keys), None)
        if key is not None:
            stored[name] = (keys[key].file, key)
    spare = sorted(keys.keys() - {key for _, key in stored.values()})
    for name, (file, key) in stored.items():
        _refuse_quantised(key, keys[key], spare)
        if (shape := tuple(tensors[name].shape)) != keys[key].shape:
            raise ValueError(f"{name} has the shape {shape}, but {key} in {file} has {keys[key].shape}.")
    if not stored:
        raise ValueError(
            f"{source} holds no tensor of this {type(module).__name__}: it has keys like {min(keys, default='')!r}, "
            f"and the module has {min(tensors, default='')!r}. Pass the module that was saved."
        )
    found = {id(tensors[name]) for name in stored}
    absent = [name for name, parameter in module.named_parameters() if id(parameter) not in found]
    if strict and absent and spare:
        raise ValueError(
            f"{source} lacks {absent[0]} ({len(absent)} parameters in all), and has {spare[0]}, which the module "
            "lacks. If those are new, as a task's head is, pass strict=False. If transformers renames them as it "
            "loads, build the model with from_pretrained on rank 0, and on the meta device on the other ranks."
        )
    if absent and not (dist.is_initialized() and dist.get_rank()):
        log.warning(f"Not in {source}, and so left to their initialisers: {', '.join(absent)}.")
    read_stored(module, {name: place for name, place in stored.items() if not tensors[name].is_meta})
    for name, place in stored.items():
        if tensors[name].is_meta:
            # Noted on the layer, which keeps its tensors when a wrapper changes their names.
            owner, _, attribute = name.rpartition(".")
            vars(module.get_submodule(owner)).setdefault(_ATTRIBUTE, {})[attribute] = place


def find_stored(root: nn.Module) -> Stored:
    """Take the notes that `load_pretrained` left."""
    return {
        f"{path}.{attribute}".removeprefix("."): place
        for path, layer in root.named_modules()
        for attribute, place in vars(layer).pop(_ATTRIBUTE, {}).items()
    }


def read_stored(root: nn.Module, stored: Stored) -> None:
    tensors = named_tensors(root)
    for name, (file, key) in stored.items():
        # Mapped anew for each tensor, so that the pages read do not stay resident.
        with _open(file) as reader:
            values, target = reader.get_tensor(key), tensors[name]
            local_tensor(target).data.copy_(own_part(target, values) if isinstance(target, DTensor) else values)


def _refuse_quantised(key: str, entry: _Entry, spare: list[str]) -> None:
    """Values of 8 bits or fewer mean nothing without the scales that lie beside them."""
    if entry.dtype.startswith(("F8", "F6", "F4", "I8", "U8")):
        layer = key[: key.rfind(".") + 1]
        if scale := next((other for other in spare if other.startswith(layer)), None):
            raise ValueError(
                f"{key} in {entry.file} is quantised to {entry.dtype}, and the module has no place for {scale}. Use "
                "weights that are not quantised, or load these with from_pretrained, which applies their scales."
            )


def _files_in(folder: Path) -> list[Path]:
    """In Transformers' order: the file that the configuration names, the single file, and only then an index."""
    config = folder / "config.json"
    named = json.loads(config.read_bytes()).get("transformers_weights") if config.is_file() else None
    usual = (folder / name for name in ("model.safetensors", "model.safetensors.index.json"))
    first = folder / named if named else next(filter(Path.is_file, usual), None)
    if first is None:
        return sorted(folder.glob("*.safetensors"))
    if first.suffix == ".json":
        return sorted({folder / name for name in json.loads(first.read_bytes())["weight_map"].values()})
    return [first]


def _keys_in(source: str | os.PathLike[str]) -> dict[str, _Entry]:
    path = Path(source).expanduser().absolute()
    files = [path] if path.is_file() else _files_in(path)
    if not files:
        raise FileNotFoundError(
            f"There is no safetensors file at {path}. Pass a local file or folder; for a model on a hub, pass the "
            "folder that huggingface_hub.snapshot_download returns."
        )
    keys: dict[str, _Entry] = {}
    for file in files:
        with _open(file) as reader:
            slices = {key: reader.get_slice(key) for key in reader.keys()}  # noqa: SIM118
            keys |= {key: _Entry(file, tuple(each.get_shape()), each.get_dtype()) for key, each in slices.items()}
    return keys


def _open(file: Path) -> Any:
    try:
        from safetensors import safe_open
    except ImportError as error:
        raise ImportError("load_pretrained needs safetensors: pip install safetensors") from error
    return safe_open(file, "pt")
