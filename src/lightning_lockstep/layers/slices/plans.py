"""Reads a plan in Transformers' words, and finds the layers and parameters that it means. It changes no module."""

import difflib
import enum
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded, own_rows
from lightning_lockstep.sharding.setup.mesh import divisors
from lightning_lockstep.sharding.setup.policies import has_forward, repeated_blocks
from lightning_lockstep.sharding.setup.quantised import is_quantised

EXAMPLE = "tensor_parallel_plan={'blocks.*.mlp.up': 'colwise', 'blocks.*.mlp.down': 'rowwise'}"
_NO_PLAN = (
    "tensor_parallel_size={size} needs a plan, and {name} has no tp_plan of its own. Name each layer that widens as "
    "'colwise', and the one that narrows its output again as 'rowwise', as in {example}."
)
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")


class Style(enum.Enum):
    COLUMN = "colwise"
    COLUMN_JOINED = "colwise_gather_output"
    ROW = "rowwise"
    ROW_OF_WHOLE = "rowwise_split_input"
    WORDS = "embedding_rowwise"
    EMBEDDING_WIDTH = "embedding_colwise"
    BETWEEN = "replicated_with_grad_allreduce"
    LATENT = "mla_kv_a_proj"
    WHOLE = "replicate"


_STYLES = {style.value: style for style in Style}
_STYLES |= {"colwise_rep": Style.COLUMN_JOINED, "rowwise_rep": Style.ROW_OF_WHOLE}
_EMBEDDINGS = (Style.WORDS, Style.EMBEDDING_WIDTH)
# These take and return whole tensors, so they need no other split layer.
_SELF_CONTAINED = (Style.COLUMN_JOINED, Style.ROW_OF_WHOLE, *_EMBEDDINGS)


class Cut(NamedTuple):
    """A layer's weight is sliced along `dim`, where it has `length` values."""

    dim: int
    length: int


@dataclass
class SplitLayer:
    """One layer of a plan. `base` holds its weight: the layer itself, or the one that LoRA has wrapped."""

    path: str
    layer: nn.Module
    style: Style
    base: nn.Module
    is_transposed: bool
    cut: Cut | None = None
    # The sliced parameters, each with its dimension.
    cuts: dict[nn.Parameter, int] = field(default_factory=dict)
    # The parameters that stay whole, and of whose gradients each rank computes one term.
    partial: list[nn.Parameter] = field(default_factory=list)


@dataclass
class Scope:
    """A module that takes and returns whole tensors, and the split layers in it. See Note [Scopes]."""

    name: str
    module: nn.Module
    layers: list[SplitLayer]


@dataclass
class SplitPlan:
    scopes: list[Scope]

    @property
    def layers(self) -> list[SplitLayer]:
        return [layer for scope in self.scopes for layer in scope.layers]

    @property
    def cuts(self) -> dict[nn.Parameter, int]:
        return {parameter: dim for layer in self.layers for parameter, dim in layer.cuts.items()}

    @property
    def partial(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(parameter for layer in self.layers for parameter in layer.partial))


class NoPlan(ValueError):
    """No plan says anything about this model."""


def parse_style(pattern: str, given: object) -> Style:
    name = str(given).strip().lower()
    if name not in _STYLES:
        raise ValueError(
            f"The plan for tensor parallelism gives {pattern!r} the style {given!r}, which is unknown here. Pass a "
            f"tensor_parallel_plan with these styles: {', '.join(style.value for style in Style)}."
        )
    return _STYLES[name]


def plan_split(root: nn.Module, given: Mapping[str, str] | None, size: int) -> SplitPlan:
    """Plan the split of `root` over `size` ranks, by the `given` plan or else by the model's own.

    It raises a ValueError that names what cannot be split.
    """
    modules = dict(root.named_modules(remove_duplicate=False))
    styles = _own_styles(modules) if given is None else _given_styles(modules, given)
    by_layer: dict[nn.Module, SplitLayer] = {}
    for path, style in styles.items():
        # PEFT's wrappers around an embedding or a head hold several of them. They work as well if they stay whole.
        may_stay_whole = given is None and style in _SELF_CONTAINED and _is_other_wrapper(modules[path])
        if style is not Style.WHOLE and not may_stay_whole:
            by_layer[modules[path]] = _split_layer(path, modules[path], style, size)
    if not by_layer:
        raise NoPlan(_NO_PLAN.format(size=size, example=EXAMPLE, name=torch_compat.original_class(root).__name__))
    layers = list(by_layer.values())
    _check_heads(layers, modules, size)
    _check_tied(layers)
    for split in layers:
        parent = modules[split.path.rpartition(".")[0]]
        if split.style is Style.LATENT and not hasattr(parent, "qk_rope_head_dim"):
            raise ValueError(f"{split.path} is no part of DeepSeek's attention, so it cannot be 'mla_kv_a_proj'.")
    return SplitPlan(_scopes(layers, modules))


def _own_styles(modules: Mapping[str, nn.Module]) -> dict[str, Style]:
    """Read each `tp_plan` in the model. It serves a family of models, so some of its patterns may match nothing."""
    styles: dict[str, Style] = {}
    owners: list[str] = []
    for owner, module in modules.items():
        plan = module.tp_plan if inspect.getattr_static(module, "tp_plan", None) is not None else None
        if not isinstance(plan, Mapping) or not plan or any(_is_inside(owner, outer) for outer in owners):
            continue
        owners.append(owner)
        for pattern, style in plan.items():
            full = f"{owner}.{pattern}".removeprefix(".")
            for path in _matches(modules, full):
                if path.count(".") == full.count("."):
                    styles[path] = parse_style(pattern, style)
    return styles


def _given_styles(modules: Mapping[str, nn.Module], given: Mapping[str, str]) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    matches = {pattern: list(_matches(modules, pattern)) for pattern in given}
    for pattern, paths in matches.items():
        if not paths:
            error = ValueError if any(matches.values()) else NoPlan
            close = difflib.get_close_matches(pattern, [path for path in modules if path], n=1, cutoff=0)
            raise error(
                f"The pattern {pattern!r} of tensor_parallel_plan matches no module. A pattern is the end of a "
                f"module's name, with * for one part of it. The nearest name is {close[0] if close else None!r}."
            )
        style = parse_style(pattern, given[pattern])
        for path in paths:
            if styles.setdefault(path, style) is not style:
                both = f"{styles[path].value!r} and {style.value!r}"
                raise ValueError(f"tensor_parallel_plan gives {path} two styles, {both}. Give it one.")
    return styles


def _matches(modules: Mapping[str, nn.Module], pattern: str) -> Iterator[str]:
    """The paths that end in the pattern."""
    wanted = pattern.split(".")
    for path in modules:
        parts = path.split(".")[-len(wanted) :]
        if path and len(parts) == len(wanted) and all(map(fnmatchcase, reversed(parts), reversed(wanted))):
            yield path


def _is_inside(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight has a column for each output."""
    return any(cls.__name__ == "Conv1D" for cls in type(layer).__mro__)


def _is_lora(layer: nn.Module) -> bool:
    return hasattr(layer, "lora_A") and not getattr(layer, "lora_embedding_A", None)


def _is_other_wrapper(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("peft.") and not _is_lora(layer)


def _split_layer(path: str, layer: Any, style: Style, size: int) -> SplitLayer:
    base = layer.base_layer if _is_lora(layer) else layer
    split = SplitLayer(path, layer, style, base, is_transposed(base))
    if style is Style.BETWEEN:
        split.partial += layer.parameters()
    if style in (Style.BETWEEN, Style.LATENT):
        return split
    _check_can_slice(split)

    of_outputs = style in (Style.COLUMN, Style.COLUMN_JOINED)
    dim = int(style is Style.EMBEDDING_WIDTH) if style in _EMBEDDINGS else int(of_outputs == split.is_transposed)
    split.cut = Cut(dim, base.weight.shape[dim])
    if not own_rows(split.cut.length, size, size - 1):
        raise ValueError(f"{path} has {split.cut.length} features, too few for tensor_parallel_size={size}.")
    split.cuts[base.weight] = dim
    if of_outputs and base.bias is not None:
        split.cuts[base.bias] = 0
    if base is not layer and of_outputs:
        split.cuts |= dict.fromkeys(layer.lora_B.parameters(), 0)
        split.partial += layer.lora_A.parameters()
    elif base is not layer:
        split.cuts |= dict.fromkeys(layer.lora_A.parameters(), 1)
        split.partial += layer.lora_B.parameters()
    return split


def _check_can_slice(split: SplitLayer) -> None:
    base = split.base
    cls = torch_compat.original_class(base)
    kind = cls.__name__ if cls.__module__.startswith("torch.") else f"{cls.__module__}.{cls.__name__}"
    weight = torch_compat.own_parameters(base).get("weight")
    needs = nn.Embedding if split.style in _EMBEDDINGS else nn.Linear
    if weight is not None and is_sharded(weight):
        cause = (
            "it is sharded already. Call lockstep.unshard(model) first, or leave fully_shard and wrap to the strategy"
        )
    elif hasattr(base, "qweight") or (weight is not None and _has_quantised_values(weight)):
        cause = "its weight is quantised. Load it in floating point, or leave tensor_parallel_size out"
    elif not (isinstance(base, needs) or (needs is nn.Linear and split.is_transposed)):
        cause = f"that style is for an nn.{needs.__name__} or LoRA around one. Leave it out of the plan"
    elif weight is None:
        cause = "it computes its weight from other parameters. Leave it out of the plan"
    elif getattr(split.layer, "lora_magnitude_vector", None):
        cause = "DoRA needs the norms of the whole weight. Use plain LoRA, or leave tensor_parallel_size out"
    elif split.style in (Style.ROW, Style.ROW_OF_WHOLE) and any(getattr(split.layer, "lora_bias", {}).values()):
        cause = "each rank would add LoRA's bias. Leave lora_bias out, or this layer out of LoRA's targets"
    elif getattr(base, "sparse", False) or getattr(base, "max_norm", None) is not None:
        cause = "an embedding with sparse or max_norm is never sharded. Leave it out of the plan"
    else:
        return
    raise ValueError(f"Tensor parallelism cannot split {split.path} ({kind}) as {split.style.value!r}: {cause}.")


def _has_quantised_values(weight: nn.Parameter) -> bool:
    is_subclass = hasattr(weight, "__tensor_flatten__")  # as torchao's are
    return is_quantised(weight) or is_subclass or weight.itemsize == 1 or not weight.is_floating_point()


def _check_heads(layers: list[SplitLayer], modules: Mapping[str, nn.Module], size: int) -> None:
    """Refuse to cut through a head, where a module of attention says how wide its heads are."""
    heads: dict[str, int] = {}
    for split in layers:
        parent = modules[split.path.rpartition(".")[0]]
        width = next(filter(None, (vars(parent).get(name) for name in _HEAD_WIDTHS)), None)
        is_attention = "attention" in type(parent).__name__.lower() and isinstance(width, int)
        if split.style is Style.COLUMN and is_attention and width and split.cut and split.cut.length % width == 0:
            heads[split.path] = split.cut.length // width
    for path, count in heads.items():
        if count % size:
            sizes = ", ".join(map(str, divisors(math.gcd(*heads.values()))))
            raise ValueError(
                f"tensor_parallel_size={size} does not divide the {count} attention heads of {path}. "
                f"Choose one of {sizes}, or pass a tensor_parallel_plan that leaves this attention out."
            )


def _check_tied(layers: list[SplitLayer]) -> None:
    first_uses: dict[Tensor, tuple[str, int | None]] = {}
    for split in layers:
        for parameter, dim in [*split.cuts.items(), *dict.fromkeys(split.partial).items()]:
            path, first_dim = first_uses.setdefault(parameter, (split.path, dim))
            if first_dim != dim:
                raise ValueError(
                    f"{path} and {split.path} share a weight, which their styles would split in different ways. "
                    "Leave one of them out of the plan."
                )


def _scopes(layers: list[SplitLayer], modules: Mapping[str, nn.Module]) -> list[Scope]:
    blocks = set(repeated_blocks(modules[""]))
    inside = {style: set[str]() for style in Style}  # the paths that have a layer of each style in them
    for split in layers:
        inside[split.style].update(_outwards(split.path))
    pairs = {path for path in inside[Style.COLUMN] & inside[Style.ROW] if has_forward(modules[path])}

    def smallest_around(split: SplitLayer) -> str:
        found = next((path for path in _outwards(split.path) if split.style in _SELF_CONTAINED or path in pairs), None)
        if found is None:
            raise ValueError(
                f"{split.path} is split as {split.style.value!r}, but no module around it has both a 'colwise' layer "
                "and a 'rowwise' one. Add the other layer to the plan. For a layer by itself, use "
                "'colwise_gather_output' or 'rowwise_split_input'."
            )
        return found

    wanted = {smallest_around(split) for split in layers}
    scopes: dict[str, Scope] = {}
    for split in layers:
        *_, path = (each for each in _outwards(split.path) if each in wanted or modules[each] in blocks)
        name = f"{path or 'the root'} ({torch_compat.original_class(modules[path]).__name__})"
        scopes.setdefault(path, Scope(name, modules[path], [])).layers.append(split)
    return list(scopes.values())


def _outwards(path: str) -> Iterator[str]:
    """The path, its parent's, and so on to the root's."""
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path
