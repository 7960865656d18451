"""How much memory a rank may use."""

import contextlib
import math
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

_AMOUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)\s*(%|(?:([kmgt])(i?))?b?)")
# The rest is for a device's context and collectives, and for the gaps in a CPU's heap.
_DEFAULT_ON_DEVICES, _DEFAULT_ON_CPU = 0.9, 0.8


@dataclass(frozen=True)
class MemoryLimit:
    """Bytes, or a share of the device's memory, or neither for the default."""

    nbytes: int | None = None
    share: float | None = None

    @classmethod
    def parse(cls, given: object, option: str = "memory_limit", takes_shares: bool = True) -> "MemoryLimit":
        if given is None:
            return cls()
        if match := _AMOUNT.fullmatch(str(given).strip().lower()):
            number, unit, prefix, is_binary = float(match[1].replace("_", "")), *match.group(2, 3, 4)
            nbytes = number * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " ")
            if unit == "%" and takes_shares and 0 < number <= 100:
                return cls(share=number / 100)
            if unit != "%" and 1000 <= nbytes < math.inf:  # a small bare number was hardly meant as bytes
                return cls(nbytes=round(nbytes))
        raise ValueError(
            f"{option}={given!r} is not an amount of memory for one rank. Pass a number of bytes, or text such as "
            + ("'400MB', '70 GiB' or '80%'." if takes_shares else "'400MB' or '70 GiB'.")
        )

    def on(self, device: torch.device, ranks_per_node: int, weights: int = 0) -> int:
        """In bytes. `weights` is what the model takes of this process's memory now."""
        if self.nbytes is not None:
            return self.nbytes
        if device.type != "cpu":
            total: int = torch.get_device_module(device).get_device_properties(device).total_memory
            return round(total * (self.share or _DEFAULT_ON_DEVICES))
        bounds = _bounds_on_cpu(ranks_per_node)
        if self.share is not None:
            return round(self.share * min(bound for bound, _ in bounds))
        return max(round(_DEFAULT_ON_CPU * min(bound - max(used - weights, 0) for bound, used in bounds)), 0)


def in_words(nbytes: float) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.{1 if power else 0}f} {' kMGT'[power].strip()}B"


def _bounds_on_cpu(ranks_per_node: int) -> list[tuple[int, int]]:
    """Each bound on this process's memory, with how much of it is in use."""
    process = psutil.Process()
    usage = process.memory_info()
    bounds = [(min([psutil.virtual_memory().total, *_container_limits()]) // ranks_per_node, usage.rss)]
    if psutil.LINUX:
        for kind, used in ((psutil.RLIMIT_DATA, usage.data), (psutil.RLIMIT_AS, usage.vms)):
            if (bound := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                bounds.append((bound, used))
    return bounds


def _container_limits(root: Path = Path("/")) -> list[int]:
    """Of this process's control group and those around it, which is how containers and SLURM limit memory."""
    limits = []
    with contextlib.suppress(OSError):
        for _, controllers, path in (
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
                    limits.append(
                        int((root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name).read_text())
                    )
    return limits
