"""A c10d backend for the device alone. It orders its work on streams, and records it, as nccl does."""

import collections
import functools
import os
import pickle
import threading
import types

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native

from tests.support.simulator.communicator import Communicator
from tests.support.simulator.library import kernels, map_tensors
from tests.support.simulator.runtime import on_stream

# Each operator, with its name in the flight recorder.
_COLLECTIVES = {
    "allreduce_": "all_reduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "gather_": "gather",
    "scatter_": "scatter",
    "barrier": "all_reduce_barrier",
    "send": "send",
    "recv_": "recv",
    "alltoall_": "all_to_all",
    "alltoall_base_": "all_to_all",
    "allgather_": "all_gather",
    "_allgather_base_": "_all_gather_base",
    "allgather_into_tensor_coalesced_": "all_gather_into_tensor_coalesced",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_tensor_coalesced",
}
_backends = []  # keeps their Python halves alive


class Backend(native._ProcessGroupWrapper):
    """It is registered for sim alone, so a CPU tensor finds no backend, as under nccl.

    Its base is the only backend besides gloo's that Python can derive from. None of the base's collectives is used.
    """

    Options = types.SimpleNamespace
    options = None

    def __init__(self, store, rank, size, timeout):
        self.communicator = Communicator(store, rank, size, getattr(timeout, "_timeout", timeout))
        super().__init__(self.communicator.gloo, self.communicator.gloo)
        self.stream = None
        self.collectives_begun = 0
        _backends.append(self)

    @property
    def wrapped_pg(self):
        """What torch splits a new group from. Ranks outside that group call this method."""
        return types.SimpleNamespace(perform_nocolor_split=lambda device: None)

    def _get_sequence_number_for_group(self):
        return self.collectives_begun

    def record(self, group, name):
        """Add a collective to the flight recorder, and return its entry."""
        is_p2p = name in ("send", "recv")
        self.collectives_begun += not is_p2p
        thread = threading.current_thread()
        entry = {
            "process_group": (group.group_name, group.group_desc),
            "collective_seq_id": self.collectives_begun,
            "profiling_name": f"nccl:{name}",
            "is_p2p": is_p2p,
            "state": "scheduled",
            "retired": False,
            "thread_id": str(thread.ident),
            "thread_name": _system_name(),
        }
        _recorder().append(entry)
        return entry


@functools.cache
def _recorder():
    return collections.deque(maxlen=int(os.environ.get("TORCH_FR_BUFFER_SIZE", 2000)))


def _system_name():
    if not hasattr(thread := threading.current_thread(), "system_name"):
        with open("/proc/thread-self/comm") as file:
            thread.system_name = file.read().strip()
    return thread.system_name


def _dump_recorded(with_collectives, with_stacks, only_active):
    entries = [entry for entry in _recorder().copy() if not (only_active and entry["state"] == "completed")]
    return pickle.dumps({"entries": entries})


def install(name):
    if name == "nccl":
        c10d = dist.distributed_c10d
        c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL = True, Backend
        if hasattr(native, "FlightRecorderHook"):  # such a torch looks nccl up among the registered backends
            dist.Backend.register_backend(name, Backend, devices=["sim"])
        torch.cuda.nccl.version = lambda: (2, 27, 0)  # torch asks when a collective raises
        dist.Backend.backend_capability[name], dist.Backend.default_device_backend_map["sim"] = ["sim"], name
    else:
        dist.Backend.register_backend(name, Backend, devices=["sim"])
    native._dump_nccl_trace = _dump_recorded
    # torch's C++ would call these on the base, and not on our class.
    _take_over("shutdown", lambda group, backend: backend.communicator.destroy())
    _take_over("abort", lambda group, backend: backend.communicator.abort())
    _take_over("split_group", _split)
    c10d_kernels = kernels("c10d")
    for collective, recorded_as in _COLLECTIVES.items():
        kernel = _kernel_for(getattr(torch.ops.c10d, collective).default, recorded_as)
        c10d_kernels.impl(collective, kernel, allow_override=True)


def _take_over(name, ours):
    """Replace a method of the process groups that have our backend."""
    stock = getattr(dist.ProcessGroup, name)

    def method(group, *args, **kwargs):
        backend = group._get_backend(torch.device("sim")) if torch.device("sim") in group._device_types else None
        return ours(group, backend, *args, **kwargs) if isinstance(backend, Backend) else stock(group, *args, **kwargs)

    setattr(dist.ProcessGroup, name, method)


def _split(parent, backend, ranks, timeout, group_name, group_desc, **options):
    if parent.rank() not in ranks:
        return None
    store = dist.PrefixStore(f"{group_name}/", parent.get_group_store())
    place = ranks.index(parent.rank()), len(ranks)
    group = dist.ProcessGroup(store, *place)
    kind = dist.ProcessGroup.BackendType.NCCL if parent.name() == "nccl" else dist.ProcessGroup.BackendType.CUSTOM
    group._register_backend(torch.device("sim"), kind, Backend(store, *place, timeout))
    group._set_default_backend(kind)
    group._set_group_name(group_name)
    group._set_group_desc(group_desc or "undefined")
    return group


def _kernel_for(operator, recorded_as):
    """It works on the current stream or, if asynchronous, on the group's own, which `wait` then waits for."""
    schema, is_barrier = operator._schema, operator is torch.ops.c10d.barrier.default

    @torch.compiler.disable
    @torch.no_grad()
    def kernel(*args):
        given = {a.name: args[i] if i < len(args) else a.default_value for i, a in enumerate(schema.arguments)}
        group = dist.ProcessGroup.unbox(given["process_group"])
        backend = group._get_backend(torch.device("sim"))
        if backend.communicator.is_aborted:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {group.rank()}.")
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
        with on_stream(stream):
            reads, writes = _reads_and_writes(operator, given, group.rank())
            start = _on_host(operator, given, reads, writes, backend.communicator)
            backend.communicator.launch(device, reads, writes, start, backend.record(group, recorded_as))
            # With devices, `wait` waits for an event, but also does a `record_stream`, which a blocking call must not.
            future = torch.futures.Future(devices=[] if stream is current else [device])
            future.set_result(writes or every)
        if is_barrier:
            current.synchronize()
        work = native._create_work_from_future(future).boxed()
        return (args[0], work) if len(schema.returns) == 2 else work

    return kernel


def _reads_and_writes(operator, given, rank):
    c10d = torch.ops.c10d
    reads = _tensors({name: value for name, value in given.items() if not name.startswith("output")})
    writes = _tensors({name: value for name, value in given.items() if not name.startswith("input")})
    is_source = operator is c10d.broadcast_.default and given["root_rank"] == rank
    if is_source or operator in (c10d.barrier.default, c10d.send.default):
        writes = []
    return reads, writes


def _on_host(operator, given, reads, writes, communicator):
    """The function that has gloo make this collective. It keeps no tensor of the device, which would be freed late."""
    c10d = torch.ops.c10d
    size = communicator.gloo.size()
    with torch.inference_mode(False):  # gloo's threads write to these, and to the views that it takes of them
        copies = {id(tensor): torch.empty_like(tensor, device="cpu") for tensor in _tensors(given)}
    inputs = [copies[id(tensor)] for tensor in reads]
    outputs = [copies[id(tensor)] for tensor in writes]
    arguments = map_tensors(lambda tensor: copies[id(tensor)], given) | {"process_group": communicator.on_host.boxed()}
    if operator in (c10d._allgather_base_.default, c10d._reduce_scatter_base_.default):
        arguments = map_tensors(torch.flatten, arguments)  # nccl takes any shape, and gloo cuts the first dimension
    if averages := "reduce_op" in given and given["reduce_op"].op() == int(dist.ReduceOp.AVG):
        arguments["reduce_op"] = torch.classes.c10d.ReduceOp()  # a sum: nccl divides floats before it, integers after

    def start(aliases):
        for copy, alias in zip(inputs, aliases, strict=False):
            copy.copy_(alias)
            if averages and copy.is_floating_point():
                copy.div_(size)

        def deliver():
            for copy, alias in zip(outputs, aliases[len(inputs) :], strict=True):
                if averages and not copy.is_floating_point():
                    copy.div_(size, rounding_mode="trunc")
                alias.copy_(copy)

        with torch.inference_mode(False):
            result = operator(*arguments.values())
        return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result), deliver

    return start


def _tensors(value):
    map_tensors((found := []).append, value)
    return found
