"""What a torch function does to its tensors, read from its operator's schema and tags."""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tag, Tensor, nn

from lightning_lockstep import torch_compat


class OperatorKind(enum.Enum):
    """The sorts of torch functions that a sharded tensor treats differently."""

    METADATA = enum.auto()  # reads no values
    RESHAPING = enum.auto()  # changes the shape or the storage in place
    CONVERSION = enum.auto()  # DTensor keeps the layout
    POINTWISE = enum.auto()  # each value of the result depends on the values in its place only
    REDUCTION = enum.auto()  # DTensor works it out from the shards' own results
    LISTS = enum.auto()  # works on lists of tensors, position by position
    NEW = enum.auto()  # takes only the type of its tensor
    RANDOM_LIKE = enum.auto()  # draws random values in the shape of its tensor
    WHOLE = enum.auto()  # anything else, which is always right on gathered tensors


def _functions(names: str) -> list[Callable[..., Any]]:
    """All torch functions and tensor methods that have one of these names."""
    homes = (Tensor, torch, torch.linalg, nn.init)
    return [getattr(home, name) for name in names.split() for home in homes if hasattr(home, name)]


# Where torch has no schema, or its schema and tags do not tell.
_EXCEPTIONS: dict[OperatorKind, list[Callable[..., Any]]] = {
    OperatorKind.METADATA: _functions("requires_grad_ detach_ share_memory_"),
    OperatorKind.CONVERSION: _functions("detach clone conj cpu cuda pin_memory type_as"),
    OperatorKind.POINTWISE: _functions(
        "copy_ fill_ constant_ zero_ abs_ masked_fill_ __iadd__ __isub__ __imul__ __idiv__"
    ),
    OperatorKind.REDUCTION: [
        *_functions("sum mean vector_norm max min amax amin any all stack"),
        Tensor.norm,
        torch.norm,
    ],
    OperatorKind.WHOLE: _functions(
        "tolist numpy item allclose equal is_nonzero unique apply_ map_ map2_ __array__ __bool__ __float__ __int__ "
        "__index__ __contains__ __getitem__ __setitem__ __reversed__ __rmatmul__"
    ),
}
_KINDS = {function: kind for kind, functions in _EXCEPTIONS.items() for function in functions}
_WRITE_WITHOUT_SCHEMA = _functions(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __ipow__ __imod__"
)


class Operator(NamedTuple):
    """What one torch function does to its tensors."""

    kind: OperatorKind
    # The position and the name of each argument that it changes, besides `out`.
    writes: frozenset[tuple[int, str]]

    @property
    def reads_values(self) -> bool:
        return self.kind not in (OperatorKind.METADATA, OperatorKind.NEW)

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors that a call with these arguments changes, each once."""
        values = [args[place] if place < len(args) else kwargs.get(name) for place, name in self.writes]
        values.append(kwargs.get("out"))
        if kwargs.get("inplace"):
            values += args[:1]
        flat = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
        return list({id(item): item for item in flat if isinstance(item, Tensor)}.values())


@functools.lru_cache(maxsize=4096)
def operator_of(function: Callable[..., Any]) -> Operator:
    name = getattr(function, "__name__", "")
    overloads = torch_compat.overloads_of(function)
    writes = {
        (place, argument.name)
        for schema, _ in overloads
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write and not argument.is_out
    }
    if function in _WRITE_WITHOUT_SCHEMA or (name.endswith("_") and not name.endswith("__")):
        writes.add((0, "tensor"))  # torch's convention, and the keyword that nn.init passes
    kind = _KINDS.get(function) or _kind_of(function, name, overloads, bool(writes))
    return Operator(kind, frozenset(() if kind in (OperatorKind.METADATA, OperatorKind.RESHAPING) else writes))


def _kind_of(
    function: Callable[..., Any], name: str, overloads: Sequence[tuple[Any, Any]], writes: bool
) -> OperatorKind:
    if name in ("__get__", "__set__", "__len__"):  # an attribute, such as `shape`
        return OperatorKind.METADATA
    if name.startswith(("_foreach_", "_fused_")):  # torch marks these families by name alone
        return OperatorKind.LISTS
    if not overloads:  # a method such as `half` or `register_hook`, or a function that is written in Python
        return OperatorKind.CONVERSION if getattr(Tensor, name, None) is function and not writes else OperatorKind.WHOLE
    tags = {tag for _, tags in overloads for tag in tags}
    arguments = {argument.name for schema, _ in overloads for argument in schema.arguments}
    returns_tensors = any("Tensor" in str(result.type) for schema, _ in overloads for result in schema.returns)
    first_schema, _ = overloads[0]
    if not first_schema.name.startswith("aten::"):
        return OperatorKind.POINTWISE if Tag.pointwise in tags else OperatorKind.WHOLE
    if Tag.nondeterministic_seeded in tags:
        return OperatorKind.RANDOM_LIKE if "memory_format" in arguments else OperatorKind.WHOLE
    if Tag.inplace_view in tags:
        return OperatorKind.RESHAPING
    if not returns_tensors:
        return OperatorKind.METADATA
    if Tag.pointwise in tags:
        return OperatorKind.POINTWISE
    if {"size", "pin_memory"} <= arguments:
        return OperatorKind.NEW
    return OperatorKind.CONVERSION if "memory_format" in arguments and not writes else OperatorKind.WHOLE
