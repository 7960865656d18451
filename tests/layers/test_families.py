"""Unedited models match one process, with their tokens divided and their logits deferred."""

import pytest

from tests.layers.models import (
    FAMILIES,
    assert_trains_like_one_process,
    by_fabric,
    by_trainer,
    families,
    language_model,
    samples,
    with_lora,
    without_notices,
)
from tests.support.covering import combinations
from tests.support.platforms import everywhere

pytestmark = families


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(
    ("kind", "size", "divided"), [("fsdp", 2, 2), ("ddp", 2, 2), ("fsdp", 2, 1), ("fsdp", 4, 4), ("ddp", 4, 2)]
)
def test_each_family_matches_one_process(kind, size, divided):
    def work():
        options = {"context_parallel_size": divided, "defer_logits": True}
        with without_notices():
            return {
                family: by_trainer(kind, options, language_model(family), samples(count=8))
                for family in (*FAMILIES, "gpt")
            }

    assert_trains_like_one_process(size, work, limit=240)


@everywhere
def test_ddp_goes_on_if_its_last_gradient_comes_inside_a_reentrant_checkpoint():
    def work():
        model = with_lora(recomputing(language_model("llama", use_cache=False), use_reentrant=True))
        return {"": by_trainer("ddp", {"context_parallel_size": 2}, model, samples())}

    assert_trains_like_one_process(2, work, limit=40)


def recomputing(model, **how):
    model.gradient_checkpointing_enable(how)
    return model


MODES = {
    "ddp": ("ddp", {}),
    "full": ("fsdp", {}),
    "grad-op": ("fsdp", {"sharding_strategy": "SHARD_GRAD_OP"}),
    "no-shard": ("fsdp", {"sharding_strategy": "NO_SHARD"}),
    "hybrid": ("fsdp", {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}),
    "small-units": ("fsdp", {"auto_wrap_policy": {"MistralMLP", "MistralAttention", "MistralDecoderLayer"}}),
}
RECOMPUTATION = {
    "kept": (lambda model: model, {}),
    "policy": (lambda model: model, {"activation_checkpointing_policy": {"MistralDecoderLayer"}}),
    "attention": (lambda model: model, {"activation_checkpointing_policy": {"MistralAttention"}}),
    "theirs": (lambda model: recomputing(model, use_reentrant=False), {}),
    "reentrant": (lambda model: recomputing(model, use_reentrant=True), {}),
}
AXES = {
    "mode": list(MODES),
    "recomputation": list(RECOMPUTATION),
    "layout": ["plain", "padded", "packed"],
    "weights": ["all", "lora"],
    "front end": ["trainer", "fabric"],
    "compiled": ["eager", "compiled"],
}


@everywhere
@pytest.mark.parametrize("case", combinations(AXES))
def test_the_options_compose(case):
    kind, of_mode = MODES[case["mode"]]
    prepare, of_recomputation = RECOMPUTATION[case["recomputation"]]
    options = {"context_parallel_size": 2, "defer_logits": True, **of_mode, **of_recomputation}
    if case["compiled"] == "compiled":
        options["compile_units"] = {"backend": "aot_eager"}

    def work():
        model = prepare(language_model("mistral", use_cache=False))
        model = with_lora(model) if case["weights"] == "lora" else model
        train = by_fabric if case["front end"] == "fabric" else by_trainer
        with without_notices():
            return {"": train(kind, options, model, samples(case["layout"], count=16))}

    assert_trains_like_one_process(4 if case["mode"] == "hybrid" else 2, work)
