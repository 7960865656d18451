"""A c10d backend for the device alone. It orders its work on streams as nccl does, and moves the data by gloo."""

import contextlib
import types

import torch
import torch.distributed as dist

from tests.support.simulator.library import kernels, load, map_tensors
from tests.support.simulator.runtime import on_stream

_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ barrier send recv_ alltoall_
    alltoall_base_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_"""
_RECORDER_HOOK = getattr(torch._C._distributed_c10d, "FlightRecorderHook", None)
_backends = []  # keeps their Python halves alive


class Backend(dist.ProcessGroupGloo):
    """It is registered for sim alone, so a CPU tensor finds no backend, as under nccl."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, getattr(timeout, "_timeout", timeout))
        self.on_host = dist.ProcessGroup(store, rank, size)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        self.on_host._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self.stream = self.recorder = None
        _backends.append(self)

    def perform_nocolor_split(self, device):
        """Ranks outside a new group call this on nccl, once Lightning has bound the world to a device."""


def install(name):
    if name == "nccl":
        c10d = dist.distributed_c10d
        c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL = True, Backend
        if _RECORDER_HOOK:  # such a torch looks nccl up among the registered backends
            dist.Backend.register_backend(name, Backend, devices=["sim"])
        torch.cuda.nccl.version = lambda: (2, 27, 0)  # torch asks when a collective raises
        dist.Backend.backend_capability[name], dist.Backend.default_device_backend_map["sim"] = ["sim"], name
    else:
        dist.Backend.register_backend(name, Backend, devices=["sim"])
    c10d_kernels = kernels("c10d")
    for collective in _COLLECTIVES.split():
        c10d_kernels.impl(collective, _kernel_for(getattr(torch.ops.c10d, collective).default), allow_override=True)


def _kernel_for(operator):
    """It works on the current stream or, if asynchronous, on the group's own, which `wait` then waits for."""
    schema, is_barrier = operator._schema, operator is torch.ops.c10d.barrier.default

    @torch.compiler.disable
    @torch.no_grad()
    def kernel(*args):
        given = {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(schema.arguments)}
        group = dist.ProcessGroup.unbox(given["process_group"])
        backend = group._get_backend(torch.device("sim"))
        if _RECORDER_HOOK and backend.recorder is None:  # torch's hook runs in the kernel that this one replaces
            backend.on_host._set_group_name(group.group_name)
            backend.recorder = _RECORDER_HOOK.attach(backend.on_host, dist.get_process_group_ranks(group))
        every = _tensors(given)
        device = every[0].device
        backend.stream = backend.stream or torch.Stream(device)
        if not is_barrier and any(tensor.device != backend.stream.device for tensor in every):
            raise ValueError(f"This group works on {backend.stream.device}, but got {[t.device for t in every]}.")
        if not all(torch.ops.aten.is_non_overlapping_and_dense(tensor) for tensor in every):
            raise ValueError("Tensors must be non-overlapping and dense")
        stream = current = torch.accelerator.current_stream(device)
        if given.get("async_op", True) and not is_barrier:
            stream = backend.stream
            stream.wait_stream(current)
            for tensor in every:
                tensor.record_stream(stream)
        with on_stream(stream), _inside_collective():
            written = _run_on_host(operator, given, backend)
            # With devices, `wait` waits for an event, but also does a `record_stream`, which a blocking call must not.
            future = torch.futures.Future(devices=[] if stream is current else [device])
            future.set_result(written or every)
        if is_barrier:
            current.synchronize()
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
        return (args[0], work) if len(schema.returns) == 2 else work

    return kernel


def _run_on_host(operator, given, backend):
    """Returns the tensors that it wrote."""
    c10d = torch.ops.c10d
    reads = _tensors({name: value for name, value in given.items() if not name.startswith("output")})
    writes = _tensors({name: value for name, value in given.items() if not name.startswith("input")})
    is_source = operator is c10d.broadcast_.default and given["root_rank"] == backend.rank()
    if is_source or operator in (c10d.barrier.default, c10d.send.default):
        writes = []
    copies = {id(tensor): torch.empty_like(tensor, device="cpu") for tensor in _tensors(given)}
    on_host = map_tensors(lambda tensor: copies[id(tensor)], given) | {"process_group": backend.on_host.boxed()}
    if operator in (c10d._allgather_base_.default, c10d._reduce_scatter_base_.default):
        on_host = map_tensors(torch.flatten, on_host)  # nccl takes any shape, and gloo cuts the first dimension
    for tensor in reads:
        torch._copy_from(tensor, copies[id(tensor)])  # unlike `copy_`, it leaves version counters alone
    if averages := "reduce_op" in given and given["reduce_op"].op() == int(dist.ReduceOp.AVG):
        on_host["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum: nccl divides floats before it, integers after
        for tensor in filter(torch.is_floating_point, reads):
            copies[id(tensor)].div_(backend.size())
    result = operator(*on_host.values())
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for tensor in writes:
        if averages and not tensor.is_floating_point():
            copies[id(tensor)].div_(backend.size(), rounding_mode="trunc")
        torch._copy_from(copies[id(tensor)], tensor)
    return writes


def _tensors(value):
    map_tensors((found := []).append, value)
    return found


@contextlib.contextmanager
def _inside_collective():
    load().sim_inside_collective(True)
    try:
        yield
    finally:
        load().sim_inside_collective(False)
