"""Who is compared with whom, for how long, and the limits that we hold ourselves to on CPU."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import first_step, metrics, planner, quality
from benchmarks.figures import (
    Figure,
    Reading,
    activations_ratio,
    all_reduces_a_block,
    all_to_alls,
    all_to_alls_a_block,
    bytes_ratio,
    counting_error,
    extra_milliseconds,
    growth,
    host_ratio,
    loss_gap,
    memory_over_estimate,
    memory_over_share,
    memory_ratio,
    metered_ratio,
    outlives,
    rounds,
    step_over_link_time,
    step_ratio,
)
from benchmarks.runner import Contestant
from benchmarks.works import (
    COMPUTE_HEAVY,
    CONVNET,
    HOST_BOUND,
    LANGUAGE_MODEL,
    LONG,
    MLP,
    NARROW,
    NARROW_CONVNET,
    RECORDED,
    TENFOLD,
    WIDE,
    long_work,
    mixture,
    narrow_llama,
    wide_llama,
)

OURS = ("ddp", "full-shard")


@dataclass(frozen=True)
class Suite:
    """With `fresh`, ranks are not forked, and their peak memory counts.

    Where a lap takes many seconds, one `warm_up` turn does: the median sets aside a slow second step. A `study` gives
    readings that do not come from one round of turns.
    """

    title: str
    contestants: dict[str, Contestant]
    figures: list[Figure]
    laps: int
    warm_up: int = 2
    fresh: bool = False
    study: Callable[[], list[Reading]] = list


def enter(*methods, tag="", **setting):
    """Contestants by name: the method's, and then the tag."""
    return {method + tag: Contestant(method, **setting) for method in methods}


def _split(*methods, size, tag="", **setting):
    """Contestants on the native path, whose `size` ranks divide the tokens of one batch."""
    return enter(*methods, tag=f"@split-{size}{tag}", ranks=size, context_parallel_size=size, native=True, **setting)


def _sliced(*methods, tag, work=None, **setting):
    """Contestants on the native path, whose two ranks divide the layers. The tag names the default work."""
    return enter(*methods, tag=tag, work=work or _TENSOR_WORKS[tag], tensor_parallel_size=2, native=True, **setting)


def _routed(tokens, **setting):
    """The three ways to train a mixture of experts, on the native path."""
    methods = ("expert-parallel", "transformers-experts", "full-shard")
    return enter(*methods, tag=f"@{tokens}", work=mixture(tokens), native=True, **setting)


def _safeguards(ranks):
    """Milliseconds on small models, where they stand clear of the noise. Sharding has more checks with more blocks."""
    return Suite(
        f"Default safeguards against none on {ranks} ranks: the MLP, and a GPT of 8 blocks of width 16",
        enter(*OURS, *_UNGUARDED, tag="@mlp", ranks=ranks, work=MLP)
        | enter("full-shard", "full-shard-unguarded", tag="@narrow", ranks=ranks, work=NARROW),
        [extra_milliseconds(f"{method}@mlp", f"{method}-unguarded@mlp", 1.0) for method in OURS]
        + [extra_milliseconds("full-shard@narrow", "full-shard-unguarded@narrow")],
        laps=160 // ranks,
    )


def _more_ranks(ranks):
    return Suite(
        f"The reference work on {ranks} ranks against 2",
        enter(*OURS) | enter("floor", *OURS, tag=f"@{ranks}", ranks=ranks),
        [step_ratio(f"{method}@{ranks}", f"floor@{ranks}") for method in OURS]
        + [growth(f"{method}@{ranks}", method) for method in OURS],
        laps=7,
        warm_up=1,
    )


def _tenfold(method):
    # One method at a time, and no floor, so that 16 GB of memory are enough.
    return Suite(
        f"Ten times the parameters (20 blocks of width 1024) under {method}",
        enter(method) | enter(method, tag="@tenfold", work=TENFOLD),
        [growth(f"{method}@tenfold", method)],
        laps=3,
    )


def _batchnorm(title, laps, **setting):
    per_rank = [f"{method}-per-rank" for method in OURS]
    return Suite(
        f"BatchNorm over the whole batch against each rank's own: {title}",
        enter(*OURS, *per_rank, "lightning-ddp", "lightning-ddp-synced", **setting),
        [
            *map(step_ratio, OURS, per_rank),
            *map(extra_milliseconds, OURS, per_rank),
            step_ratio("ddp", "lightning-ddp"),
            step_ratio("ddp", "lightning-ddp-synced"),
            rounds("ddp"),
        ],
        laps=laps,
        warm_up=6,
    )


_UNGUARDED = ("ddp-unguarded", "full-shard-unguarded")
_COMPRESSED = ("ddp-fp16", "ddp-int8", "ddp-powersgd", "full-shard-int8", "hybrid-powersgd")
_COMPILED = ("ddp-compiled", "full-shard-compiled")
_DEFERRED_AND_NOT = ("full-shard-deferred", "full-shard", "lightning-fsdp2")
_OPTIONAL_PEERS = ("fsdp1", "zero-2", "zero-3")
_TENSOR_PEERS = ("lightning-tensor", "transformers-tensor")
_TENSOR_WORKS = {
    "@64": narrow_llama(),
    "@512": wide_llama(blocks=4, tokens=128, batch=2),
    "@512-short": wide_llama(blocks=8, tokens=16, batch=1),
}
# Less than weights, gradients and moments, which every DDP rank holds whole.
_MEMORY_CAP = int(0.95 * WIDE.state_bytes())

SUITES = {
    "reference": Suite(
        "The reference work: 8 blocks of width 512, 128 tokens a rank, 2 ranks on one host",
        enter("floor", "ddp", "full-shard", "shard-grad-op", "lightning-ddp", "lightning-fsdp2")
        | enter("lightning-ddp-views", "lightning-fsdp2-no-reshard", *_OPTIONAL_PEERS, laps=9),
        [
            step_ratio("ddp", "floor", 1.08),
            step_ratio("full-shard", "floor", 1.15),
            step_ratio("shard-grad-op", "floor", 1.05),
            step_ratio("ddp", "lightning-ddp", 0.90),
            step_ratio("ddp", "lightning-ddp-views"),
            step_ratio("full-shard", "lightning-fsdp2", 0.68),
            step_ratio("shard-grad-op", "lightning-fsdp2-no-reshard", 0.72),
            step_ratio("full-shard", "fsdp1"),
            step_ratio("shard-grad-op", "zero-2"),
            step_ratio("full-shard", "zero-3"),
        ],
        laps=25,
    ),
    "compute-heavy": Suite(
        "The reference model with 1,024 tokens a rank",
        enter("floor", *OURS, "lightning-ddp", "lightning-fsdp2", work=COMPUTE_HEAVY),
        [step_ratio("ddp", "lightning-ddp"), step_ratio("full-shard", "lightning-fsdp2")],
        laps=15,
        warm_up=1,
    ),
    "host-bound": Suite(
        "32 blocks of width 16 on torch's own collectives: the host's work, which a fast GPU would wait for",
        enter(*OURS, *_UNGUARDED, "lightning-ddp", "lightning-fsdp2", work=HOST_BOUND, native=True),
        [
            step_ratio("full-shard", "lightning-fsdp2", 0.60),
            step_ratio("ddp", "lightning-ddp", 1.02),
            host_ratio("full-shard", "lightning-fsdp2"),
            host_ratio("ddp", "lightning-ddp"),
            *(step_ratio(method, f"{method}-unguarded") for method in OURS),
            rounds("ddp", 3),
            rounds("full-shard", 4),
        ],
        laps=200,
        warm_up=6,  # until the ranks have learned the order of their calls
    ),
    "host-bound-unpinned": Suite(
        "The host-bound work, with the ranks free to run on any core",
        enter(*OURS, "lightning-ddp", "lightning-fsdp2", work=HOST_BOUND, native=True, pinned=False),
        [step_ratio("full-shard", "lightning-fsdp2", 0.70), step_ratio("ddp", "lightning-ddp", 1.02)],
        laps=200,
        warm_up=6,
    ),
    "recorded": Suite(
        "The host-bound work with a logged perplexity, for which each step is recorded",
        enter("ddp", "lightning-ddp", work=RECORDED, native=True),
        [step_ratio("ddp", "lightning-ddp")],
        laps=100,
        warm_up=6,
    ),
    "batchnorm": _batchnorm("16 convolutions of width 64, 16 images of 32 x 32 a rank", 15, work=CONVNET),
    "batchnorm-host-bound": _batchnorm(
        "32 convolutions of width 8 on torch's own collectives", 100, work=NARROW_CONVNET, native=True
    ),
    "first-step": Suite("The first step of 320 blocks of width 16", {}, [], 0, study=first_step.readings),
    "metrics": Suite("AUROC after 5,000 batches on each of two ranks", {}, [], 0, study=metrics.readings),
    "muon": Suite(
        "Muon's step alone, on the matrices of the reference model's blocks",
        enter("muon-alone", ranks=1) | enter("muon-ddp", "muon-full-shard", "muon-fsdp2"),
        [
            step_ratio("muon-full-shard", "muon-alone", 0.60),
            step_ratio("muon-ddp", "muon-alone", 0.60),
            step_ratio("muon-full-shard", "muon-fsdp2", 1.00),
        ],
        laps=5,
        warm_up=1,
    ),
    "mlp": Suite(
        "An MLP of 100k parameters that logs three synced metrics a step",
        enter("floor", "ddp", "lightning-ddp", work=MLP),
        [step_ratio("ddp", "lightning-ddp", 0.60)],
        laps=60,
    ),
    "link": Suite(
        "The reference work on two hosts of one rank, 1 Gbit/s apart",
        enter("floor")
        | enter("ddp-powersgd", hosts=2)
        | enter(*OURS, "ddp-fp16", "ddp-int8", "full-shard-int8", "hybrid-powersgd", hosts=2, laps=9)
        | enter("lightning-ddp", "lightning-fsdp2", hosts=2, laps=9),
        [
            bytes_ratio("ddp-fp16", "lightning-ddp", 0.51),
            bytes_ratio("ddp-powersgd", "lightning-ddp", 0.02),
            bytes_ratio("hybrid-powersgd", "lightning-ddp", 0.02),
            bytes_ratio("full-shard", "lightning-fsdp2", 0.77),
            bytes_ratio("ddp-int8", "ddp", 0.27),
            bytes_ratio("full-shard-int8", "full-shard", 0.27),
            step_ratio("ddp-powersgd", "floor", 1.25),
            step_ratio("full-shard", "lightning-fsdp2", 0.56),
            step_ratio("ddp-int8", "ddp"),
            step_ratio("full-shard-int8", "full-shard", 0.60),
            step_over_link_time("full-shard", 1.15),
            step_over_link_time("lightning-fsdp2"),
            *(counting_error(name, 0.05) for name in (*OURS, *_COMPRESSED)),
        ],
        laps=21,
    ),
    "nodes": Suite(
        "The reference work on two hosts of two ranks, 1 Gbit/s apart",
        enter("full-shard", "full-shard-node", "full-shard-int8", ranks=4, hosts=2),
        [
            bytes_ratio("full-shard-node", "full-shard", 0.70),
            loss_gap("full-shard-node", "full-shard", 0),
            step_ratio("full-shard-node", "full-shard"),
            bytes_ratio("full-shard-int8", "full-shard", 0.27),
        ],
        laps=5,
    ),
    "quality": Suite("The example's GPT after 800 steps, three seeds", {}, [], 0, study=quality.int8_readings),
    "compiled": Suite(
        "compile_units=True against eager: the host-bound work, and the reference work",
        enter(*OURS, *_COMPILED, tag="@host-bound", work=HOST_BOUND, native=True) | enter(*OURS, *_COMPILED, laps=15),
        [step_ratio(f"{method}-compiled{tag}", method + tag) for tag in ("@host-bound", "") for method in OURS],
        laps=60,
        warm_up=6,
    ),
    "safeguards-reference": Suite(
        "Default safeguards against none, on the reference work",
        enter(*OURS, *_UNGUARDED),
        [step_ratio(method, f"{method}-unguarded", 1.02) for method in OURS],
        laps=31,
    ),
    **{f"safeguards-{ranks}": _safeguards(ranks) for ranks in (2, 4, 8)},
    "memory": Suite(
        f"12 blocks of width 1024; full-shard and lightning-ddp may allocate {_MEMORY_CAP / 1e9:.2f} GB a rank",
        enter("full-shard", "lightning-ddp", work=WIDE, memory_cap=_MEMORY_CAP) | enter("lightning-fsdp2", work=WIDE),
        [
            memory_over_share("full-shard", 1.5),
            memory_over_share("lightning-fsdp2"),
            memory_over_estimate("full-shard", WIDE),
            outlives("full-shard", "lightning-ddp"),
        ],
        laps=1,
        fresh=True,
    ),
    "language-model-time": Suite(
        "Llama with 4 blocks of width 256, 32,000 words and 2,048 tokens a rank, on torch's own collectives",
        enter(*_DEFERRED_AND_NOT, work=LANGUAGE_MODEL, native=True),
        [step_ratio("full-shard-deferred", "lightning-fsdp2", 0.90), step_ratio("full-shard", "lightning-fsdp2")],
        laps=7,
    ),
    "language-model-memory": Suite(
        "The peak memory of the language-model work",
        enter(*_DEFERRED_AND_NOT, work=LANGUAGE_MODEL, native=True, tight_heap=True),
        [memory_ratio("full-shard-deferred", "lightning-fsdp2", 0.55), memory_ratio("full-shard", "lightning-fsdp2")],
        laps=1,
        warm_up=1,
        fresh=True,
    ),
    "long-memory": Suite(
        "Llama with 16 blocks of width 128 and 4,096 tokens: a sequence for each rank, or one split over both",
        _split("full-shard", size=2, work=LONG, tight_heap=True)
        | enter("full-shard", "lightning-fsdp2", work=LONG, native=True, tight_heap=True),
        [memory_ratio("full-shard@split-2", "lightning-fsdp2", 0.65), memory_ratio("full-shard", "lightning-fsdp2")],
        laps=1,
        warm_up=1,
        fresh=True,
    ),
    "long-activations": Suite(
        "What the forward pass of the long work keeps: in one process, and split over 2 and 4 ranks",
        enter("floor", ranks=1, work=LONG, tight_heap=True)
        | _split("full-shard", size=2, work=LONG, tight_heap=True)
        | _split("full-shard", size=4, work=LONG, tight_heap=True),
        [
            activations_ratio("full-shard@split-2", "floor", 0.57),
            activations_ratio("full-shard@split-4", "floor", 0.32),
        ],
        laps=1,
        warm_up=1,
        fresh=True,
    ),
    "long-collectives": Suite(
        "The all-to-alls of the long work's model, at 64 tokens, with 16 blocks and with 8",
        _split("full-shard", size=2, work=long_work(tokens=64))
        | _split("full-shard", size=2, tag="-shallow", work=long_work(blocks=8, tokens=64)),
        [
            all_to_alls_a_block("full-shard@split-2", "full-shard@split-2-shallow", more_blocks=8, limit=4),
            all_to_alls("full-shard@split-2"),
        ],
        laps=3,
    ),
    "long-ulysses": Suite(
        "The long work at 1,024 tokens, split over 2 ranks, against DeepSpeed's Ulysses",
        _split(*OURS, "zero-0-ulysses", "zero-3-ulysses", size=2, work=long_work(tokens=1024)),
        [
            step_ratio("full-shard@split-2", "zero-3-ulysses@split-2", 1.05),
            step_ratio("ddp@split-2", "zero-0-ulysses@split-2", 1.05),
        ],
        laps=21,
        warm_up=4,
    ),
    "tensor-time": Suite(
        "Llama split over 2 ranks: width 64 on 16 tokens, and width 512 on 256 tokens and on 16",
        _sliced("tensor-parallel", *_TENSOR_PEERS, tag="@64")
        | _sliced("tensor-parallel", "lightning-tensor", tag="@512", laps=25)
        | _sliced("tensor-parallel", "lightning-tensor", tag="@512-short", laps=25),
        [
            step_ratio("tensor-parallel@64", "lightning-tensor@64", 0.50),
            step_ratio("tensor-parallel@512", "lightning-tensor@512", 0.85),
            step_ratio("tensor-parallel@512-short", "lightning-tensor@512-short", 0.85),
            step_ratio("tensor-parallel@64", "transformers-tensor@64"),
            host_ratio("tensor-parallel@64", "lightning-tensor@64"),
            rounds("tensor-parallel@64"),
        ],
        laps=80,
        warm_up=6,
    ),
    "tensor-traffic": Suite(
        "The collectives of a Llama that is split over 2 ranks",
        _sliced("tensor-parallel", *_TENSOR_PEERS, tag="@64", metered=True)
        | _sliced("tensor-parallel", *_TENSOR_PEERS, tag="@64-shallow", work=narrow_llama(blocks=4), metered=True)
        | _sliced("tensor-parallel", "tensor-parallel-deferred", *_TENSOR_PEERS, tag="@512", metered=True),
        [
            all_reduces_a_block("tensor-parallel@64", "tensor-parallel@64-shallow", more_blocks=4, limit=4),
            *(all_reduces_a_block(f"{peer}@64", f"{peer}@64-shallow", more_blocks=4) for peer in _TENSOR_PEERS),
            *(metered_ratio("tensor-parallel@64", f"{peer}@64", 0.65) for peer in _TENSOR_PEERS),
            *(metered_ratio("tensor-parallel@512", f"{peer}@512", 0.65) for peer in _TENSOR_PEERS),
            metered_ratio("tensor-parallel-deferred@512", "lightning-tensor@512"),
        ],
        laps=1,
    ),
    "experts-time": Suite(
        "Qwen3-MoE with 8 of 32 experts, 2 blocks of width 128, and 128 or 2,048 tokens on each of 2 ranks",
        _routed(128) | _routed(2048, laps=25),
        [
            step_ratio("expert-parallel@128", "transformers-experts@128", 0.85),
            step_ratio("expert-parallel@2048", "transformers-experts@2048", 0.95),
            step_ratio("expert-parallel@128", "full-shard@128"),
            step_ratio("expert-parallel@2048", "full-shard@2048"),
            rounds("expert-parallel@128"),
        ],
        laps=80,
        warm_up=6,
    ),
    "experts-traffic": Suite(
        "The collectives of that Qwen3-MoE",
        _routed(128, metered=True) | _routed(2048, metered=True),
        [
            metered_ratio("expert-parallel@128", "full-shard@128", 0.25),
            metered_ratio("expert-parallel@128", "transformers-experts@128", 0.50),
            metered_ratio("expert-parallel@2048", "transformers-experts@2048", 0.30),
            metered_ratio("expert-parallel@2048", "full-shard@2048"),
            all_to_alls("expert-parallel@128"),
            all_to_alls("transformers-experts@128"),
        ],
        laps=15,  # the bytes follow the routing, which changes as the model learns
    ),
    "planner-peaks": Suite("Predicted peaks against those of real runs", {}, [], 0, study=planner.peak_readings),
    "planner-choices": Suite("The planner's choice against all plans", {}, [], 0, study=planner.choice_readings),
    "planner-cost": Suite("lockstep plan on a large model", {}, [], 0, study=planner.cost_readings),
    "scale-4": _more_ranks(4),
    "scale-8": _more_ranks(8),
    "scale-hosts": Suite(
        "The reference work on two hosts of two ranks, 1 Gbit/s apart, against two hosts of one",
        enter(*OURS, hosts=2)
        | enter("floor", tag="@2x2", ranks=4)
        | enter(*OURS, "hybrid-powersgd", tag="@2x2", ranks=4, hosts=2),
        [
            # Each byte crosses the link once a host. The 2% are for headers and the ranks' notes.
            *(bytes_ratio(f"{method}@2x2", method, 1.02) for method in OURS),
            bytes_ratio("hybrid-powersgd@2x2", "ddp@2x2", 0.02),
            *(growth(f"{method}@2x2", method) for method in OURS),
            *(step_ratio(f"{method}@2x2", "floor@2x2") for method in OURS),
        ],
        laps=7,
        warm_up=1,
    ),
    "scale-tenfold-ddp": _tenfold("ddp"),
    "scale-tenfold-fsdp": _tenfold("full-shard"),
}
