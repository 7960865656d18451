"""Tiny models of Transformers' families, with random weights. They are for saving and loading, and may not run."""

import contextlib

import torch

# What a configuration's sizes become, wherever it has them and they are larger.
SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size hidden_dim out_hidden_size projection_dim output_dim "
    "projector_hidden_size text_hidden_size mm_hidden_size",
    24: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_ff ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim dense_intermediate_size expert_ffn_hidden_size ffn_hidden_size mlp_dim",
    8: "head_dim d_kv q_lora_rank kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim",
    4: "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k num_hidden_layers num_layers n_layer depth encoder_layers "
    "decoder_layers num_decoder_layers",
    11: "num_experts num_local_experts n_routed_experts moe_num_experts",  # expert 10 sorts before expert 2
    1: "first_k_dense_replace n_group topk_group num_dense_layers",
    50: "vocab_size unpadded_vocab_size max_position_embeddings",
    0: "pad_token_id",
}


def tiny_config(class_name, **changes):
    import transformers

    config = getattr(transformers, class_name).config_class()
    _shrink(config)
    config.update(changes)
    return config


def build(class_name, **changes):
    """On the current default device."""
    import transformers

    return getattr(transformers, class_name)(tiny_config(class_name, **changes))


def tiny(class_name, **changes):
    """No two of its weights are alike, the norms' included."""
    torch.manual_seed(0)
    model = build(class_name, **changes)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.1)
    return model


def _shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    for name, value in list(vars(config).items()):
        if hasattr(value, "model_type"):
            _shrink(value)
        elif name in sizes and type(value) is int:
            with contextlib.suppress(AttributeError):
                setattr(config, name, min(value, sizes[name]))
        elif name in ("_out_features", "_out_indices"):  # a backbone's last stage
            setattr(config, name, None)
        elif isinstance(value, list) and len(value) == layers and name.endswith(("types", "pattern", "per_layer")):
            setattr(config, name, value[:1] + value[-1:])
