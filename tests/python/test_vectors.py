"""The cases of tests/vectors/README.md. As a script, this writes their files."""

from pathlib import Path

import ml_dtypes
import numpy as np

import fp8rt
import oracle
from test_saved_format import DELAYED, E5M2, saved

DATA = Path(__file__).parents[1] / "vectors/data"


def spread(rows, cols, seed):
    """Magnitudes within a factor of 8 in a row, whose products therefore add up exactly."""
    index = np.arange(rows * cols).reshape(rows, cols) * 7919 + seed
    sign = np.where(index % 11 < 5, -1, 1)
    return (sign * (143 + index % 997) / 333 * 2.0 ** (np.arange(rows) % 3)[:, None]).astype("f4")


X = spread(5, 136, 1)
W = (3 * spread(130, 136, 2) / 2.0 ** (np.arange(130) % 3)[:, None]).astype(ml_dtypes.bfloat16)
W[128:] *= 4
W[:, 128:] *= 2
BIAS = np.arange(-65, 65, dtype=np.float32) / 4
INPUTS = {"x.f32": X, "w.bf16": W, "bias.f32": BIAS}


def files(quantized, product, scaler):
    contents = {name: array.tobytes() for name, array in INPUTS.items()}
    for name, (codes, scales) in quantized.items():
        contents |= {f"{name}.codes": codes.tobytes(), f"{name}.scales": scales.tobytes()}
    return contents | {"product.f32": product.tobytes(), "scaler.saved": scaler}


def by_the_oracle():
    quantized = {format: oracle.quantize(X, format, "row") for format in oracle.FORMATS}
    a, b = (
        oracle.decode(*oracle.quantize(x, block=block, power_of_two=True), "e4m3fn", block)
        for x, block in ((X, (1, 128)), (W, (128, 128)))
    )
    terms = a[:, None] * b
    unit = 2.0**-8
    assert (terms % unit == 0).all()
    assert (np.abs(terms).sum(-1) + np.abs(BIAS)).max() < 2**24 * unit

    of_x, of_w = oracle.amax(X).item(), oracle.amax(W).item()
    multiplier = oracle.largest("e5m2") / 2 / np.float32(of_x)
    state = [1 / multiplier, multiplier, of_w, 0, of_x, 0, 0, 0]
    quantized["resumed"] = oracle.quantize(X, "e5m2", margin=1, given=max(of_x, of_w))
    product = (terms.sum(-1) + BIAS).astype(np.float32)
    return files(quantized, product, saved((DELAYED, E5M2, 1, 0, 4, 0, 0), state))


def by_the_library():
    results = {format: fp8rt.quantize(X, format, block="row") for format in oracle.FORMATS}
    a = fp8rt.quantize(X, block=(1, 128), power_of_two=True)
    b = fp8rt.quantize(W, block=(128, 128), power_of_two=True)

    scaler = fp8rt.Scaler.delayed("e5m2", history=4, margin=1)
    scaler.quantize(X)
    fp8rt.update(scaler)
    scaler.quantize(W)
    resumed = fp8rt.Scaler.load((DATA / "scaler.saved").read_bytes(), "cpu")
    fp8rt.update(resumed)
    results["resumed"] = resumed.quantize(X)

    quantized = {name: (q.codes(), q.scales()) for name, q in results.items()}
    return files(quantized, fp8rt.matmul(a, b.T, bias=BIAS), scaler.save())


def stored():
    return {path.name: path.read_bytes() for path in DATA.iterdir()}


def test_the_files_are_the_oracles():
    assert stored() == by_the_oracle()


def test_python_gives_the_same_bytes():
    assert by_the_library() == stored()


if __name__ == "__main__":
    for name, contents in by_the_oracle().items():
        (DATA / name).write_bytes(contents)
