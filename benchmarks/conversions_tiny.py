"""Make a tiny random model of each architecture, and convert it with llama.cpp's converter.

`benchmarks.conversions` runs this file in a Python that has torch and transformers:

    python conversions_tiny.py LLAMA_CPP_SOURCE OUT [MODEL_TYPE...]
"""

import json
import sys
from pathlib import Path

import torch
import transformers

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 48,
    "moe_intermediate_size": 48,
}
MROPE = {
    "rope_type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [2, 1, 1],
}
MODELS = {
    "llama": GROUPED | {"attention_bias": True},
    "mistral": GROUPED,
    "mixtral": GROUPED | {"num_local_experts": 4},
    "smollm3": GROUPED,
    "granite": GROUPED,
    "olmo": GROUPED,
    "olmo2": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "qwen2_moe": GROUPED | EXPERTS | {"shared_expert_intermediate_size": 80},
    "qwen3_moe": GROUPED | EXPERTS,
    "qwen3_5_text": GROUPED | LINEAR_ATTENTION,
    "qwen3_next": GROUPED | LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 80},
    "gpt_oss": GROUPED | {"num_local_experts": 4},
    "deepseek_v3": LATENT_ATTENTION | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "gemma": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "nemotron": GROUPED,
    "phi": {},
    "phi3": {"num_key_value_heads": 2},
    "starcoder2": GROUPED,
    "gpt2": {"n_positions": 48},
    "gpt_neox": {},
    "bloom": {},
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "glm4": GROUPED,
    "glm4-mrope": GROUPED | {"rope_parameters": MROPE},
    "cohere": GROUPED,
    "cohere2": GROUPED,
    "exaone4": GROUPED,
    "ernie4_5": GROUPED,
    "seed_oss": GROUPED,
    "arcee": GROUPED,
    "stablelm": {"num_key_value_heads": 2},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": GROUPED | {"num_local_experts": 4},
    "gpt_bigcode": {"n_inner": 96},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    "llama4_text": GROUPED | {"num_local_experts": 4, "intermediate_size_mlp": 80},
    "gemma4_text": GROUPED | {"vocab_size_per_layer_input": 256, "global_head_dim": 32},
    "nemotron_h": GROUPED | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2},
    "mamba": {"intermediate_size": 128},
    "mamba2": {"intermediate_size": 128, "num_heads": 8, "head_dim": 16, "n_groups": 2},
}
OLDER_KEYS = {
    "cohere2": {"rotary_pct": 1.0},
    "gpt2": {"n_ctx": 48},
    "gpt_neox": {"rotary_pct": 0.25},
}
"""The converter needs these, and transformers no longer writes them."""


def make(model_type, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type.partition("-")[0], **SIZES | MODELS[model_type]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # constant gains and biases would hide a wrong order
            weight += 0.1 * torch.randn_like(weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    # Gemma 3's converter counts the tokens.
    vocabulary = {f"token{number}": number for number in range(SIZES["vocab_size"])}
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def convert(folder, path):
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, path)
    converter.hparams |= OLDER_KEYS.get(config["model_type"], {})
    converter.set_vocab = lambda: None  # a random model has no real tokenizer
    converter.write()


def main(llama_cpp, out, *model_types):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for model_type in model_types or MODELS:
        folder = Path(out, model_type)
        make(model_type, folder)
        convert(folder, Path(out, f"{model_type}.gguf"))


if __name__ == "__main__":
    main(*sys.argv[1:])
