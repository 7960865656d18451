"""Finds the weight files of a model folder, and lists their tensors without reading them."""

import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep.layout import Box

# In the order in which Transformers looks for them.
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class SavedTensor:
    """One tensor in a file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, box: Box) -> Tensor:
        """Map the file, and return a view of it. Only the pages that are used get read, and they go with the view."""
        if _is_pickle(self.file):
            return box.view(_map_pickle(self.file)[self.key])
        with _open_safetensors(self.file) as reader:
            return box.view(reader.get_tensor(self.key))

    def origins(self) -> Iterator["SavedTensor"]:
        yield self


def list_tensors(path: Path, extra_files: Iterable[str] = ()) -> dict[str, SavedTensor]:
    """Describe each tensor in a file, or in a folder's files, by its key. A folder may have `extra_files` too."""
    files = _files_of(path) if path.is_file() else _files_in(path)
    if not files:
        raise FileNotFoundError(
            f"There is no safetensors file or pytorch_model.bin at {path}. Pass a local file or folder; for a model on "
            "a hub, pass the folder that huggingface_hub.snapshot_download returns."
        )
    files += [path / name for name in extra_files if (path / name).is_file()]
    return {
        key: SavedTensor(file, key, tuple(tensor.shape), tensor.dtype)
        for file in files
        for key, tensor in _map_all(file).items()
    }


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's configuration. It is empty if there is none."""
    file = folder / "config.json"
    config: dict[str, Any] = json.loads(file.read_bytes()) if file.is_file() else {}
    return config


def _files_in(folder: Path) -> list[Path]:
    """List a model folder's weight files: those that its configuration names, or else the usual ones."""
    named = read_config(folder).get("transformers_weights")
    first = folder / named if named else next(filter(Path.is_file, (folder / name for name in _USUAL_FILES)), None)
    if first is None:
        return _unlisted_files(folder)
    return _files_of(first)


def _files_of(file: Path) -> list[Path]:
    """The files that an index names, or else the file itself."""
    if file.suffix == ".json":
        return sorted({file.parent / name for name in json.loads(file.read_bytes())["weight_map"].values()})
    return [file]


def _unlisted_files(folder: Path) -> list[Path]:
    """All of a folder's safetensors files. Without an index, nothing would say which of two counts for a key."""
    files = sorted(folder.glob("*.safetensors"))
    homes: dict[str, Path] = {}
    for file in files:
        for key in _map_all(file):
            if homes.setdefault(key, file) != file:
                raise ValueError(
                    f"Both {homes[key]} and {file.name} have {key}. If they are variants, pass one's file or index. "
                    "If each has one rank's part, load them with from_pretrained, and write them with save_pretrained."
                )
    return files


def _is_pickle(file: Path) -> bool:
    return file.suffix in (".bin", ".pt", ".pth")


def _map_all(file: Path) -> dict[str, Tensor]:
    if _is_pickle(file):
        return _map_pickle(file)
    with _open_safetensors(file) as reader:
        return {key: reader.get_tensor(key) for key in reader.keys()}  # noqa: SIM118


def _map_pickle(file: Path) -> dict[str, Tensor]:
    if file.is_file() and not zipfile.is_zipfile(file):
        raise ValueError(
            f"{file} is not in the format that torch has written since 1.6, and so cannot be read in parts. Load it "
            "once with from_pretrained, and write it anew with save_pretrained."
        )
    state = torch.load(os.fspath(file), map_location="cpu", weights_only=True, mmap=True)
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _open_safetensors(file: Path) -> Any:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError as error:
        raise ImportError("load_pretrained needs safetensors: pip install safetensors") from error
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged, or is no safetensors file: {error}. Download or save it anew.") from error
