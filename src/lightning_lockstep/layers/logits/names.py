"""Tells which of torch's functions a tensor subclass has been given."""

from collections.abc import Callable
from typing import Any

# Of a tensor's attributes, only these show its values or its gradient.
_ATTRIBUTES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "grad", "cuda_array_interface"}
_METHODS_WITHOUT_VALUES = {"size", "dim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset", "hash"}
_METHODS_WITHOUT_VALUES |= {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_view"}
_METHODS_WITHOUT_VALUES |= {"element_size", "get_device"}


def name_of(function: Callable[..., Any]) -> str:
    """The name of what `__torch_function__` is given: a function, an operator such as "add", or an attribute."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute: Any = function.__self__  # type: ignore[attr-defined]
        name = getattr(attribute, "fget", attribute).__name__
    return name.strip("_") if name.startswith("_") else name


def needs_no_values(function: Callable[..., Any]) -> bool:
    kind = getattr(function, "__name__", "")
    if kind == "__get__":
        return name_of(function) not in _ATTRIBUTES_WITH_VALUES
    if kind == "__set__":  # autograd's own bookkeeping
        return name_of(function) == "backward_hooks"
    return name_of(function) in _METHODS_WITHOUT_VALUES
