"""A small model of any transformers type: its default config, with every size that we know made small."""

import copy
import dataclasses
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.family_models import AUDIO, TOKENS, Sample

# The text-generating types, with their classes. Of a type's classes, a later one has more tensors.
GENERATING = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
CLASSES = GENERATING | dict(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
CLASSES |= {"whisper": "WhisperForConditionalGeneration"}


def _each(table):
    return {key: value for keys, value in table.items() for key in keys.split()}


# Four heads of 16 make the projections square, so that a cut of the wrong side fits the shapes.
SIZES = TOKENS | _each(
    {
        "hidden_size n_embd d_model embedding_size input_embedding_size output_embedding_size": 64,
        "word_embed_proj_dim embed_dim out_hidden_size": 64,
        "num_hidden_layers n_layer n_layers num_layers depth": 4,
        "encoder_layers decoder_layers": 2,
        "num_attention_heads n_head n_heads num_heads attention_heads": 4,
        "encoder_attention_heads decoder_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim dff ffn_hidden_size": 40,
        "alignment_intermediate_size mlp_only_intermediate_size": 56,
        "intermediate_size_mlp dense_intermediate_size mlp_dim": 56,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": 24,
        "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
        "num_experts_per_tok moe_k moe_topk top_k_experts": 2,
        "n_group topk_group first_k_dense_replace n_shared_experts num_shared_experts": 1,
        "q_lora_rank kv_lora_rank o_lora_rank adapter_rank laurel_rank hc_lowrank": 12,
        "qk_nope_head_dim qk_rope_head_dim rotary_dim": 8,
        "v_head_dim": 12,
        "index_n_heads indexer_n_heads index_num_heads": 2,
        "index_head_dim indexer_head_dim": 16,
        "linear_num_key_heads linear_num_heads o_groups": 4,
        "linear_num_value_heads mamba_n_heads mamba_num_heads n_mamba_heads": 8,
        "linear_key_head_dim linear_head_dim": 8,
        "linear_value_head_dim mamba_head_dim": 6,
        "mamba_n_groups n_groups mamba_ngroups": 2,
        "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size": 8,
        "vocab_size_per_layer_input": TOKENS["vocab_size"],
        "hidden_size_per_layer_input": 8,
        "max_position_embeddings n_positions max_seq_len": 64,
        "decoder_start_token_id": 2,
        # Whatever adds tensors is switched on.
        "attention_bias mlp_bias use_bias use_qkv_bias qkv_bias conv_bias mamba_proj_bias": True,
        "use_qk_norm qk_layernorm": True,
    }
)
TOWER_SIZES = SIZES | _each({"num_hidden_layers depth num_layers": 1, "image_size": 16, "patch_size": 4})

ALTERNATING = ["sliding_attention", "full_attention"] * 2
GEMMA_4 = {"layer_types": ALTERNATING, "num_kv_shared_layers": 2, "attention_k_eq_v": True}
GEMMA_4 |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
GEMMA_4_TOWER = {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 8, "head_dim": 8}


def _rope(*sections, **more):
    return {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections), **more}


# What a type needs beyond that, by the model_type of its config or of a config inside it.
OWN = _each(
    {
        "aria": {"projector_patch_to_query_dict": {16: 4}},
        "bamba": {"attn_layer_indices": [1], "mamba_n_groups": 1},
        "cohere2_moe": {"first_k_dense_replace": 1},
        "deepseek_v4": {
            "num_key_value_heads": 1,
            "compress_ratios": [0, 4, 128, 4],
            "compress_rate_hca": 8,
            "num_hash_layers": 1,
        },
        "deepseek_vl_hybrid": {"high_res_vision_config": {"output_channels": 8}},
        "falcon_h1": {"mamba_d_ssm": 48, "mamba_rms_norm": True, "projectors_bias": True},
        "gemma3": {"mm_tokens_per_image": 4},
        "gemma3n_text": {
            "layer_types": ALTERNATING,
            "num_kv_shared_layers": 2,
            "intermediate_size": [40, 24] * 2,
        },
        "gemma3n_audio": {"conf_num_hidden_layers": 1, "sscp_conv_channel_size": [4, 4]},
        "gemma4": {
            "vision_config": {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
            | GEMMA_4_TOWER
        },
        "gemma4_text": GEMMA_4 | {"enable_moe_block": True, "use_double_wide_mlp": True},
        "gemma4_unified_text": GEMMA_4,
        "glm4v_text glm_ocr_text": {"rope_parameters": _rope(2, 3, 3)},
        "glm4v_moe_text": {"rope_parameters": _rope(2, 1, 1, partial_rotary_factor=0.5)},
        "glm5_next_text": {"qk_rope_head_dim": 0},
        "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
        "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 3},
        "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
        "laguna": {"layer_types": ALTERNATING, "num_attention_heads_per_layer": [8, 4] * 2},
        "lfm2 lfm2_moe lfm3": {"layer_types": ["conv", "full_attention"] * 2},
        "llama4_text": {"interleave_moe_layer_step": 2},
        "llama4_vision_model": {"intermediate_size": 256}
        | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 32),
        "mamba2": {"num_heads": 8},
        "mllama_text_model": {"cross_attention_layers": [1]},
        "nemotron_h": {"moe_latent_size": 48},
        "paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text": {"rope_parameters": _rope(2, 3, 3)},
        "qwen3_vl_vision qwen3_vl_moe_vision": {"deepstack_visual_indexes": [0]},
        "roc_bert": {"shape_embed_dim": 2, "pronunciation_embed_dim": 2},
        "whisper": AUDIO,
        "youtu": {"pad_token_id": None},  # transformers clears that token's embedding as it loads
        "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4},
        "zamba2": {
            "layers_block_type": ["mamba", "hybrid"] * 2,
            "use_shared_attention_adapter": True,
            "num_key_value_heads": 4,
        },
    }
)


# Changes to the default configs that cannot be built, or that have a size which 2 does not divide.
FULL_SIZE = _each(
    {
        "aya_vision": {
            "vision_config": {
                "model_type": "siglip_vision_model",
                "hidden_size": 1152,
                "num_attention_heads": 16,
                "num_hidden_layers": 27,
                "intermediate_size": 4304,
            }
        },
        "deepseek_v2": {"moe_intermediate_size": 1408},
        "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
        "falcon": {
            "new_decoder_architecture": True,
            "hidden_size": 8192,
            "num_attention_heads": 128,
            "num_kv_heads": 8,
        },
        "hunyuan_v1_dense hunyuan_v1_moe ministral": {"head_dim": 128},
        "nemotron": {"num_key_value_heads": 8},
        "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    }
)


def _shrunk(default, sizes):
    fields = {field.name for field in dataclasses.fields(default)}
    config = {key: value for key, value in sizes.items() if key in fields}
    if "kv_lora_rank" in config:  # Latent attention has no groups, and derives its head size.
        config |= {"num_key_value_heads": config["num_attention_heads"]}
        config.pop("head_dim", None)
        config["q_lora_rank"] = default.q_lora_rank and config["q_lora_rank"]
    for key in default.sub_configs:
        if (inner := getattr(default, key, None)) is not None:
            config[key] = _shrunk(inner, SIZES if key == "text_config" else TOWER_SIZES)
            config[key] |= {"model_type": inner.model_type} if inner.model_type else {}
    for key, value in OWN.get(default.model_type, {}).items():
        config[key] = config.get(key, {}) | value if key in default.sub_configs else value
    return config


@contextmanager
def without_timm():
    """Gemma 3n's vision tower is timm's, which the tests do not install. One linear module stands in."""
    from transformers.models.gemma3n import modeling_gemma3n

    def from_config(config):
        vision = isinstance(config, transformers.Gemma3nVisionConfig)
        return torch.nn.Linear(4, 4) if vision else transformers.AutoModel.from_config(config)

    with mock.patch.object(modeling_gemma3n, "AutoModel", SimpleNamespace(from_config=from_config)):
        yield


def small(model_type):
    config = _shrunk(transformers.AutoConfig.for_model(model_type), SIZES)
    return Sample(model_type, CLASSES[model_type], config, model_type=model_type)


def full_size(model_type):
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(FULL_SIZE.get(model_type, {})))
