"""Check the PyTorch and ONNX readers against files from torch's and onnx's own writers.

Needs torch, transformers, peft, onnx, onnxscript and onnxruntime. Two steps, so that they can
run in two environments: `write FOLDER` needs only those, and `check FOLDER` only Weightprint.
Each case is a folder with the file under test, and the same weights as safetensors.
"""

import argparse
import itertools
import json
import os
import re
import sys
import zipfile
from pathlib import Path

RANKS = 3


def new_case(work, name, expected, file="", outcome="identical"):
    """`outcome` is a kind of relation, or words that a refusal or a skip must hold."""
    from safetensors.torch import save_file

    (folder := work / name / "model").mkdir(parents=True)
    copies = {key: value.detach().clone().contiguous() for key, value in expected.items()}
    save_file(copies, work / name / "expected.safetensors")
    (work / name / "case.json").write_text(json.dumps({"file": file, "outcome": outcome}))
    return folder / file


def llama(**options):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 301}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes, **options)
    return transformers.LlamaForCausalLM(config).eval()


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Linear(48, 80), nn.ReLU(), nn.Linear(80, 80), nn.LayerNorm(80), nn.Linear(80, 40)
    return nn.Sequential(*layers).eval()


def write_saved(work):
    import torch

    state, base, net = llama().state_dict(), torch.randn(700, 96), network()
    views = {
        "offset": base[100:300],
        "columns": base[:, 8:72],
        "every_other": base[::2, ::2],
        "transposed": base[300:].T,
        "transposed_slice": base[:90, :50].T,
        "column": base[:, 5],
        "channels_last": torch.randn(40, 8, 3, 3).to(memory_format=torch.channels_last),
        "experts": torch.randn(4, 64, 48).transpose(1, 2),
        "doubles": torch.randn(64, 96, dtype=torch.float64)[:, :48],
        "expanded": torch.randn(64).expand(40, 64),
        "attention_mask": torch.ones(20, 20).tril().T,
        "position_ids": torch.arange(20).expand(3, 20),
        "scalar": torch.tensor(2.5),
        "parameter": torch.nn.Parameter(torch.randn(50, 50)),
    }
    floats = [
        *("float64", "float32", "float16", "bfloat16"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    ]
    typed = {name: torch.randn(40, 64).to(getattr(torch, name)) for name in floats}
    optimizer = torch.optim.AdamW(net.parameters())
    net(torch.randn(4, 48)).sum().backward()
    optimizer.step()
    training = {"opt": optimizer.state_dict(), "args": argparse.Namespace(), "loss": base[0, 0]}
    objects = {
        "llama": (state, state),
        "views": (views, views),
        "dtypes": (typed, typed),
        "nested": ({"state_dict": net.state_dict(), **training}, net.state_dict()),
        "module": (net, net.state_dict()),
        "llama module": ({"model": llama()}, state),
    }
    for name, (saved, expected) in objects.items():
        for layout in ("zip", "legacy"):
            for protocol in (2, 4):
                path = new_case(work, f"{name}, {layout}, protocol {protocol}", expected, "m.pt")
                options = {"_use_new_zipfile_serialization": layout == "zip"}
                torch.save(saved, path, pickle_protocol=protocol, **options)
    for name, tensor in {
        "sparse": base.to_sparse(),
        "meta": base.to("meta"),
        "quantized": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
        "NumPy": base.numpy(),
        "negated": base._neg_view(),
    }.items():
        torch.save(state | {"odd": tensor}, new_case(work, name, state, "m.pt", name))


def write_folders(work):
    import peft
    import torch
    import transformers
    from huggingface_hub import save_torch_state_dict

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    t5 = transformers.T5Config(vocab_size=301, d_model=64, d_ff=96, num_layers=1, d_kv=8)
    for name, model in {
        "tied Llama": llama(tie_word_embeddings=True),
        "tied BERT": transformers.BertForMaskedLM(
            transformers.BertConfig(vocab_size=301, num_hidden_layers=2, **sizes)
        ),
        "tied T5": transformers.T5ForConditionalGeneration(t5),
    }.items():
        folder = new_case(work, name, {})
        model.save_pretrained(folder)
        (folder / "model.safetensors").replace(folder.parent / "expected.safetensors")
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        torch.save({"cpu": torch.get_rng_state()}, folder / "rng_state.pth")
    state = llama().state_dict()
    folder = new_case(work, "sharded", state)
    save_torch_state_dict(dict(state), folder, max_shard_size="100KB", safe_serialization=False)
    llama().save_pretrained(work / "base")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(work / "base"), config
    )
    tuned.save_pretrained(work / "lora", safe_serialization=False)
    merged = tuned.merge_and_unload().state_dict()
    (work / "lora").replace(new_case(work, "adapter_model.bin", merged, outcome="drift 0"))


def write_refused(work):
    """Each message's line for converting the file is run, and its result checked too."""
    import torch

    net = network()
    tied = net.state_dict() | {"tied": net[0].weight.detach()}
    path = new_case(work, "compressed", tied, "m.ckpt", "compressed")
    torch.save({"state_dict": tied, "epoch": 3}, work / "plain.ckpt")
    with zipfile.ZipFile(work / "plain.ckpt") as plain, zipfile.ZipFile(path, "w", 8) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    path = new_case(work, "TorchScript", net.state_dict(), "m.pt", "TorchScript")
    torch.jit.script(net).save(path)
    advice = {}
    source = Path(__file__).parents[1] / "src/weightprint/formats/containers/unsupported.py"
    exec(re.sub(r"from weightprint.*", "", source.read_text()), advice)
    for name, file, key, expected in (
        ("compressed", "m.ckpt", "PICKLE_ADVICE", tied),
        ("TorchScript", "m.pt", "TORCHSCRIPT_ADVICE", net.state_dict()),
    ):
        os.chdir(new_case(work, f"{name}, converted as advised", expected))
        line = advice[key].partition("sandbox: ")[2]
        exec(f"import torch, safetensors.torch; {line}", {"PATH": work / name / "model" / file})


def write_rank(rank, work):
    import torch
    import torch.distributed as dist
    from torch.distributed import checkpoint
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{work}/ranks", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = llama().state_dict() | {"experts": torch.randn(4, 64, 48)}
    for axis in (0, -1):
        name = f"distributed, {RANKS} ranks, axis {axis}"
        if not rank:
            new_case(work, name, state)
        dist.barrier()
        split = {k: distribute_tensor(v, mesh, [Shard(axis % v.ndim)]) for k, v in state.items()}
        slots = {"state": {key: {"exp_avg": value * 2} for key, value in split.items()}}
        saved = {"app": {"model": split, "optim": slots}, "step": 3}
        checkpoint.save(saved, checkpoint_id=work / name / "model")
    dist.destroy_process_group()


def write_onnx(work):
    import onnx
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic

    net, example = network(), (torch.randn(2, 5, 48),)
    state = net.state_dict()
    exported = new_case(work, "ONNX, TorchScript exporter", state, "m.onnx")
    torch.onnx.export(net, example, exported, dynamo=False)
    path = new_case(work, "ONNX, dynamo exporter, external data", state, "m.onnx")
    torch.onnx.export(net, example, path, dynamo=True, external_data=True, verbose=False)
    path = new_case(work, "ONNX, Gemm", state, "m.onnx")
    torch.onnx.export(net, (example[0][0],), path, dynamo=False)
    path = new_case(work, "ONNX, a file for each tensor", state, "m.onnx")
    onnx.save(onnx.load(exported), path, save_as_external_data=True, all_tensors_to_one_file=False)
    model = onnx.load(exported)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        listed = onnx.helper.make_tensor(
            tensor.name, tensor.data_type, values.shape, values.ravel()
        )
        model.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=listed)
        )
    del model.graph.initializer[:]
    onnx.save(model, new_case(work, "ONNX, Constant nodes with float_data", state, "m.onnx"))
    for kind, per_channel in itertools.product((QuantType.QInt8, QuantType.QUInt8), (False, True)):
        name = f"ONNX, {kind.name}, a scale for {'each channel' if per_channel else 'the whole'}"
        has_listed_zeros = per_channel and kind == QuantType.QUInt8
        outcome = "not decoded" if has_listed_zeros else "quantized copy"
        path = new_case(work, name, state, "m.onnx", outcome)
        quantize_dynamic(exported, path, per_channel=per_channel, weight_type=kind)


def write(work):
    import torch

    for step in (write_saved, write_folders, write_refused, write_onnx):
        step(work)
    torch.multiprocessing.spawn(write_rank, (work,), RANKS)


def outcome_of(folder, file, outcome, settings):
    import numpy as np

    import weightprint

    model, expected = folder / "model" / file, folder / "expected.safetensors"
    if outcome == "identical":
        with (
            weightprint.open_checkpoint(model) as found,
            weightprint.open_checkpoint(expected) as own,
        ):
            if wrong := [
                n for n in own.tensors if not np.array_equal(found.tensor(n), own.tensor(n))
            ]:
                return f"open_checkpoint differs in {wrong}"
        gate = weightprint.verify(
            model, base=expected, expect="identical", exact=True, settings=settings
        )
        return "identical" if gate.ok else str(gate)
    if outcome == "quantized copy":
        gate = weightprint.verify(
            model, base=expected, expect="quantized", exact=True, settings=settings
        )
        return outcome if gate.ok else str(gate)
    if outcome == "drift 0":
        drift = weightprint.compare(expected, model, settings=settings).drift
        return f"drift {round(drift, 4):g}"
    try:
        return "; ".join(entry.reason for entry in weightprint.inspect(model).skipped)
    except weightprint.FormatError as error:
        return str(error).partition(": ")[2][:60]


def check(work):
    from weightprint.settings import Settings

    cases, wrong = sorted(work.glob("*/case.json")), 0
    for path in cases:
        case = json.loads(path.read_text())
        found = outcome_of(path.parent, **case, settings=Settings(home=path.parent / "home"))
        is_right = found == case["outcome"] or (
            case["outcome"] not in ("identical", "quantized copy", "drift 0")
            and case["outcome"] in found
        )
        wrong += not is_right
        print(f"| {path.parent.name} | {found[:600]} | {'right' if is_right else 'WRONG'} |")
    print(f"{len(cases) - wrong} of {len(cases)} right")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.containers_writers", description=__doc__
    )
    parser.add_argument("step", choices=("write", "check"))
    parser.add_argument("work", type=Path)
    options = parser.parse_args()
    {"write": write, "check": check}[options.step](options.work.absolute())
