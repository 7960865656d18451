"""What Transformers makes of a checkpoint's keys, by its own tables. All that we use of its loader is here."""

import copy
import importlib
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep.layout import Box
from lightning_lockstep.sharding.setup.tensor_sources import SourceRecorder, TensorSource
from lightning_lockstep.sharding.setup.weight_files import SavedTensor


class _Input(NamedTuple):
    """A saved tensor that goes into a conversion, and the pattern of the tables that its key has matched."""

    saved: SavedTensor
    pattern: str


@dataclass(frozen=True)
class _Conversion:
    """One use of a converter of the tables. `name` and `dtype` are those of its first result."""

    converter: Any
    model: Any
    name: str
    dtype: torch.dtype
    inputs: tuple[_Input, ...]

    @torch.no_grad()
    def run(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """Convert `tensors`, which are in the order of the inputs."""
        converter = copy.deepcopy(self.converter)  # it collects its inputs
        for (saved, pattern), tensor in zip(self.inputs, tensors, strict=True):
            converter.add_tensor(self.name, saved.key, pattern, tensor)
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        if isinstance(results, tuple):  # early versions return their errors too
            results = results[0]
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


@dataclass(frozen=True)
class _Computed:
    """A result of a conversion that does arithmetic. Any part of it takes all of the inputs."""

    conversion: _Conversion
    name: str
    shape: tuple[int, ...]

    def read(self, box: Box) -> Tensor:
        tensors = [saved.read(Box.whole(saved.shape)).to(self.conversion.dtype) for saved in self.origins()]
        return box.view(self.conversion.run(tensors)[self.name])

    def origins(self) -> Iterator[SavedTensor]:
        return (each.saved for each in self.conversion.inputs)


def transformers_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost models of Transformers in `module`, each with the prefix of its tensors' names."""
    library = sys.modules.get("transformers.modeling_utils")  # without it, there is no such model
    if library is None:
        return
    if isinstance(module, library.PreTrainedModel):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from transformers_models(child, f"{prefix}{name}.")


def all_transformers_models(module: nn.Module) -> Iterator[nn.Module]:
    """Those inside other models too, outer ones first."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return (inner for inner in module.modules() if isinstance(inner, base))


def extra_files(module: nn.Module) -> Collection[str]:
    """The weight files that the model reads besides the usual ones."""
    return getattr(type(getattr(module, "config", None)), "extra_files", ())


def convert_keys(model: Any, saved: Mapping[str, SavedTensor]) -> dict[str, TensorSource]:
    """Find the sources of the model's tensors, by their names, as `from_pretrained` would."""
    version = _version()
    state = model.state_dict(keep_vars=True)
    try:
        sources = _rename(model, state, saved) if version.startswith("4.") else _convert(model, state, saved)
    except (AttributeError, ImportError, TypeError) as error:
        raise RuntimeError(
            f"load_pretrained cannot use the loader of Transformers {version}. Install a version that the manual "
            "names, or build the model with from_pretrained on rank 0, and on the meta device on the other ranks."
        ) from error
    return {name: source for name, source in sources.items() if name in state}


def is_known_spare(model: nn.Module, key: str) -> bool:
    """Whether the model expects that checkpoints have this key, and has no use for it."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in (*patterns, r"rotary_emb\.inv_freq$", r"position_ids$"))


def followers(model: nn.Module) -> dict[str, str]:
    """The model's own table from each tied weight's name to that of the weight that it follows."""
    return getattr(model, "all_tied_weights_keys", {})


def finish_tying(model: Any) -> None:
    """Tie the weights that Transformers 5.0 leaves apart when it builds a model on the meta device."""
    if _version().startswith("5.0.") and all(parameter.is_meta for parameter in model.parameters()):
        model.tie_weights(recompute_mapping=False)


def advice_on_buffers(module: nn.Module) -> str:
    """A sentence for an error about tensors without values, if an old Transformers may be the cause."""
    if not any(transformers_models(module)) or not _version().startswith("4."):
        return ""
    return (
        f" Transformers {_version()} neither saves nor rebuilds buffers such as rotary tables, so build the model "
        "under init_module(empty_init=True), or install Transformers 5."
    )


def _version() -> str:
    return str(sys.modules["transformers"].__version__)


def _convert(model: Any, state: Mapping[str, Tensor], saved: Mapping[str, SavedTensor]) -> dict[str, TensorSource]:
    """Apply the tables of Transformers 5, which rename, join and split."""
    loading = importlib.import_module("transformers.core_model_loading")
    tables = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [entry for entry in tables if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in tables if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    sources: dict[str, TensorSource] = {}
    inputs: defaultdict[str, list[_Input]] = defaultdict(list)
    for key in sorted(saved, key=loading.dot_natural_key):  # experts are stacked in this order
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:  # the file has the new name already
            name, pattern = key, None
        if pattern is None:
            sources.setdefault(name, saved[key])
        elif name in state:
            inputs[name].append(_Input(saved[key], pattern))
    for name, each in inputs.items():
        conversion = _Conversion(by_pattern[each[0].pattern], model, name, state[name].dtype, tuple(each))
        sources |= _results_of(conversion)
    return sources


def _results_of(conversion: _Conversion) -> dict[str, TensorSource]:
    try:
        # In inference mode the recorder would be shown `reshape` itself, and not the views and copies that it makes.
        with torch.inference_mode(False):
            return _record(conversion)
    except (RuntimeError, ValueError, KeyError) as error:
        first = conversion.inputs[0].saved
        raise ValueError(
            f"Transformers cannot make {conversion.name} of the {len(conversion.inputs)} tensors like {first.key} in "
            f"{first.file.parent}: {error}. Check that the files are complete, and that the model has their "
            "configuration."
        ) from error


def _record(conversion: _Conversion) -> dict[str, TensorSource]:
    """Run a conversion on the meta device. See Note [Reading converted weights]."""
    recorder = SourceRecorder()
    stand_ins = [recorder.stand_in(each.saved, conversion.dtype) for each in conversion.inputs]
    try:
        with recorder:
            results = conversion.run(stand_ins)
        return {name: recorder.source_of(result) for name, result in results.items()}
    except NotImplementedError:
        results = conversion.run(stand_ins)
        return {name: _Computed(conversion, name, tuple(result.shape)) for name, result in results.items()}


def _rename(model: Any, state: Mapping[str, Tensor], saved: Mapping[str, SavedTensor]) -> dict[str, TensorSource]:
    """Apply the tables of Transformers 4, which only rename."""
    prefix = f"{model.base_model_prefix}."
    renamed = {key: key for key in saved}
    if hasattr(model, "_get_key_renaming_mapping"):  # the earliest versions have no tables
        renamed = model._get_key_renaming_mapping(list(saved), getattr(model, "_checkpoint_conversion_mapping", None))
    sources: dict[str, TensorSource] = {}
    for key, new in renamed.items():
        # A model is stored with or without its head, and the keys have the prefix only with it.
        name = next((name for name in (new, new.removeprefix(prefix), prefix + new) if name in state), new)
        sources[name] = saved[key]
    return sources
