"""Unedited models match one process, with their layers split by their own plans."""

import pytest

from tests.layers.models import (
    assert_trains_like_one_process,
    by_fabric,
    by_trainer,
    families,
    language_model,
    samples,
    with_lora,
    without_notices,
)
from tests.layers.test_families import RECOMPUTATION
from tests.support.covering import combinations
from tests.support.platforms import everywhere

pytestmark = families

_GROUPED = {"num_key_value_heads": 2}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
# What each family has beside `FAMILIES`' settings. 97 words and 47 features leave the ranks unequal slices.
SPLIT = {
    "llama": {"vocab_size": 97, "intermediate_size": 47, "attention_bias": True, "mlp_bias": True},
    "mistral": {"attn_implementation": "eager"},
    "qwen2": _GROUPED | {"pad_token_id": 60},
    "qwen3": {},
    "granite": {},
    "gemma3_text": {},
    "phi": {"vocab_size": 97},
    "phi3": _GROUPED,
    "cohere": {},
    "olmo2": {},
    "gpt_neox": {},
    "mixtral": {},
    "deepseek_v3": _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
}


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize(("size", "defers"), [(2, False), (2, True), (4, False), (4, True)])
def test_each_family_matches_one_process(size, defers):
    def work():
        options = {"tensor_parallel_size": 2, "defer_logits": defers}
        with without_notices():
            return {
                family: by_trainer("fsdp", options, language_model(family, **changes), samples(count=8))
                for family, changes in SPLIT.items()
            }

    assert_trains_like_one_process(size, work, limit=300)


# The number of ranks, and the options.
MODES = {
    "pair": (2, {}),
    "full": (4, {}),
    "grad-op": (4, {"sharding_strategy": "SHARD_GRAD_OP"}),
    "no-shard": (4, {"sharding_strategy": "NO_SHARD"}),
    "hybrid": (4, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}),
    "small-units": (4, {"auto_wrap_policy": {"Qwen3MLP", "Qwen3Attention", "Qwen3DecoderLayer"}}),
    "one-unit": (2, {"auto_wrap_policy": ()}),
    "offload": (4, {"cpu_offload": True}),
    "tokens": (4, {"context_parallel_size": 2}),
}
AXES = {
    "mode": list(MODES),
    "recomputation": list(RECOMPUTATION),
    "weights": ["all", "lora"],
    "logits": ["whole", "deferred"],
    "loop": ["trainer", "fabric", "clipped", "held-back"],
    "compiled": ["eager", "compiled"],
}


@everywhere
@pytest.mark.parametrize("case", combinations(AXES))
def test_the_options_compose(case):
    size, of_mode = MODES[case["mode"]]
    prepare, of_recomputation = RECOMPUTATION[case["recomputation"]]
    options = {"tensor_parallel_size": 2, "defer_logits": case["logits"] == "deferred", **of_mode}
    options |= {
        name: {each.replace("Mistral", "Qwen3") for each in policy} for name, policy in of_recomputation.items()
    }
    if case["compiled"] == "compiled":
        options["compile_units"] = {"backend": "aot_eager"}
    arguments = {"clipped": {"gradient_clip_val": 0.5}, "held-back": {"accumulate_grad_batches": 2}}.get(
        case["loop"], {}
    )
    if case["loop"] == "held-back":
        options["keep_gradients_sharded"] = False

    def work():
        model = prepare(language_model("qwen3", use_cache=False, tie_word_embeddings=True))
        model = with_lora(model) if case["weights"] == "lora" else model
        train = by_fabric if case["loop"] == "fabric" else by_trainer
        with without_notices():
            return {"": train("fsdp", options, model, samples(count=16), **arguments)}

    assert_trains_like_one_process(size, work)
