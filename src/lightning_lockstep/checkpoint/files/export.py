"""Writes weights to a safetensors file, one tensor at a time. The library's own writer wants them all in memory."""

import json
from collections.abc import Mapping
from typing import IO

import torch
from torch import Tensor

from lightning_lockstep.checkpoint.format import CheckpointError, Progress
from lightning_lockstep.checkpoint.stored import in_memory
from lightning_lockstep.checksums import as_bytes
from lightning_lockstep.comm.transport import bytes_of

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_safetensors(stream: IO[bytes], tensors: Mapping[str, Tensor], progress: Progress) -> None:
    """Write a safetensors file. Tied weights are written under each of their names, since it has no links."""
    # The widest types first, so that each tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    total = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
            raise CheckpointError(f"safetensors cannot hold {name} ({tensor.dtype}, {tensor.layout}). Write a .ckpt.")
        span = [total, total + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        total += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    stream.write(len(encoded).to_bytes(8, "little") + encoded)
    for name in names:
        data = as_bytes(in_memory(tensors[name]).detach())
        stream.write(bytes_of(data))
        progress(tensors[name].nbytes, total)
