"""Reads a model's code, for what a bare `torch.device("meta")` leaves no trace of.

torch counts the writes to a meta tensor. It misses those through `.data`, and a few initialisers skip the tensor.
"""

import dis
import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType

from torch import Tensor, nn

# Their layers are written for the meta device, or have no weights.
_LIBRARIES = {
    "torch",
    "transformers",
    "peft",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_lockstep",
}
_SKIP_META_TENSORS = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_IN_PLACE = {name for name in (*dir(Tensor), *dir(nn.init)) if name.endswith("_") and not name.startswith("_")}


def code_behind(cls: type, methods: Collection[str]) -> list[CodeType]:
    """The code of these methods, and of the class's other methods and the functions that it names, in turn."""
    found: dict[CodeType, None] = {}
    pending = [function for name in methods for function in _definitions(cls, name)]
    while pending:
        function = pending.pop()
        if function.__code__ in found:
            continue
        for code in _with_inner_code(function.__code__):
            found[code] = None
            for name in code.co_names:
                pending += _definitions(cls, name)
                pending += _users_functions([function.__globals__.get(name)])
    return list(found)


def is_named_in(codes: Iterable[CodeType], name: str) -> bool:
    return any(name in code.co_names for code in codes)


def find_uncounted_write(codes: Iterable[CodeType]) -> str | None:
    """The file and line of a write that a meta tensor would not count."""
    for code in codes:
        for line, instructions in _instructions_by_line(code).items():
            if _is_uncounted_write(instructions):
                return f"{code.co_filename}:{line}"
    return None


def _is_uncounted_write(line: list[dis.Instruction]) -> bool:
    names = {each.argval for each in line if each.opcode in dis.hasname}
    if names & _SKIP_META_TENSORS:
        return True
    uses_of_data = {
        each.opname
        for before, each in itertools.pairwise(line)
        if each.opcode in dis.hasname and each.argval == "data" and before.argval != "self"
    }
    if "STORE_ATTR" in uses_of_data:
        return True
    assigns_items = any(each.opname in ("STORE_SUBSCR", "STORE_SLICE") for each in line)
    return "LOAD_ATTR" in uses_of_data and (assigns_items or bool(names & _IN_PLACE))


def _instructions_by_line(code: CodeType) -> dict[int | None, list[dis.Instruction]]:
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end)}
    lines: dict[int | None, list[dis.Instruction]] = {}
    for instruction in dis.get_instructions(code):
        lines.setdefault(line_at.get(instruction.offset), []).append(instruction)
    return lines


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _definitions(cls: type, name: str) -> list[FunctionType]:
    """Those of the base classes too, which `super()` may reach."""
    return _users_functions(vars(base).get(name) for base in cls.__mro__)


def _users_functions(values: Iterable[object]) -> list[FunctionType]:
    found = []
    for value in values:
        if isinstance(value, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(value)  # type: ignore[arg-type]
            if isinstance(function, FunctionType) and str(function.__module__).partition(".")[0] not in _LIBRARIES:
                found.append(function)
    return found
