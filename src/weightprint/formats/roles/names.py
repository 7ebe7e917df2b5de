"""What each family of models calls its weights, keyed by the name that GGUF gives them.

The entries are endings of a name after `roles` has dropped its wrappers and reduced the words
for a block to `attn` or `ffn`. The longest ending that fits wins.
"""

import re


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _by_ending(parts: dict[str, str]) -> dict[str, str]:
    return {ending: part for part, endings in parts.items() for ending in [part, *endings.split()]}


WRAPPERS = word_set(
    "model base_model transformer backbone language_model gpt_neox bert distilbert roberta "
    "electra deberta mpnet albert vit layers layer h blk block blocks transformer_blocks"
)
STACKS = {"enc": "encoder", "dec": "decoder"}
ATTENTION = word_set("attn attn1 attention self self_attn self_attention SelfAttention")
CROSS_ATTENTION = word_set(
    "attn2 cross_attn cross_attention crossattention encoder_attn EncDecAttention"
)
FEED_FORWARD = word_set("ffn ff mlp feed_forward DenseReluDense block_sparse_moe moe")
EXPERTS = word_set("experts switch_mlp")
SHARED_EXPERTS = word_set("shared_expert shared_experts shared_mlp")
WEIGHT_ENDINGS = word_set("weight gamma qweight weight_packed")
BIAS_ENDINGS = word_set("bias beta")
BARE_PARTS = word_set("ssm_a ssm_d")
"""GGUF gives these no ending."""

ROTARY_PAIRS = re.compile(r"(^|\.)attention\.w[qk]\.weight$")
"""Meta's and Mistral's names. Each head has its rotary pairs side by side, not in two halves."""
BY_HEAD = re.compile(r"(^|\.)(query_key_value|wqkv|linear_qkv)\.weight$")
"""Falcon's, GPT-NeoX's, InternLM's and Megatron's: queries, key and value for each KV head."""

IN_LAYER = _by_ending(
    {
        "attn_q": "attn.q attn.q_proj attn.query attn.q_lin attn.wq attn.to_q attn.query_proj "
        "to_q mixer.q_proj",
        "attn_k": "attn.k attn.k_proj attn.key attn.k_lin attn.wk attn.to_k attn.key_proj "
        "to_k mixer.k_proj",
        "attn_v": "attn.v attn.v_proj attn.value attn.v_lin attn.wv attn.to_v attn.value_proj "
        "to_v mixer.v_proj",
        "attn_qkv": "attn.c_attn attn.qkv attn.qkv_proj attn.query_key_value attn.Wqkv attn.wqkv "
        "attn.linear_qkv attn.W_pack attn.to_qkv attn.in_proj mixer.Wqkv linear_attn.in_proj_qkv",
        "attn_output": "attn_o attn.o attn.o_proj attn.out_proj attn.c_proj attn.dense attn.proj "
        "attn.output.dense attn.out_lin attn.wo attn.Wo attn.to_out.0 to_out.0 mixer.o_proj",
        "attn_q_a": "attn.q_a_proj",
        "attn_q_b": "attn.q_b_proj",
        "attn_kv_a_mqa": "attn.kv_a_proj_with_mqa",
        "attn_kv_b": "attn.kv_b_proj",
        "attn_sinks": "attn.sinks",
        "attn_rel_b": "attn.relative_attention_bias",
        "ffn_gate": "ffn.gate_proj ffn.w1 ffn.wi_0",
        "ffn_up": "ffn.up_proj ffn.w3 ffn.wi ffn.wi_1 ffn.c_fc ffn.fc1 fc1 ffn.fc_in ffn.lin1 "
        "ffn.dense_h_to_4h intermediate.dense ffn.net.0.proj ffn.Wi",
        "ffn_gate_up": "ffn.gate_up_proj ffn.input_linear",
        "ffn_down": "ffn.down_proj ffn.w2 ffn.wo ffn.c_proj ffn.fc2 fc2 ffn.fc_out ffn.lin2 "
        "ffn.dense_4h_to_h output.dense ffn.net.2 ffn.Wo ffn.output_linear",
        "ffn_gate_inp": "ffn.gate ffn.router",
        "ffn_gate_inp_shexp": "ffn.shared_expert_gate",
        "exp_probs_b": "ffn.gate.e_score_correction ffn.e_score_correction",
        "attn_norm": "input_layernorm ln_1 norm1 norm_1 attention_norm layernorm_before "
        "layer_norm1 self_attn_layer_norm 0.layer_norm ln_mlp norm",
        "attn_norm_2": "ln_attn",
        "attn_q_norm": "attn.q_norm attn.q_layernorm attn.norm_q",
        "attn_k_norm": "attn.k_norm attn.k_layernorm attn.norm_k",
        "attn_q_a_norm": "attn.q_a_layernorm",
        "attn_kv_a_norm": "attn.kv_a_layernorm",
        "attn_output_norm": "attn.output.LayerNorm sa_layer_norm",
        "cross_attn_norm": "encoder_attn_layer_norm ln_cross_attn",
        "ffn_norm": "post_attention_layernorm ln_2 norm2 norm_2 layernorm_after layer_norm2 "
        "final_layer_norm 1.layer_norm 2.layer_norm",
        "pre_ffw_norm": "pre_feedforward_layernorm",
        "post_attention_norm": "post_self_attn_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm post_mlp_layernorm",
        "layer_output_norm": "output.LayerNorm output_layer_norm",
        "attn_gate": "linear_attn.in_proj_z attn.gate_proj attn.g_proj",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_in": "mixer.in_proj mamba.in_proj",
        "ssm_conv1d": "mixer.conv1d mamba.conv1d linear_attn.conv1d",
        "ssm_x": "mixer.x_proj mamba.x_proj",
        "ssm_dt": "mixer.dt_proj mamba.dt_proj mixer.dt mamba.dt linear_attn.dt",
        "ssm_a": "mixer.A_log mamba.A_log linear_attn.A_log",
        "ssm_d": "mixer.D mamba.D",
        "ssm_norm": "mixer.norm mamba.norm linear_attn.norm",
        "ssm_out": "mixer.out_proj mamba.out_proj linear_attn.out_proj",
    }
)

OUTSIDE_LAYERS = _by_ending(
    {
        "token_embd": "embed_tokens wte embed_in shared tok_embeddings word_embeddings embedding "
        "embeddings embeddings.word_embeddings embeddings.token_embedding "
        "embeddings.tok_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "wpe embed_positions pos_embed embeddings.position_embeddings "
        "embeddings.position_embedding",
        "token_embd_norm": "embeddings.LayerNorm embeddings.norm word_embeddings_layernorm "
        "layernorm_embedding",
        "output_norm": "norm norm_f ln_f layernorm layer_norm final_norm final_layernorm "
        "final_layer_norm",
        "output": "lm_head embed_out proj_out output_layer vocab_projector lm_head.decoder "
        "cls.predictions cls.predictions.decoder",
        "cls.output": "classifier score fc head classifier.out_proj",
        "cls": "pre_classifier classifier.dense",
    }
)

PROJECTION_OF_PART = {
    **{f"attn_{part}": part[0] for part in ("q", "q_a", "q_b", "k", "k_b", "v", "v_b", "output")},
    **{f"ffn_{part}": part for part in ("gate", "up", "gate_up", "down")},
    **{"attn_qkv": "qkv", "ffn_gate_inp": "router", "ffn_gate_inp_shexp": "router"},
    **{"token_embd": "embedding", "position_embd": "position"},
    **{"output": "head", "cls.output": "head"},
}

LLAMA_NAMES = {
    **{"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"},
    **{"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"},
    **{"attn_output": "self_attn.o_proj", "ffn_gate_inp": "mlp.gate"},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
}
