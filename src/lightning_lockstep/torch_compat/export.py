"""The functions through which torch turns a module into a program, and the table of a module's parameters."""

import importlib
from types import ModuleType

import torch
from torch import nn

# Each takes the module as an argument. `torch.jit.trace` calls the second, and `torch.jit.script` the third.
_EXPORTERS = (
    ("torch.jit", "trace_module"),
    ("torch.jit._trace", "trace_module"),
    ("torch.jit._recursive", "create_script_module"),
    ("torch.export._trace", "_export"),
    ("torch.onnx", "export"),
)


def exporters() -> list[tuple[ModuleType, str]]:
    """The Python module and the name of each such function that this torch has. 2.16 has given up some."""
    modules = [(importlib.import_module(path), name) for path, name in _EXPORTERS]
    return [(module, name) for module, name in modules if hasattr(module, name)]


def is_recording_program() -> bool:
    """Whether `torch.jit.trace` or `torch.export` is running the model."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined]


def set_parameter_table(layer: nn.Module, parameters: dict[str, nn.Parameter | None]) -> None:
    """Give the layer another table of parameters. The one that it had stays as it is."""
    vars(layer)["_parameters"] = parameters
