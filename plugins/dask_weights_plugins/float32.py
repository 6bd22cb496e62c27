"""What models keep in float32, as transformers and diffusers load them. Tests hold these to both libraries.

Each row has model types and then names, with spaces between them. Where a library renames a tensor as it
loads it, the row has the stored spelling too.
"""

from __future__ import annotations

from collections.abc import Mapping

import dask_weights as dw

_INKLING2 = (
    "attention_input mlp_input final_input attn_res. post_attention_convolution post_mlp_convolution "
    "sconv.conv1d _sconv.weight mlp.gate.weight mlp.gate.bias"
)
_FLOAT32 = {
    # A router's bias decides which experts are chosen, and A_log is the logarithm of a decay.
    "*": "A_log e_score_correction_bias expert_bias",
    (
        "axk1 axk2 deepseek_ocr2 deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe "
        "ernie4_5_vl_moe ernie4_5_vl_moe_text exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text "
        "glm_moe_dsa hy_v3 kimi_k2 minicpm5_moe nemotron_h solar_open unlimited_ocr unlimited_ocr_text"
    ): "gate.weight",
    "beam mimo_v2_flash": "mlp.gate.weight",
    "apertus1p5": "audio_tokenizer vision_tokenizer",
    "bailing_hybrid": "gate.weight conv1d dt_bias",
    "cohere_asr_v2": "alignment_head aux_ctc.",
    "deepseek_v4": (
        "norm attn_hc ffn_hc hc_attn hc_ffn hc_head sinks attn_sink position_bias .ape. .gate.bias"
    ),
    "dots3_note dots3_note_text dots3_note_vision_encoder": "gate.weight router_bias",
    "ergo": (
        "norm embed_tokens tok_embeddings _residual_gate _residual.scale mlp.gate.linear.weight gate_kernel "
        "router_bias"
    ),
    "esmfold2": (
        "boundaries distogram_head fourier log_delta norm.bias norm.weight norm_mix norm_single norm_start"
    ),
    "flint": "gate.weight sinks softmax_offset",
    "glm5_next glm5_next_text glm5_next_vision": (
        "gate.weight conv1d dt_bias _hc.base _hc.scale hc_attn_base hc_attn_scale hc_ffn_base hc_ffn_scale"
    ),
    "gradium_phonon_tts pocket_tts": "freqs latent_mean latent_std emb_mean emb_std",
    "granite_speech5_ctc granite_speech5_encoder": "conv.norm",
    "hy_v4 hy_v4_vl hy_v4_vl_text hy_v4_vl_vision": (
        "gate.weight base fn scale k_norm lm_head sinks learnable_sink_param weights_proj"
    ),
    "inkling_mm_model inkling_text": "_sconv gate.global_scale mlp.gate.bias",
    "inkling2 inkling2_text": _INKLING2,
    "inkling2_loop inkling2_loop_text": (
        f"{_INKLING2} message_input message_gate_proj forget_gate_proj _queries"
    ),
    "kimi_linear": "gate.weight dt_bias",
    "kyutai_speech_to_text": "codec_model",
    "mimi": "codebook.initialized",
    "mistral_large4 mistral_large4_text": ".gate.weight rotary_emb lerope.",
    "muse_spark muse_spark_text": "mlp.gate.weight _residual_gate",
    "nemo_speechlm": "audio_tower multi_modal_projector perception.",
    "openai_privacy_filter": "sinks",
    "reformer": "position_embeddings.weights",
    "rt_detr_v2": "n_points_scale",
    "d_fine deimv2": "num_points_scale",
    "slanext": "structure_attention_cell structure_generator",
    "voxtral voxtral_encoder": "embed_positions",
    "zaya": "balancing_biases",
}
_NOT_FLOAT16 = {
    "afmoe gpt_oss": "norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4 mistral_large4_text": "indexer.weights_proj",
    "blip-2": "qformer query_tokens",
    "deepseek_v4": (
        "compressor.kv_proj compressor.gate_proj indexer.kv_proj indexer.gate_proj compressor.wkv "
        "compressor.wgate weights_proj"
    ),
    "inkling2_loop inkling2_loop_text": "_message_gate.down_proj",
    "instructblip instructblipvideo": "query_tokens",
    "longcat_flash": "classifier.weight",
    "mt5 pop2piano t5 udop umt5": "wo",
    "rwkv": "time_decay time_first",
}

# diffusers has classes in place of model types, and its names are whole segments. A class that it has renamed
# keeps its old name here, as the checkpoints saved before do.
_WAN = "norm1 norm2 norm3 scale_shift_table time_embedder"
_DIFFUSERS = {
    "AnyFlowTransformer3DModel AnyFlowFARTransformer3DModel ChronoEditTransformer3DModel": _WAN,
    "AutoencoderKLMiniMaxH3 AutoencoderKLMiniMaxH3Image": (
        "encoder norm1 norm2 norm_out quant_conv scale1 scale2"
    ),
    "AutoencoderKLMiniMaxH3Audio": "dec_in_proj decoder encoder logs_proj mean_proj pre_block",
    "AutoencoderKLPImageOSS AutoencoderKLPH3Image": "encoder proj_out quant_conv",
    "Cosmos3OmniTransformer": "time_embedder",
    "CosmosControlNetModel CosmosTransformer3DModel": "learnable_pos_embed",
    "Flux3Transformer2DModel": "norm_k norm_q",
    "HeliosTransformer3DModel": f"{_WAN} history_key_scale",
    "JoyImageEditTransformer3DModel JoyImageEditPlusTransformer3DModel": "norm1 norm2 norm_out time_embedder",
    "Kandinsky5Transformer3DModel": "modulation text_modulation time_embeddings visual_modulation",
    "Kandinsky6SRTransformer3DModel": "modulation pooled_bias time_embeddings",
    "Kandinsky6Transformer3DModel": "modulation time_embeddings",
    "KandinskyS2VTransformer3DModel": (
        "cross_attention_norm cross_attention_norm_v2a feed_forward_norm key_norm modulation norm query_norm "
        "self_attention_norm text_modulation time_embeddings visual_modulation"
    ),
    "Krea2Transformer2DModel": "norm norm1 norm2 norm_k norm_q",
    "MiniMaxH3ImageTransformer2DModel": "pdd_proj_out proj_in rope time_embedder",
    "MiniMaxH3Transformer3DModel": "audio_proj_in audio_proj_out proj_in proj_out rope time_embedder",
    "PAN2Transformer3DModel": "linear scale_shift_table_context time_embedder",
    "PImageOSSTextConnector PH3ImageTextConnector": (
        "input_mean input_std output_mean output_std proj sink_embedding"
    ),
    "RFD4ProteinaAutoencoder": "latent_decoder_mean_n_log_scale norm",
    "RFD4ProteinaTransformer": "cond_factory ln_out norm",
    "SkyReelsV2Transformer3DModel WanTransformer3DModel WanVACETransformer3DModel": f"{_WAN} rope",
    "WanAnimate2Transformer3DModel": (
        "modulation norm1 norm2 norm3 scale_shift_table time_embedding time_projection"
    ),
    "WanAnimateTransformer3DModel": f"{_WAN} rope motion_synthesis_weight",
}


def _by_type(rows: Mapping[str, str], form: str = "{}") -> dict[str, list[str]]:
    return {
        model_type: [form.format(name) for name in names.split()]
        for model_types, names in rows.items()
        for model_type in model_types.split()
    }


@dw.hookimpl
def weights_precisions() -> list[dw.Precision]:
    return [
        dw.Precision("transformers", _by_type(_FLOAT32), _by_type(_NOT_FLOAT16)),
        dw.Precision("diffusers", _by_type(_DIFFUSERS, ".{}.")),
    ]
