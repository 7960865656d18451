"""`lockstep plan`: which way of sharding fits a model onto some devices, worked out without them."""

import argparse
import contextlib
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_lockstep.planner.choice import Choice, Planner
from lightning_lockstep.planner.estimate import table
from lightning_lockstep.planner.experts import ROUTING_MARGIN
from lightning_lockstep.planner.limits import MemoryLimit, in_words
from lightning_lockstep.planner.options import PlanOptions
from lightning_lockstep.planner.shortfall import spelt_out
from lightning_lockstep.planner.speeds import Speeds
from lightning_lockstep.planner.step import tensors_in
from lightning_lockstep.planner.trace import Untraceable
from lightning_lockstep.sharding.setup.policies import repeated_blocks
from lightning_lockstep.strategies.planning.estimate import predict_offline

_PRECISIONS = ("bf16-mixed", "16-mixed", "bf16-true", "32-true")
_LONGEST_DEFAULT = 2048
_NO_ACTIVATIONS = (
    "--defer-logits, --context-parallel-size and --recomputed-blocks change only the activations. To count those, "
    "pass --sequence-length or --input-shape."
)
_HEADINGS = ("", "state", "logits", "blocks recomputed", "peak", "fits", "step time", "largest batch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face config.json, its folder or its name, or module:callable that builds a model")
    add("--devices", type=_count, required=True, metavar="N", help="the number of devices in all")
    add("--memory", required=True, metavar="SIZE", help="what each device may use, such as 72GB")
    add("--devices-per-node", type=_count, default=8, metavar="N", help="(default: 8)")
    add("--batch-size", type=_count, metavar="N", help="for each device (default: 1, or that of example_input_array)")
    shape = parser.add_mutually_exclusive_group().add_argument
    shape(
        "--sequence-length",
        type=_count,
        metavar="N",
        help=f"for tokens (default: the config's, up to {_LONGEST_DEFAULT})",
    )
    shape("--input-shape", type=_shape, metavar="SHAPE", help="for floats: one sample's, such as 3,224,224")
    add("--precision", type=str.lower, choices=_PRECISIONS, default="bf16-mixed", help="(default: bf16-mixed)")
    add("--accumulate-grad-batches", type=_count, default=1, metavar="N")
    add(
        "--defer-logits",
        action=argparse.BooleanOptionalAction,
        help="compute the logits in chunks (default: where it helps)",
    )
    add(
        "--context-parallel-size",
        type=_count,
        default=1,
        metavar="N",
        help="the devices that share a batch, and divide its tokens (default: 1)",
    )
    add(
        "--tensor-parallel-size",
        type=_count,
        metavar="N",
        help="the devices that share a batch, and split the layers (default: 1)",
    )
    add(
        "--tensor-parallel-plan",
        type=_style,
        nargs="+",
        action="extend",
        metavar="PATTERN=STYLE",
        help="such as 'mlp.up=colwise' 'mlp.down=rowwise' (default: the model's own tp_plan)",
    )
    add("--expert-parallel", action="store_true", help="send the tokens to the devices that hold their experts")
    add(
        "--recomputed-blocks",
        type=_blocks,
        metavar="N",
        help="a number or 'all', for activation_checkpointing_policy (default: as few as fit)",
    )
    add(
        "--accelerator",
        type=str.lower,
        choices=("cuda", "cpu"),
        default="cuda",
        help="(default: cuda, which needs no GPU)",
    )
    add(
        "--tflops",
        type=_count,
        default=round(Speeds.flops / 1e12),
        metavar="N",
        help="what a device achieves (default: %(default)s)",
    )
    add(
        "--network",
        type=_count,
        default=round(8 * Speeds.network / 1e9),
        metavar="GBIT",
        help="a node's Gbit/s (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    """Print a table of the ways of sharding, and the fastest that fits. If none does, it raises a ValueError."""
    MemoryLimit.parse(arguments.memory, "--memory", takes_percent=False)
    devices = arguments.devices
    per_node = min(devices, arguments.devices_per_node)
    if devices % per_node:
        raise ValueError(f"{devices} devices do not fill nodes of {per_node}. Pass --devices-per-node.")
    with torch.device("meta"):
        module, example = _build(arguments)
    if not any(parameter.numel() for parameter in module.parameters()):
        raise ValueError(f"{type(module).__name__} has no parameters, so there is nothing to plan for.")
    if arguments.precision == "bf16-true":
        module.to(torch.bfloat16)
    precision = None if arguments.precision.endswith("true") else arguments.precision
    given = _options(arguments, module)
    if example is None and any(given.for_activations.values()):
        raise ValueError(_NO_ACTIVATIONS)
    predictor, limit = predict_offline(
        module,
        example,
        given,
        devices,
        per_node,
        precision,
        arguments.accelerator,
        arguments.memory,
        arguments.accumulate_grad_batches,
        is_batch=False,
    )
    step = predictor.step
    if arguments.batch_size:
        step.example = step.batch(arguments.batch_size, lambda tensor: tensor)
    planner = Planner(predictor, limit, Speeds(flops=1e12 * arguments.tflops, network=1e9 * arguments.network / 8))
    workload = _describe(step.example, given.ranks_per_batch)
    try:
        choices = planner.best_of_each()
    except Untraceable as error:
        workload = (
            f"its state alone.\nActivations are not counted, as it does not run on {workload}, without data "
            f"({error.__cause__ or error}).\nCheck --input-shape or --sequence-length, or call lockstep.estimate with "
            "an example of your own."
        )
        step.example = None
        choices = planner.best_of_each()
    best = planner.choose() if any(map(planner.fits, choices)) else None

    count = sum(parameter.numel() for parameter in module.parameters())
    print(f"{type(module).__name__}, {count:,} parameters, {arguments.precision}, {workload}")
    print(f"{devices} devices of {in_words(limit)}, {per_node} a node\n")
    print(table([_HEADINGS, *(_row(planner, choice, best) for choice in choices)]))
    print("\nSizes are for one device. The largest batches are with no block, and with every block, recomputed.")
    if given.expert_parallel:
        print(f"Peaks leave room for a device whose experts get {ROUTING_MARGIN} times an even share of the picks.")
    if predictor.uses_of_whole_logits:
        print(f"Deferring the logits saves little, as `{min(predictor.uses_of_whole_logits)}` needs them whole.")
    if best is None:
        raise ValueError(planner.shortfall(min(choices, key=lambda choice: choice.peak)))
    chosen = best.arguments | given.for_activations | given.for_weights
    print(f"The fastest plan that fits is\n  FSDPStrategy({spelt_out(chosen)})")


def _options(arguments: argparse.Namespace, module: nn.Module) -> PlanOptions:
    """The options that the user has fixed."""
    count = arguments.recomputed_blocks
    return PlanOptions(
        activation_checkpointing_policy=len(repeated_blocks(module)) if count == "all" else count,
        defer_logits=arguments.defer_logits,
        context_parallel_size=arguments.context_parallel_size,
        tensor_parallel_size=arguments.tensor_parallel_size,
        tensor_parallel_plan=arguments.tensor_parallel_plan and dict(arguments.tensor_parallel_plan),
        expert_parallel=arguments.expert_parallel,
    )


def _row(planner: Planner, choice: Choice, best: Choice | None) -> tuple[str, ...]:
    """The cells of one plan, under `_HEADINGS`. Its step time is relative to that of the `best`."""
    predictor = planner.predictor
    options = planner.options(choice.arguments)
    name = choice.arguments["sharding_strategy"]
    if "reshard_after_forward" in choice.arguments:
        name += ", by node"
    if options.offloads:
        name += ", offloaded"
    logits = ""
    if options.defer_logits:
        logits = "deferred"
    elif predictor.has_head:
        logits = "whole"
    step_time = ""
    if best is not None and planner.fits(choice) and not options.offloads:
        step_time = f"{choice.seconds / best.seconds:.2f}"
    largest_batches = []
    if predictor.has_example:
        for recomputed in (0, len(predictor.blocks)):
            rows = predictor.largest_batch(predictor.recomputing(options, recomputed), planner.limit)
            largest_batches.append("?" if rows is None else f"{rows:,}")
    return (
        name,
        in_words(predictor.footprint(options).state(predictor.update.states)),
        logits,
        f"{options.activation_checkpointing_policy or 0} of {len(predictor.blocks)}",
        in_words(choice.peak),
        "yes" if planner.fits(choice) else "no",
        step_time,
        " / ".join(largest_batches),
    )


def _build(arguments: argparse.Namespace) -> tuple[nn.Module, object]:
    """Build the model that the user has named, and an example for it, or None."""
    name = arguments.model.strip()
    if re.search(r"\.py(:|$)", name):
        raise ValueError(f"{name} names a file. Name a module and a class or function in it, as in my_models.gpt:GPT.")
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        return _from_config(os.path.expanduser(name), arguments)
    sys.path.insert(0, os.getcwd())  # as under `python -m`
    found = pkgutil.resolve_name(name)
    module = found if isinstance(found, nn.Module) else found()
    if not isinstance(module, nn.Module):
        raise ValueError(f"{name} gave a {type(module).__name__}. Name a model's class, or a function that builds one.")
    configure_model = getattr(module, "configure_model", None)
    if configure_model is not None:
        configure_model()
    example = _input(arguments, arguments.sequence_length, arguments.input_shape)
    if example is None:
        return module, getattr(module, "example_input_array", None)
    return module, example


def _from_config(name: str, arguments: argparse.Namespace) -> tuple[nn.Module, object]:
    """Like `_build`, for a Hugging Face config."""
    try:
        import transformers
    except ImportError:
        raise ValueError("A Hugging Face config needs `pip install transformers`.") from None
    if name.endswith(".json") and not Path(name).exists():
        raise ValueError(f"There is no file {name}.")
    config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.use_cache = False  # it serves generation, and keeps tensors of blocks that recompute
    model_class = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if model_class is None:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model_class = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config
    module = model_class(config).float().train()
    if module.main_input_name == "input_ids":
        length = min(getattr(config, "max_position_embeddings", _LONGEST_DEFAULT), _LONGEST_DEFAULT)
        tokens = _input(arguments, arguments.sequence_length or length, arguments.input_shape)
        example = {"input_ids": tokens}
        if config.is_encoder_decoder:
            example["decoder_input_ids"] = tokens
        if module.can_generate():
            example["labels"] = tokens
        return module, example
    side = getattr(config, "image_size", None)
    shape = (getattr(config, "num_channels", 3), side, side) if isinstance(side, int) else None
    inputs = _input(arguments, arguments.sequence_length, arguments.input_shape or shape)
    return module, None if inputs is None else {module.main_input_name: inputs}


def _input(arguments: argparse.Namespace, length: int | None, shape: tuple[int, ...] | None) -> torch.Tensor | None:
    """A batch of token sequences of `length`, or of floats with samples of `shape`. None if neither is known."""
    rows = arguments.batch_size or 1
    dtype = torch.bfloat16 if arguments.precision == "bf16-true" else torch.float32
    if length and not arguments.input_shape:
        return torch.zeros(rows, length, dtype=torch.long)
    return torch.zeros(rows, *shape, dtype=dtype) if shape else None


def _describe(example: object, ranks_per_batch: int) -> str:
    if example is None:
        return "its state alone. To count activations, pass --sequence-length or --input-shape."
    owner = "a device" if ranks_per_batch == 1 else f"for each {ranks_per_batch} devices"
    return f"a batch of {' x '.join(map(str, tensors_in(example)[0].shape))} {owner}"


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        count = int(text)
        if count > 0:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")


def _blocks(text: str) -> int | str:
    word = text.strip().lower()
    if word.isdecimal():
        return int(word)
    if word != "all":
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'all'")
    return word


def _style(text: str) -> tuple[str, str]:
    pattern, _, style = text.partition("=")
    if not (pattern and style):
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=STYLE, such as 'mlp.up=colwise'")
    return pattern, style


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split(r"[,x ]+", text.lower().strip("()[] "))))
