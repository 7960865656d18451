"""The `lockstep` command: inspect, verify and consolidate checkpoints, and plan a run."""

import argparse
import contextlib
import os
import pickle
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped,unused-ignore]

from lightning_lockstep.checkpoint import loading
from lightning_lockstep.checkpoint.files import single_file
from lightning_lockstep.checkpoint.files.export import write_safetensors
from lightning_lockstep.checkpoint.format import CheckpointError, Progress
from lightning_lockstep.checkpoint.participants import alone
from lightning_lockstep.checkpoint.plan import Entry, make_plan
from lightning_lockstep.checkpoint.state.modules import plain_name
from lightning_lockstep.checkpoint.storage.choice import storage_of
from lightning_lockstep.checkpoint.storage.fetching import at_hand
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.checkpoint.storage.staging import recover
from lightning_lockstep.checkpoint.stored import identity
from lightning_lockstep.cli import plan as plan_command
from lightning_lockstep.planner.rehearsal import Untraceable
from lightning_lockstep.trees import dotted, leaves


def main(argv: Sequence[str] | None = None) -> int:
    """The exit code: 0, or 1 after an error. Wrong arguments exit with 2."""
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"lockstep: error: {_explain(error, arguments)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lockstep", description="Look into, check and convert checkpoints, or plan a run."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("checkpoint", help="a checkpoint file or folder, or an fsspec URL")
        sub.set_defaults(run=run)
        return sub

    inspect = command("inspect", _inspect, "show what a checkpoint holds")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    command("verify", _verify, "check every byte against its checksum")
    consolidate = command("consolidate", _consolidate, "write one .ckpt file, or the weights as .safetensors")
    consolidate.add_argument("output", help="a name that ends in .safetensors gets the weights alone")
    consolidate.add_argument("--strip-prefix", metavar="PREFIX", help="keep the weights under PREFIX, and drop it")
    consolidate.add_argument("--key", help="the top-level key of the weights (default: state_dict, or model)")
    consolidate.add_argument("--force", action="store_true", help="replace the output if it exists")
    for sub in (inspect, consolidate):
        sub.add_argument("--trust", action="store_true", help="unpickle any object, which may run code")
    summary = "find the fastest way of sharding that fits a model onto some devices"
    plan = commands.add_parser("plan", help=summary, description=summary)
    plan.set_defaults(run=plan_command.run)
    plan_command.add_arguments(plan)
    return parser


def _verify(arguments: argparse.Namespace) -> None:
    with _verified(arguments) as (source, version):
        if version is None:
            print(f"{source.name}: no damage found, but lockstep did not write it, and not all of it has a checksum")
        else:
            print(f"{source.name}: whole, format {version}")


def _inspect(arguments: argparse.Namespace) -> None:
    with _verified(arguments) as (source, version):
        checkpoint = _read(source, arguments)
        files = source.files() if source.is_folder() else {"": source.size()}
        form = f"sharded folder of {len(files)} files" if source.is_folder() else "single file"
    size = _size(sum(files.values()))
    origin = "not written by lockstep" if version is None else f"format {version}"
    print(f"{source.name}: {form}, {size}, {origin}")
    width = max((len(str(key)) for key in checkpoint), default=0)
    for key, value in checkpoint.items():
        print(f"  {key!s:<{width}}  {_summary(key, value)}")
    for keys, leaf in leaves(checkpoint) if arguments.tensors else ():
        if isinstance(leaf, Tensor) and keys[0] != "lockstep":
            print(f"{dotted(keys)}  {str(leaf.dtype).removeprefix('torch.')}  {list(leaf.shape)}")


def _consolidate(arguments: argparse.Namespace) -> None:
    output = Location.of(arguments.output)
    weights_alone = output.path.lower().endswith(".safetensors")
    if not weights_alone and (arguments.strip_prefix or arguments.key):
        raise CheckpointError("--strip-prefix and --key need an output that ends in .safetensors.")
    if output.is_folder() or arguments.output.endswith("/"):
        raise CheckpointError(f"{output.name} is a folder. Name a file, such as {(output / 'model.safetensors').name}.")
    if output.exists() and not arguments.force:
        raise CheckpointError(f"{output.name} exists. Choose another name, or pass --force.")
    with _verified(arguments) as (source, _):
        checkpoint = _read(source, arguments)
    weights = _weights(checkpoint, arguments.key, arguments.strip_prefix) if weights_alone else None
    size = sum(
        leaf.nbytes for _, leaf in leaves(weights or checkpoint) if isinstance(leaf, Tensor) and not leaf.is_sparse
    )
    with _progress("writing") as progress, storage_of(output).new_file(output, size) as stream:
        if weights is None:
            _write_checkpoint(stream, checkpoint, progress)
        else:
            write_safetensors(stream, weights, progress)
    print(f"{output.name}: {_size(output.size())}" + ("" if weights is None else f", {len(weights)} tensors"))


def _write_checkpoint(stream: Any, checkpoint: dict[str, Any], progress: Progress) -> None:
    group = alone()
    plan = make_plan(checkpoint, checkpoint.keys(), group, spread=False)
    total = plan.nbytes

    def tensors() -> Iterator[tuple[Entry, Iterator[Tensor]]]:
        for entry in plan.entries:
            yield entry, entry.share(group)
            progress(entry.nbytes, total)

    single_file.write(stream, plan.skeleton, tensors())


def _weights(checkpoint: dict[str, Any], key: str | None, prefix: str | None) -> dict[str, Tensor]:
    candidates = [str(name) for name, value in checkpoint.items() if _tensors_in(value)]
    if key is None:
        key = next((name for name in ("state_dict", "model") if name in candidates), None)
    if key is None and len(candidates) == 1:
        key = candidates[0]
    if key not in candidates and (key is not None or candidates or not _tensors_in(checkpoint)):
        raise CheckpointError(f"Pass --key with the key of the weights. There are: {', '.join(candidates) or 'none'}.")
    weights = {plain_name(name): t for name, t in _tensors_in(checkpoint if key is None else checkpoint[key]).items()}
    if not prefix:
        return weights
    prefix = prefix.removesuffix(".") + "."
    kept = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
    if not kept:
        starts = dict.fromkeys(name.partition(".")[0] for name in weights)
        raise CheckpointError(f"No weight's name begins with {prefix!r}. They begin with: {', '.join(starts)}.")
    if left_out := [name for name in weights if not name.startswith(prefix)]:
        print(f"Leaving out {len(left_out)} tensors outside {prefix!r}, such as {left_out[0]}.", file=sys.stderr)
    return kept


def _tensors_in(value: Any) -> dict[str, Tensor]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {name: item for name, item in items if isinstance(name, str) and isinstance(item, Tensor)}


@contextlib.contextmanager
def _verified(arguments: argparse.Namespace) -> Iterator[tuple[Location, int | None]]:
    source = Location.of(arguments.checkpoint)
    recover(source)
    with contextlib.ExitStack() as stack:
        with _progress("fetching") as progress:
            source = stack.enter_context(at_hand(source, alone(), progress))
        with _progress("verifying") as progress:
            version = loading.verify(source, progress)
        yield source, version


def _read(source: Location, arguments: argparse.Namespace) -> dict[str, Any]:
    checkpoint = loading.read(source, weights_only=not arguments.trust)
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{source.name} holds a {type(checkpoint).__name__}, and a checkpoint is a dict.")
    return checkpoint


def _summary(key: object, value: Any) -> str:
    if key == "lockstep" and isinstance(value, dict):
        return f"what each of {len(value['ranks'])} ranks needs to resume"
    found = [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]
    if not found:
        text = repr(value)
        return text if len(text) <= 80 else f"{text[:77]}..."
    distinct = {identity(tensor): tensor for tensor in found if not tensor.is_sparse}.values()
    elements, size = sum(t.numel() for t in distinct), sum(t.nbytes for t in distinct)
    return f"{len(found)} tensors, {elements:,} elements, {_size(size)}"


def _size(count: int) -> str:
    unit = min((max(count, 1).bit_length() - 1) // 10, 4)
    return f"{count / 1024**unit:.1f} {'BKMGT'[unit]}iB" if unit else f"{count} B"


@contextlib.contextmanager
def _progress(doing: str) -> Iterator[Progress]:
    """A bar appears once the work has taken a second."""
    with tqdm(desc=doing, unit="B", unit_scale=True, unit_divisor=1024, delay=1, mininterval=0.5) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done)

        yield advance


def _explain(error: Exception, arguments: argparse.Namespace) -> str:
    if "model" in arguments:
        is_ours = type(error) in (ValueError, Untraceable)
        return str(error) if is_ours else f"Could not plan {arguments.model}. {type(error).__name__}: {error}"
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return (
            f"{arguments.checkpoint} holds a {found[1]}, and unpickling it could run code. "
            "If you trust where it comes from, pass --trust."
        )
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else "")
    if isinstance(error, CheckpointError):
        return str(error)
    return f"Could not handle {arguments.checkpoint}. {type(error).__name__}: {error}"
