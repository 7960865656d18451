"""Compiles and loads the device, and reads its log."""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

FOLDER = Path(__file__).parent
TORCH = Path(torch.__file__).parent
_OWN = str(FOLDER) + os.sep
_PLUMBING = (str(TORCH) + os.sep, _OWN, contextlib.__file__)
_OPTIMISATION = "-O1"  # it compiles for longer than -O0, and a test on it takes a quarter less

_sites = {(): 0}
_host_waits, _hazards = Counter(), Counter()
_registrations = []  # a kernel is registered for as long as its library lives


class Unavailable(Exception):
    """This machine cannot build the simulator."""


@functools.cache
def build():
    """The compiled device. It is kept in the temporary folder, for each version of the sources and of torch."""
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("the simulated device needs Linux, and g++ with C++20")
    sources = b"".join(path.read_bytes() for path in sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp")]))
    digest = hashlib.sha256(sources + f"{torch.__version__} {_OPTIMISATION}".encode()).hexdigest()[:12]
    target = Path(tempfile.gettempdir()) / f"lockstep-simulator-{os.getuid()}" / f"{digest}.so"
    if not target.exists():
        target.parent.mkdir(mode=0o700, exist_ok=True)
        unfinished = f"{target}.{os.getpid()}"
        flags = ["-std=c++20", _OPTIMISATION, "-shared", "-fPIC", f"-I{TORCH}/include", f"-L{TORCH}/lib"]
        command = ["g++", *flags, FOLDER / "device.cpp", "-lc10", "-ltorch_cpu", "-o", unfinished]
        if (compiler := subprocess.run(command, capture_output=True, text=True)).returncode:
            error = next((line for line in compiler.stderr.splitlines() if "error" in line), compiler.stderr)
            raise Unavailable(f"g++ cannot build the simulated device for torch {torch.__version__}: {error}")
        os.replace(unfinished, target)
    return target


@functools.cache
def load():
    native = ctypes.CDLL(str(build()))
    native.sim_take_log.restype = ctypes.c_char_p
    native.sim_install(_current_site)
    return native


def kernels(namespace, key="PrivateUse1"):
    """A place to register kernels that are written in Python."""
    _registrations.append(torch.library.Library(namespace, "IMPL", key))
    return _registrations[-1]


def map_tensors(function, value):
    """torch's pytree leaves reference cycles, which free tensors late and so hide hazards."""
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, torch.Tensor) else value


def take_host_waits():
    """Where the host has waited for the device since the last call, and how often."""
    _read_log()
    taken = _host_waits.copy()
    _host_waits.clear()
    return taken


def hazards():
    """Each pair of uses of memory that no wait has ordered, so far. Clear it to accept them."""
    _read_log()
    return _hazards


def _read_log():
    lines = load().sim_take_log().decode().splitlines()
    names = [_describe(site) for site in list(_sites)]
    for kind, what, first, second in (line.split("\t") for line in lines):
        if kind == "sync":
            _host_waits[f"{what} at {names[int(first)]}"] += 1
        else:
            _hazards[f"{what}: {names[int(first)]}, then {names[int(second)]}"] += 1


@ctypes.CFUNCTYPE(ctypes.c_int)
def _current_site():
    """Numbers the innermost frame outside torch, together with the innermost of all. It runs for every kernel."""
    frame = sys._getframe().f_back
    while frame and frame.f_code.co_filename.startswith(_OWN):
        frame = frame.f_back
    if (caller := frame) is None:
        return 0
    while caller.f_back and caller.f_code.co_filename.startswith(_PLUMBING):
        caller = caller.f_back
    site = (caller.f_code.co_filename, caller.f_lineno), (frame.f_code.co_filename, frame.f_lineno)
    return _sites.setdefault(site, len(_sites))


def _describe(site):
    places = (f"{'/'.join(file.split(os.sep)[-2:])}:{line}" for file, line in dict.fromkeys(site))
    return " > ".join(places) or "autograd's thread"
