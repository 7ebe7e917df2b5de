"""The half of `benchmarks.decoders` that needs PyTorch: each library writes, and reads back.

    python decoders_writers.py MODEL FOLDER [CASE...]

FOLDER gets `base` (the model's first layer), and for each case `CASE/stored` beside
`CASE/expected`, which holds what that library itself decodes or merges.
"""

import copy
import importlib
import importlib.util
import json
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

GROUP = 64


def submodule(name):
    """Import part of a package whose own start-up needs a GPU or an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        shell = types.ModuleType(package)
        shell.__path__ = list(importlib.util.find_spec(package).submodule_search_locations)
        sys.modules[package] = shell
    return importlib.import_module(name)


def bitsandbytes_4bit(linear, kind, nested):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(*linear.weight.shape[::-1], bias=False)
    layer.weight = bnb.nn.Params4bit(
        linear.weight.data, False, quant_type=kind, compress_statistics=nested
    )
    layer = layer.to("cpu")
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    return layer.state_dict(), bnb.functional.dequantize_4bit(layer.weight.data, state)


def bitsandbytes_8bit(linear):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear8bitLt(*linear.weight.shape[::-1], bias=False, has_fp16_weights=False)
    layer.load_state_dict(linear.state_dict())
    state = layer.to("cpu").state_dict()
    return state, bnb.functional.int8_vectorwise_dequant(state["weight"], state["SCB"])


def min_max(weight, bits, groups):
    """Scales and zero points for the packers that are given theirs."""
    members = torch.stack([weight[:, groups == group] for group in groups.unique()], 1)
    scales = ((members.amax(2) - members.amin(2)) / (2**bits - 1)).half().float()
    zeros = (-members.amin(2) / scales).round().clamp(1, 2**bits - 1)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def rounded(linear, bits, reordered=False):
    inputs = linear.in_features
    groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // GROUP
    linear = copy.deepcopy(linear).float()
    linear.weight.data, scales, zeros = min_max(linear.weight.data, bits, groups)
    return linear, scales, zeros, groups.int()


def auto_gptq(linear, bits, reordered=False):
    module = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(bits, GROUP, linear.in_features, linear.out_features, False)
    layer.pack(*rounded(linear, bits, reordered))
    layer.autogptq_cuda_available = False
    return layer.state_dict(), layer(torch.eye(linear.in_features)).T


def gptqmodel_v2(linear):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear

    layer = TorchLinear(
        bits=4,
        group_size=GROUP,
        sym=False,
        desc_act=True,
        in_features=linear.in_features,
        out_features=linear.out_features,
        register_buffers=True,
    )
    layer.pack_original(*rounded(linear, 4, reordered=True))
    layer.scales = layer.scales.float()
    return layer.state_dict(), layer.dequantize_weight().T


def auto_awq(linear):
    gemm, packing = submodule("awq.modules.linear.gemm"), submodule("awq.utils.packing_utils")
    linear, scales, zeros, _ = rounded(linear, 4)
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T, zeros.T)
    values = packing.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP)
    return layer.state_dict(), values.T


def compressed_tensors(linear, preset, **changes):
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    layer, (rows, columns) = copy.deepcopy(linear), linear.weight.shape
    quantization.initialize_module_for_quantization(layer, scheme)
    height, width = args.block_structure or (1, args.group_size or columns)
    if args.strategy == "tensor":
        height = rows
    padded = torch.nn.functional.pad(linear.weight.data, (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scales, zeros = calculate_qparams(low, high, args, overall)
    layer.weight_scale.data.copy_(scales.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zeros.reshape(layer.weight_zero_point.shape))
    compressors.compress_module(layer)
    state = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    compressors.decompress_module(layer)
    return state, layer.weight.data


def transformers_fp8(linear, scale_format):
    from transformers.integrations import finegrained_fp8 as fp8

    config = transformers.FineGrainedFP8Config(
        weight_block_size=(GROUP, GROUP), scale_fmt=scale_format
    )
    quantizer = types.SimpleNamespace(quantization_config=config)
    written = fp8.Fp8Quantize(quantizer).convert({"layer.weight": linear.weight.data})
    state = {name.removeprefix("layer."): tensor for name, tensor in written.items()}
    return state, fp8.Fp8Dequantize(quantizer)._dequantize_one(*state.values(), torch.float32)


def gpt_oss_mxfp4(linear):
    """The writer of gpt-oss needs a GPU, so only the reader here is that format's own."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    state, _ = compressed_tensors(linear, "MXFP4A16")
    blocks, scales = state["weight_packed"].unflatten(1, (-1, 16)), state["weight_scale"]
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)
    return {"weight.blocks": blocks, "weight.scales": scales}, values[0].T


def mlx(linear, **scheme):
    import mlx.core as mx

    weight = mx.array(linear.weight.float().numpy()).astype(mx.bfloat16)
    parts = mx.quantize(weight, **scheme)
    wide = [part.astype(mx.float32) if part.dtype == mx.bfloat16 else part for part in parts]
    decoded = mx.dequantize(*wide, **scheme, dtype=mx.float32)
    stored = [torch.from_numpy(np.array(part)) for part in wide]
    stored = [part.bfloat16() if part.is_floating_point() else part for part in stored]
    state = dict(zip(("weight", "scales", "biases"), stored, strict=False))
    return state | {"config": {"quantization": scheme}}, torch.from_numpy(np.array(decoded))


def torchao(linear, make):
    """`make` is given the package and the weight, and returns a tensor subclass."""
    import torchao
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    weight = make(torchao, linear.weight.data)
    state, metadata = flatten_tensor_state_dict({"m.weight": weight})
    state = {name.removeprefix("m."): tensor for name, tensor in state.items()}
    takes_dtype = type(weight).__name__ in ("MXTensor", "NVFP4Tensor")
    decoded = weight.dequantize(torch.float32) if takes_dtype else weight.dequantize()
    return state | {"metadata": metadata["m.weight"]}, decoded


def torchao_mx(ao, weight, dtype, tiled):
    make = ao.prototype.mx_formats.mx_tensor.MXTensor.to_mx
    return make(weight, dtype, is_swizzled_scales=tiled)


def torchao_nvfp4(ao, weight, tiled):
    module = ao.prototype.mx_formats.nvfp4_tensor
    overall = module.per_tensor_amax_to_scale(weight.abs().max())
    return module.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=overall, is_swizzled_scales=tiled)


TORCHAO = {
    "fp8": lambda ao, w: ao.quantization.Float8Tensor.from_hp(w),
    "int8": lambda ao, w: ao.quantization.Int8Tensor.from_hp(w, ao.quantization.PerRow()),
    "int4": lambda ao, w: ao.quantization.IntxUnpackedToInt8Tensor.from_hp(
        w, (1, GROUP), torch.int4, mapping_type=ao.quantization.MappingType.ASYMMETRIC
    ),
    "mxfp8": partial(torchao_mx, dtype=torch.float8_e4m3fn, tiled=True),
    "mxfp4": partial(torchao_mx, dtype=torch.float4_e2m1fn_x2, tiled=False),
    "nvfp4": partial(torchao_nvfp4, tiled=False),
    "nvfp4-tiled": partial(torchao_nvfp4, tiled=True),
}


def quanto(linear, kind):
    from optimum import quanto

    model = torch.nn.Sequential(copy.deepcopy(linear))
    quanto.quantize(model, weights=kind)
    quanto.freeze(model)
    return model[0].state_dict(), model[0].weight.dequantize()


def comfy(linear, layout, marker, **options):
    """comfy-kitchen packs the weight. The marker is ComfyUI's own, which it adds on saving."""
    from comfy_kitchen import tensor

    layout = getattr(tensor, layout)
    codes, params = layout.quantize(linear.weight.float(), **options)
    state = {f"weight{end}": t for end, t in layout.state_dict_tensors(codes, params).items()}
    stated = {key: value for key, value in options.items() if key.startswith("convrot")}
    text = json.dumps({"format": marker, **stated}).encode()
    state["comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
    return state, layout.dequantize(codes, params)


QUANTIZERS = {
    **{f"mlx-{n}": partial(mlx, bits=n, group_size=GROUP) for n in (2, 3, 4, 5, 6, 8)},
    **{f"mlx-{mode}": partial(mlx, mode=mode) for mode in ("mxfp4", "mxfp8", "nvfp4")},
    **{f"torchao-{name}": partial(torchao, make=make) for name, make in TORCHAO.items()},
    **{f"quanto-{kind}": partial(quanto, kind=kind) for kind in ("qint8", "qfloat8")},
    "comfy-fp8": partial(comfy, layout="TensorCoreFP8Layout", marker="float8_e4m3fn"),
    "comfy-mxfp8": partial(comfy, layout="TensorCoreMXFP8Layout", marker="mxfp8"),
    "comfy-nvfp4": partial(comfy, layout="TensorCoreNVFP4Layout", marker="nvfp4"),
    "comfy-int8": partial(comfy, layout="TensorWiseINT8Layout", marker="int8_tensorwise"),
    "comfy-int8-rotated": partial(
        comfy,
        layout="TensorWiseINT8Layout",
        marker="int8_tensorwise",
        per_channel=True,
        convrot=True,
        convrot_groupsize=GROUP,
    ),
    "comfy-w4a4": partial(
        comfy, layout="TensorCoreConvRotW4A4Layout", marker="convrot_w4a4", convrot_groupsize=GROUP
    ),
    "bitsandbytes-nf4": partial(bitsandbytes_4bit, kind="nf4", nested=False),
    "bitsandbytes-nf4-nested": partial(bitsandbytes_4bit, kind="nf4", nested=True),
    "bitsandbytes-fp4-nested": partial(bitsandbytes_4bit, kind="fp4", nested=True),
    "bitsandbytes-8bit": bitsandbytes_8bit,
    **{f"auto_gptq-{bits}bit": partial(auto_gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "auto_gptq-reordered": partial(auto_gptq, bits=4, reordered=True),
    "gptqmodel-v2": gptqmodel_v2,
    "autoawq-gemm": auto_awq,
    **{
        f"compressed-{preset}": partial(compressed_tensors, preset=preset, group_size=GROUP)
        for preset in ("W4A16", "W4A16_ASYM")
    },
    "compressed-W3A16": partial(compressed_tensors, preset="W4A16", group_size=GROUP, num_bits=3),
    **{
        f"compressed-{preset}": partial(compressed_tensors, preset=preset)
        for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4A16", "NVFP4A16")
    },
    "transformers-fp8": partial(transformers_fp8, scale_format="float"),
    "transformers-fp8-ue8m0": partial(transformers_fp8, scale_format="ue8m0"),
    "transformers-mxfp4": gpt_oss_mxfp4,
}
ADAPTERS = {
    "peft-lora": {"target_modules": "all-linear"},
    "peft-patterns": {
        "target_modules": ["q_proj", "down_proj", "embed_tokens"],
        "rank_pattern": {"down_proj": 2},
        "alpha_pattern": {"q_proj": 3},
        "use_rslora": True,
        "modules_to_save": ["lm_head"],
    },
    "peft-dora": {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "use_dora": True},
    "peft-dora-conv1d": {"target_modules": ["c_attn", "c_proj"], "use_dora": True},
    **{
        f"peft-{start}": {"target_modules": ["q_proj"], "init_lora_weights": start}
        for start in ("orthogonal", "mica", "nora")
    },
    "peft-conv1d": {"target_modules": ["c_attn", "c_proj"]},
}


def write(folder, tensors, metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata)


def write_quantized(model, folder, quantize):
    stored, expected, metadata, config = dict(model.state_dict()), {}, {}, None
    for name, linear in model.named_modules():
        if isinstance(linear, torch.nn.Linear) and name != "lm_head":
            del stored[f"{name}.weight"]
            state, expected[f"{name}.weight"] = quantize(linear)
            config = state.pop("config", None)
            if "metadata" in state:
                metadata[f"{name}.weight"] = state.pop("metadata")
            stored |= {f"{name}.{part}": tensor for part, tensor in state.items()}
    if metadata:
        metadata["tensor_names"] = json.dumps(list(metadata))
    write(folder / "stored", stored, metadata or None)
    if config:
        (folder / "stored/config.json").write_text(json.dumps(config))
    write(folder / "expected", expected)


def write_adapter(model, folder, options):
    # peft would look into these, and they are only half installed.
    sys.modules.update(dict.fromkeys(("gptqmodel", "auto_gptq", "awq", "torchao")))
    import peft

    if "c_attn" in options["target_modules"]:
        config = transformers.GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=512)
        model = transformers.GPT2LMHeadModel(config)
    model = copy.deepcopy(model).float()
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, **options))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.01 * torch.randn_like(parameter)
    tuned.save_pretrained(folder / "stored")
    tuned.merge_and_unload().save_pretrained(folder / "expected")


def write_mlx_adapter(model, folder, kind):
    import mlx.core as mx
    from mlx.utils import tree_flatten, tree_map, tree_unflatten
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    copy.deepcopy(model).float().save_pretrained(folder / "base")
    tuned, _ = load_model(folder / "base")
    tuned.freeze()
    settings = {"rank": 8, "scale": 2.0, "dropout": 0.0}
    linear_to_lora_layers(tuned, 1, settings, use_dora=kind == "dora")
    tuned.update(
        tree_map(lambda p: p + 0.01 * mx.random.normal(p.shape), tuned.trainable_parameters())
    )
    config = {"model": str(folder / "base"), "fine_tune_type": kind, "lora_parameters": settings}
    for name in ("stored", "expected"):
        (folder / name).mkdir()
    (folder / "stored/adapter_config.json").write_text(json.dumps(config))
    factors = dict(tree_flatten(tuned.trainable_parameters()))
    mx.save_safetensors(str(folder / "stored/adapters.safetensors"), factors)
    fused = [
        (name, layer.fuse()) for name, layer in tuned.named_modules() if hasattr(layer, "fuse")
    ]
    tuned.update_modules(tree_unflatten(fused))
    merged = dict(tree_flatten(tuned.parameters()))
    mx.save_safetensors(str(folder / "expected/model.safetensors"), merged)


def write_diffusers_adapter(_, folder, kind):
    """A small UNet's LoRA as diffusers saves it, or as diffusers converts that for kohya."""
    sys.modules["torchao"] = None
    import diffusers
    import peft

    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=48,
    )
    unet.save_pretrained(folder / "base")
    # The conversion for kohya takes alpha to be the rank.
    config = peft.LoraConfig(
        r=4,
        lora_alpha=4 if kind == "kohya" else 12,
        target_modules=["to_q", "to_k", "to_out.0", "conv1"],
    )
    unet.add_adapter(config)
    for name, parameter in unet.named_parameters():
        if "lora_B" in name:
            parameter.data += 0.01 * torch.randn_like(parameter)
    state = peft.get_peft_model_state_dict(unet)
    if kind == "kohya":
        state = {f"unet.{name}": tensor for name, tensor in state.items()}
        write(folder / "stored", diffusers.utils.convert_state_dict_to_kohya(state))
    else:
        diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights(
            folder / "stored", state, unet_lora_adapter_metadata=config.to_dict()
        )
    unet.fuse_lora()
    unet.unload_lora()
    unet.save_pretrained(folder / "expected")


def write_modelopt_experts(_, folder):
    """ModelOpt's export of one stack of Llama 4's experts, which is [expert, in, out]."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export.unified_export_hf import _export_quantized_weight
    from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

    config = transformers.Llama4TextConfig(
        hidden_size=128, intermediate_size=96, num_local_experts=4
    )
    model = torch.nn.ModuleDict({"experts": Llama4TextExperts(config)})
    for parameter in model.parameters():
        parameter.normal_(0, 0.02)
    write(folder / "base", model.state_dict())
    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, lambda m: m["experts"](torch.randn(8, 128)))
    experts, expected = model["experts"], {}
    for name in ("gate_up_proj", "down_proj"):
        quantizer = getattr(experts, f"{name}_weight_quantizer")
        expected[f"experts.{name}"] = quantizer(getattr(experts, name).data)
        _export_quantized_weight(experts, torch.float32, name)
    write(folder / "stored", {n: t for n, t in model.state_dict().items() if "quantizer" not in n})
    write(folder / "expected", expected)


WRITERS = {
    "modelopt-experts": write_modelopt_experts,
    **{f"adapter-mlx-{kind}": partial(write_mlx_adapter, kind=kind) for kind in ("lora", "dora")},
    **{
        f"adapter-{kind}": partial(write_diffusers_adapter, kind=kind)
        for kind in ("diffusers", "kohya")
    },
}
"""Cases that write a base of their own."""


def main(source, folder, *cases):
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=1)
    model.resize_token_embeddings(1024)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    model.save_pretrained(Path(folder, "base"))
    failures = {}
    for case in cases or (*QUANTIZERS, *WRITERS, *ADAPTERS):
        try:
            if case in WRITERS:
                WRITERS[case](model, Path(folder, case))
            elif case in ADAPTERS:
                write_adapter(model, Path(folder, case), ADAPTERS[case])
            else:
                write_quantized(model, Path(folder, case), QUANTIZERS[case])
            failures[case] = None
        except Exception as error:  # A library that does not run here is reported as that.
            failures[case] = f"{type(error).__name__}: {error}".splitlines()[0]
    Path(folder, "cases.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
