"""A small random transformers model for each layout that a family stores."""

import copy
from dataclasses import dataclass, field, replace

import torch
import transformers

VOCABULARY = 101  # no tp divides it, and no other dim has this size


@torch.no_grad()
def randomised(model):
    """With random biases and norms too: their usual zeros and ones would hide a wrong cut."""
    random = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.normal_(float(name.endswith("weight")), 0.3, generator=random)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.15, generator=random)
    return model.eval()


@dataclass(frozen=True)
class Sample:
    family: str
    model_class: str
    config: dict = field(default_factory=dict)
    # transformers stores some families under other names than its modules have, unless this is false.
    published_names: bool = True
    model_type: str | None = None  # if it is not that of the class, which several types may share

    def but(self, model_class=None, published_names=True, **config):
        return replace(
            self,
            model_class=model_class or self.model_class,
            config=self.config | config,
            published_names=published_names,
        )

    def build(self):
        model_class = getattr(transformers, self.model_class)
        config_class = transformers.CONFIG_MAPPING[self.model_type or model_class.config_class.model_type]
        config = config_class(**copy.deepcopy(self.config))
        model = model_class._from_config(config, attn_implementation="eager", experts_implementation="eager")
        return randomised(model)

    def save(self, folder):
        model = self.build()
        model.save_pretrained(folder, save_original_format=self.published_names)
        return model


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"num_hidden_layers": 3, "hidden_size": 48, "num_attention_heads": 8}
PLAIN = TOKENS | HEADS | {"intermediate_size": 40}
GROUPED = PLAIN | {"num_key_value_heads": 2, "head_dim": 4}
BIASED = GROUPED | {"attention_bias": True}
GPT = TOKENS | {"n_layer": 3, "n_embd": 48, "n_head": 8}
VISION = HEADS | {"intermediate_size": 40, "image_size": 8, "patch_size": 4}
T5 = TOKENS | {"num_layers": 3, "num_decoder_layers": 2, "d_model": 48, "num_heads": 8, "d_kv": 5, "d_ff": 56}
T5 |= {"decoder_start_token_id": 0}
TWO_STACKS = TOKENS | {"d_model": 48, "decoder_start_token_id": 2}
TWO_STACKS |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 40}
TWO_STACKS |= {"decoder_layers": 3, "decoder_attention_heads": 8, "decoder_ffn_dim": 56}
AUDIO = {"num_mel_bins": 6, "max_source_positions": 5, "suppress_tokens": None, "begin_suppress_tokens": None}
# An expert 24 wide makes the stacked gate and up [48, 48], so a wrong orientation fits the shape.
QWEN_MOE = GROUPED | {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 24}
QWEN_MOE |= {"mlp_only_layers": [1]}
LATENT = PLAIN | {"num_key_value_heads": 8, "q_lora_rank": 16, "kv_lora_rank": 12, "attention_bias": True}
LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 7}
LATENT |= {"n_routed_experts": 12, "num_experts_per_tok": 4, "n_group": 2, "topk_group": 1}
LATENT |= {"moe_intermediate_size": 24, "n_shared_experts": 3, "first_k_dense_replace": 1}
LOCAL_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 4, "intermediate_size": 24}
SEEING = {"text_config": GROUPED, "vision_config": VISION | {"num_hidden_layers": 5}}
SEEING |= {"mm_tokens_per_image": 1, "image_token_index": 100}

_falcon = Sample("falcon", "FalconForCausalLM", TOKENS | HEADS | {"bias": True})
_bigcode = Sample("gpt_bigcode", "GPTBigCodeForCausalLM", GPT)
_gpt2 = Sample("gpt2", "GPT2LMHeadModel", GPT)
_gemma3 = Sample("gemma3", "Gemma3ForConditionalGeneration", SEEING)
_neox = Sample("gpt_neox", "GPTNeoXForCausalLM", PLAIN | {"hidden_size": 64})
_opt = Sample("opt", "OPTForCausalLM", TOKENS | HEADS | {"ffn_dim": 40})
_bert = Sample("bert", "BertForPreTraining", PLAIN)
_roberta = Sample("roberta", "RobertaForMaskedLM", PLAIN)
_t5 = Sample("t5", "T5ForConditionalGeneration", T5)
_bart = Sample("bart", "BartForConditionalGeneration", TWO_STACKS)
_vit = Sample("vit", "ViTForImageClassification", VISION)

DENSE = {
    "llama": Sample("llama", "LlamaForCausalLM", BIASED | {"mlp_bias": True}),
    "llama-tied": Sample("llama", "LlamaForCausalLM", GROUPED | {"tie_word_embeddings": True}),
    "mistral": Sample("mistral", "MistralForCausalLM", GROUPED),
    "qwen2": Sample("qwen2", "Qwen2ForCausalLM", GROUPED),
    "qwen3": Sample("qwen3", "Qwen3ForCausalLM", BIASED),
    "gemma": Sample("gemma", "GemmaForCausalLM", BIASED | {"num_key_value_heads": 1}),
    "gemma2": Sample("gemma2", "Gemma2ForCausalLM", BIASED),
    "gemma3-text": Sample("gemma3", "Gemma3ForCausalLM", BIASED),
    "gemma3-vision": _gemma3,
    "gemma3-vision-module-names": _gemma3.but(published_names=False),
    "phi3": Sample("phi3", "Phi3ForCausalLM", PLAIN | {"num_key_value_heads": 2}),
    "olmo2": Sample("olmo2", "Olmo2ForCausalLM", BIASED),
    "olmo3": Sample("olmo2", "Olmo3ForCausalLM", GROUPED),
    "gpt2": _gpt2,
    "gpt2-cross-attention": _gpt2.but(add_cross_attention=True, n_inner=40),
    "gpt_neox": _neox,
    "gpt_neox-module-names": _neox.but(published_names=False),
    "falcon-multi-query": _falcon,
    "falcon-grouped": _falcon.but(new_decoder_architecture=True, num_kv_heads=2, ffn_hidden_size=40),
    "falcon-head-by-head": _falcon.but(multi_query=False, parallel_attn=False, alibi=True),
    "bloom": Sample("bloom", "BloomForCausalLM", TOKENS | HEADS),
    "opt": _opt,
    "opt-projected": _opt.but(word_embed_proj_dim=16, do_layer_norm_before=False),
    "gpt_bigcode-multi-query": _bigcode,
    "gpt_bigcode-head-by-head": _bigcode.but(multi_query=False, n_inner=40),
    "bert": _bert,
    "bert-decoder": _bert.but("BertLMHeadModel", is_decoder=True, add_cross_attention=True),
    "bert-untied": _bert.but("BertForMaskedLM", tie_word_embeddings=False),
    "roberta": _roberta,
    "xlm-roberta": _roberta.but("XLMRobertaForMaskedLM"),
    "camembert": _roberta.but("CamembertForMaskedLM"),
    "t5": _t5,
    "t5-gated": _t5.but(feed_forward_proj="gated-gelu"),
    "t5-encoder": _t5.but("T5EncoderModel"),
    "mt5": Sample("mt5", "MT5ForConditionalGeneration", T5),
    "bart": _bart,
    "bart-untied": _bart.but(tie_word_embeddings=False),
    "mbart": _bart.but("MBartForConditionalGeneration"),
    "whisper": Sample("whisper", "WhisperForConditionalGeneration", TWO_STACKS | AUDIO),
    "vit": _vit,
    "vit-module-names": _vit.but(published_names=False, qkv_bias=False),
}

_BY_EXPERT = {
    "mixtral": Sample("mixtral", "MixtralForCausalLM", GROUPED | LOCAL_EXPERTS),
    "qwen2_moe": Sample(
        "qwen2_moe", "Qwen2MoeForCausalLM", QWEN_MOE | {"shared_expert_intermediate_size": 56}
    ),
    "qwen3_moe": Sample("qwen3_moe", "Qwen3MoeForCausalLM", QWEN_MOE),
    "deepseek_v3": Sample("deepseek_v3", "DeepseekV3ForCausalLM", LATENT),
}
MIXTURES = {
    **_BY_EXPERT,
    **{f"{name}-stacked": sample.but(published_names=False) for name, sample in _BY_EXPERT.items()},
    "deepseek_v3-direct-query": _BY_EXPERT["deepseek_v3"].but(q_lora_rank=None),
    "gpt_oss": Sample("gpt_oss", "GptOssForCausalLM", GROUPED | LOCAL_EXPERTS),
}
SAMPLES = DENSE | MIXTURES
