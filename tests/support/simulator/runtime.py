"""`torch.sim`, the twin of `torch.cuda`, and Lightning's accelerator for it."""

import contextlib
import types

import torch
from lightning.fabric.accelerators import ACCELERATOR_REGISTRY
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry

from tests.support.simulator.library import kernels

DEVICES = 8


class SimAccelerator(Accelerator):
    """Serves the Trainer and Fabric."""

    name = staticmethod(lambda: "sim")
    parse_devices = staticmethod(lambda devices: devices)
    get_parallel_devices = staticmethod(lambda devices: [torch.device("sim", index) for index in range(devices)])
    auto_device_count = staticmethod(lambda: DEVICES)
    is_available = staticmethod(lambda: True)

    def setup_device(self, device):
        torch.sim.set_device(device)

    def teardown(self):
        pass


def install():
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # `tensor.data = ...` may move a tensor between CPU and CUDA. `Module.to` relies on it to keep parameters.
    kernels("aten").impl(
        "_has_compatible_shallow_copy_type", lambda a, b: {a.device.type, b.device.type} <= {"cpu", "sim"}
    )
    for registry in (AcceleratorRegistry, ACCELERATOR_REGISTRY):
        registry.register("sim", SimAccelerator, "The simulated device")


@contextlib.contextmanager
def on_stream(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream or before)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _device_module():
    generators = [torch.ops.sim.default_generator(index) for index in range(DEVICES)]
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,  # or a checkpoint would not repeat the random numbers
        _lazy_init=lambda: None,  # without it, torch 2.11 never synchronizes the device
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        current_device=_index,
        set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
        device=lambda device: torch.accelerator.device_index(_index(device)),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=on_stream,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        synchronize=torch.accelerator.synchronize,
        manual_seed=lambda seed: generators[_index()].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
