"""Hold GGUF's block types against llama.cpp's own quantizer, on real weights.

    python -m benchmarks.rounding --ggml PATH/TO/libggml-base.so MODEL...

For each type: whether the decoded values equal llama.cpp's, the measured rounding error of a
tensor over the expected one, and how many tensors the check of `verify --exact` passes, as they
are and with a 1% low-rank edit made before quantizing.
"""

import argparse
import ctypes
from collections.abc import Iterator

import gguf
import numpy as np

import weightprint
from weightprint.formats import encodings
from weightprint.formats.encodings.ggml import BLOCK_TYPES
from weightprint.formats.model import Encoding, Matrix, Span

SUPER_BLOCK = 256


def samples(models: list[str], count: int, values: int) -> Iterator[np.ndarray]:
    """The first rows of `count` matrices of each model, spread over its layers."""
    for model in models:
        with weightprint.open_checkpoint(model) as checkpoint:
            wide = [
                tensor
                for tensor in checkpoint.tensors.values()
                if len(tensor.shape) == 2 and min(tensor.shape) >= 64
                if tensor.shape[1] >= SUPER_BLOCK
            ]
            for index in np.random.default_rng(0).permutation(len(wide))[:count]:
                name, columns = wide[index].name, wide[index].shape[1]
                rows = next(checkpoint.iter_rows(name, batch=max(values // columns, 8)))
                yield np.ascontiguousarray(rows[:, : columns - columns % SUPER_BLOCK])


def low_rank_edit(weights: np.ndarray, size: float = 0.01) -> np.ndarray:
    rng = np.random.default_rng(0)
    edit = rng.normal(size=(len(weights), 4)) @ rng.normal(size=(4, weights.shape[1]))
    return weights + (edit * size * np.linalg.norm(weights) / np.linalg.norm(edit)).astype("f4")


class Ggml:
    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)

    def quantize(self, kind: str, weights: np.ndarray, importance: bool) -> np.ndarray:
        code, (rows, columns) = gguf.GGMLQuantizationType[kind], weights.shape
        block, size = gguf.GGML_QUANT_SIZES[code]
        stored = np.zeros(weights.size // block * size, np.uint8)
        usage = np.random.default_rng(0).lognormal(0, 1, columns).astype(np.float32)
        needed = importance or self.library.ggml_quantize_requires_imatrix(int(code)) & 1
        counts = map(ctypes.c_int64, (0, rows, columns))
        self.library.ggml_quantize_chunk(
            int(code), weights.ctypes, stored.ctypes, *counts, usage.ctypes if needed else None
        )
        return stored

    def dequantize(self, kind: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        values = np.zeros(shape, np.float32)
        name = "dequantize_row_" + kind.lower().replace("_k", "_K")
        getattr(self.library, name)(stored.ctypes, values.ctypes, ctypes.c_int64(values.size))
        return values


def measure(ggml: Ggml, kind: str, weights: np.ndarray, source: np.ndarray, importance: bool):
    """Quantize `source`, and hold the result against `weights`."""
    stored = ggml.quantize(kind, source, importance)
    spans = (Span("", 0, len(stored)),)
    rows = (Matrix("", weights.shape, *weights.shape, Encoding(kind), spans), 0, len(weights))
    values = encodings.decode(*rows, [stored])
    agrees = np.allclose(values, ggml.dequantize(kind, stored, weights.shape), rtol=1e-6, atol=1e-7)
    error = weights - values
    ratio = np.linalg.norm(error) / np.linalg.norm(
        encodings.rounding_noise(*rows, [stored], values)
    )
    bounds = encodings.rounding_bounds(*rows, [stored], values)
    return (
        agrees,
        ratio,
        bounds and bool(np.all((-bounds.below <= error) & (error <= bounds.above))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--ggml", required=True, help="llama.cpp's libggml-base")
    parser.add_argument("--tensors", type=int, default=8, help="matrices from each model")
    parser.add_argument("--values", type=int, default=1 << 16, help="values from each matrix")
    parser.add_argument("--types", nargs="+", default=list(BLOCK_TYPES))
    parser.add_argument("--importance", action="store_true", help="use a random importance matrix")
    options = parser.parse_args()
    ggml, tensors = (
        Ggml(options.ggml),
        list(samples(options.models, options.tensors, options.values)),
    )
    print("| type | as llama.cpp | measured / expected: min, median, max | honest | edited |")
    print("|---|---|---|---|---|")
    for kind in options.types:
        agrees, ratios, honest = zip(
            *(measure(ggml, kind, one, one, options.importance) for one in tensors), strict=True
        )
        spread = ", ".join(f"{ratio:.3f}" for ratio in np.percentile(ratios, [0, 50, 100]))
        passed = "no bound | no bound"
        if honest[0] is not None:
            edited = sum(
                measure(ggml, kind, one, low_rank_edit(one), options.importance)[2]
                for one in tensors
            )
            passed = f"{sum(honest)} of {len(tensors)} | {edited}"
        print(f"| {kind} | {'yes' if all(agrees) else 'NO'} | {spread} | {passed} |", flush=True)


if __name__ == "__main__":
    main()
