"""Expert parallelism gives one process's weights, sends what it should, and refuses what it cannot serve."""

import pytest

from tests.layers.models import (
    assert_trains_like_one_process,
    by_trainer,
    language_model,
    samples,
    without_notices,
)
from tests.support import platforms
from tests.support.libraries import imports
from tests.support.platforms import everywhere

_BALANCED = {"num_key_value_heads": 2, "num_experts_per_tok": 2, "output_router_logits": True}
_BALANCED |= {"router_aux_loss_coef": 0.1, "use_cache": False}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
FAMILIES = {
    "mixtral": _BALANCED | {"num_local_experts": 4, "experts_implementation": "eager"},
    "qwen3_moe": _BALANCED | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "head_dim": 8},
    "olmoe": _BALANCED | {"num_experts": 4, "experts_implementation": "batched_mm", "eos_token_id": 1},
    # These have shared experts, a dense first block, and biases.
    "qwen2_moe": _BALANCED | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": _LATENT
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 2, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 16, "num_key_value_heads": 4, "use_cache": False},
    "gpt_oss": _BALANCED | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 8},
}
pytestmark = imports("peft", *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES))

EXPERTS = {"expert_parallel": True}
HYBRID = {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}
LAYOUTS = {"2": (2, EXPERTS), "2 x 2": (4, EXPERTS | HYBRID), "4": (4, EXPERTS)}


def mixture(family="qwen3_moe", **changes):
    # The default, grouped_mm, counts with an operator that the simulated device lacks.
    how = {"experts_implementation": "eager"} if platforms.current().device_type == "sim" else {}
    return language_model(family, **how | FAMILIES[family] | changes)


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("options", ["2", "4", "2 x 2"])
def test_each_family_matches_one_process(options):
    size, options = LAYOUTS[options]

    def work():
        with without_notices():
            return {family: by_trainer("fsdp", options, mixture(family), samples(count=8)) for family in FAMILIES}

    assert_trains_like_one_process(size, work, limit=180)
