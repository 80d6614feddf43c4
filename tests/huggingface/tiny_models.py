"""Tiny random models of any family, and a tokenizer for them."""

import tokenizers
import torch
import transformers

PAD = 1
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "sliding_window": 4,
    "pad_token_id": PAD,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "decoder_start_token_id": 2,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    "num_experts_per_tok": 2,
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["ffn_dim", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim"], 16),
    **dict.fromkeys(["decoder_layers", "num_decoder_layers", "decoder_attention_heads"], 2),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["v_head_dim", "d_kv", "rotary_dim"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "word_embed_proj_dim": 32,
}
SPECIAL = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen3_moe": {"sliding_window": None},
    "t5": {"decoder_start_token_id": 2},
}


def tiny_config(family, **options):
    kind = transformers.CONFIG_MAPPING[family]
    usual = kind()
    # What a config works out for itself cannot be given.
    sizes = {
        key: size
        for key, size in SIZES.items()
        if (hasattr(usual, key) or key == "pad_token_id")
        and not isinstance(getattr(kind, key, None), property)
    }
    return kind(**{**sizes, **SPECIAL.get(family, {}), **options})


def tiny_model(family, head="ForCausalLM", attention=None, **options):
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModel{head}")
    return auto.from_config(tiny_config(family, **options), attn_implementation=attention).eval()


def tiny_tokenizer(side="right", pad="<pad>", **options):
    words = {"<unk>": 0, "<pad>": PAD} | {str(number): number for number in range(2, 64)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=pad, padding_side=side, **options
    )
