"""The functions through which torch turns a module into a program, and the table of a module's parameters."""

import torch
from torch import nn

# Each takes the module as an argument. `torch.jit.trace` calls the second, and `torch.jit.script` the third.
EXPORTERS = (
    ("torch.jit", "trace_module"),
    ("torch.jit._trace", "trace_module"),
    ("torch.jit._recursive", "create_script_module"),
    ("torch.export._trace", "_export"),
    ("torch.onnx", "export"),
)


def is_recording_program() -> bool:
    """Whether `torch.jit.trace` or `torch.export` is running the model."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined]


def set_parameter_table(layer: nn.Module, parameters: dict[str, nn.Parameter | None]) -> None:
    """Give the layer another table of parameters. The one that it had stays as it is."""
    vars(layer)["_parameters"] = parameters
