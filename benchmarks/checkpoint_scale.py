"""How a checkpoint's cost grows with the ranks, and what it costs on S3. Run `python -m benchmarks.checkpoint_scale`.

Linux only, as it reads the loopback interface's counter. Nothing else may use that interface meanwhile.
"""

import gc
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_lockstep.checkpoint import assignment
from lightning_lockstep.checkpoint.contents import list_contents, make_offers
from lightning_lockstep.checkpoint.files import folder_reader, folder_writer
from lightning_lockstep.checkpoint.loading import open_checkpoint
from lightning_lockstep.checkpoint.participants import all_ranks
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.stored import in_memory
from lightning_lockstep.comm import messages
from lightning_lockstep.layout import Box
from tests.checkpoint.helpers import FORMS, save, sharded, version
from tests.support import s3
from tests.support.ranks import rank, run_ranks

ROWS = 560_000  # 32 MiB
BLOCK = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
LLAMA_8B = [(128256, 4096), *[*BLOCK, (4096,), (4096,)] * 32, (4096,), (128256, 4096)]


def rows_of(shape, rank, ranks):
    step = -(-shape[0] // ranks)
    start = min(rank * step, shape[0])
    return Box((start, *[0] * len(shape[1:])), (min(step, shape[0] - start), *shape[1:]))


class FirstOfMany:
    """Rank 0 of a group. The others' messages are made beforehand, and only unpacked while the clock runs."""

    rank = 0

    def __init__(self, size, offers):
        self.size = size
        specs = {keys: spec for keys, (spec, _) in offers.items()}
        self._answers = []
        for other in range(size):
            theirs = {keys: (spec, rows_of(spec.shape, other, size)) for keys, spec in specs.items()}
            self._answers.append(assignment.boxes_held(specs, theirs))

    def gather_objects(self, value):
        own = messages.dumps(value)
        if isinstance(value, bytes):
            return list(self._answers)
        # The others send the same digests and verdicts. Only rank 0 has results to send.
        others = messages.dumps(value._replace(result=None)) if "result" in value._fields else own
        return messages.loads_each([own, *[others] * (self.size - 1)])


def timed(action, *args):
    start, result = time.perf_counter(), action(*args)
    return time.perf_counter() - start, result


def seconds_for(ranks):
    """The weights and AdamW's moments. Returns the seconds of two listings, and of writing and reading the index."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def shard(shape):
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            torch.empty(rows_of(shape, 0, ranks).sizes), mesh, [Shard(0)], shape=torch.Size(shape), stride=stride
        )

    checkpoint = {
        "state_dict": {f"weight{index}": shard(shape) for index, shape in enumerate(LLAMA_8B)},
        "moments": [{"exp_avg": shard(shape), "exp_avg_sq": shard(shape)} for shape in LLAMA_8B],
    }
    group = FirstOfMany(ranks, make_offers(checkpoint, (), True, True)[0])
    gc.freeze()  # or a collection that walks the imported modules lands in one timing or another
    first, contents = timed(list_contents, checkpoint, (), group, True)
    later = statistics.median(timed(list_contents, checkpoint, (), group, True)[0] for _ in range(5))
    room = 2**40
    spans = {number: (number, room // 2**12) for number in range(len(contents.entries))}
    written = [({f"__{rank}_0.distcp": (room, "")}, spans) for rank in range(ranks)]
    with tempfile.TemporaryDirectory() as name:
        writing, index = timed(folder_writer.write_index, Location.of(name), "", contents, written)
        Path(name, "manifest.json").write_bytes(index.manifest)
        return first, later, writing, timed(folder_reader.read, Location.of(name), True)[0]


def sent_for_one_file(path):
    def carried():
        all_ranks("counting")
        line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if "lo:" in line)
        return int(line.partition(":")[2].split()[0])

    checkpoint, before = sharded(version(1, ROWS)), carried()
    save(checkpoint, path, "full")
    return (carried() - before) / path.stat().st_size


def on_s3(server, path, form):
    save(checkpoint := sharded(version(1, ROWS)), path, form)
    rank() or server.take_requests()
    save(checkpoint, path, form)
    requests = rank() or len(server.take_requests())
    size = sum(
        tensor.nbytes for tensor in in_memory(open_checkpoint(path, all_ranks("load"), True))["state_dict"].values()
    )
    all_ranks("counting")
    return requests, rank() or sum(request.downloaded for request in server.take_requests()) / size


def main():
    torch.set_num_threads(1)
    print("| Figure | Measured | Limit |\n| --- | --- | --- |")

    def row(name, value, limit=None):
        verdict = "" if limit is None else f"{limit:.3g}" + ("" if value <= limit else ", missed")
        print(f"| {name} | {value:.3g} | {verdict} |", flush=True)

    for ranks, limit in [(4, 0.85), (8, 1)]:
        with tempfile.TemporaryDirectory() as folder:
            row(
                f"One file on {ranks} ranks: bytes sent / its size",
                run_ranks(ranks, sent_for_one_file, Path(folder, "a"))[0],
                limit,
            )
    limits = (5, 0.5, None, None)
    for ranks in (256, 1024):
        seconds = run_ranks(1, seconds_for, ranks, init=False, limit=900)[0]
        names = ("first listing", "later listing", "writing the index", "reading the index")
        for name, value, limit in zip(names, seconds, limits, strict=True):
            row(f"An 8B model on {ranks} ranks: {name}, s", value, limit)
        limits = (5 * seconds[0], 5 * seconds[1], None, None)
    with s3.running() as server:
        os.environ.update(server.environment)
        for form in FORMS:
            requests, downloaded = run_ranks(2, on_s3, server, f"{server.new_bucket(form)}/a", form)[0]
            row(f"32 MiB on S3, {form}, 2 ranks: requests to replace it", requests)
            row("The same: bytes downloaded by a load / bytes needed", downloaded, 1.2)


if __name__ == "__main__":
    main()
