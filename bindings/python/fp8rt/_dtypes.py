"""The traits of each dtype and of each scaling block. A new one is a row in its table."""

from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from . import _abi

Block: TypeAlias = str | tuple[int, int]


class DTypeTraits(NamedTuple):
    name: str
    kind: Literal["float", "fp8", "integer", "scale"]
    scalar: Any
    dlpack_code: int


DTYPES = {
    _abi.FLOAT32: DTypeTraits("float32", "float", np.float32, 2),
    _abi.FLOAT16: DTypeTraits("float16", "float", np.float16, 2),
    _abi.BFLOAT16: DTypeTraits("bfloat16", "float", ml_dtypes.bfloat16, 4),
    _abi.UINT8: DTypeTraits("uint8", "integer", np.uint8, 1),
    _abi.INT32: DTypeTraits("int32", "integer", np.int32, 0),
    _abi.INT64: DTypeTraits("int64", "integer", np.int64, 0),
    _abi.E4M3FN: DTypeTraits("e4m3fn", "fp8", ml_dtypes.float8_e4m3fn, 10),
    _abi.E5M2: DTypeTraits("e5m2", "fp8", ml_dtypes.float8_e5m2, 12),
    _abi.E4M3FNUZ: DTypeTraits("e4m3fnuz", "fp8", ml_dtypes.float8_e4m3fnuz, 11),
    _abi.E5M2FNUZ: DTypeTraits("e5m2fnuz", "fp8", ml_dtypes.float8_e5m2fnuz, 13),
    _abi.E8M0FNU: DTypeTraits("e8m0fnu", "scale", ml_dtypes.float8_e8m0fnu, 14),
}


def _by_name(*kinds: str) -> dict[str, int]:
    return {traits.name: code for code, traits in DTYPES.items() if traits.kind in kinds}


FLOATS, FORMATS = _by_name("float"), _by_name("fp8")
PLAIN, RESULTS = _by_name("float", "integer", "scale"), _by_name("float", "fp8")
DTYPE_NAMES = {code: traits.name for code, traits in DTYPES.items()}
NUMPY_DTYPES: dict[int, np.dtype[Any]] = {code: np.dtype(it.scalar) for code, it in DTYPES.items()}
NUMPY_CODES = {dtype: code for code, dtype in NUMPY_DTYPES.items()}


class BlockTraits(NamedTuple):
    name: Block
    # Under one scale, where 0 is all of them.
    rows: int
    cols: int
    scale_dtype: int = _abi.FLOAT32


BLOCKS = {
    _abi.BLOCK_TENSOR: BlockTraits("tensor", 0, 0),
    _abi.BLOCK_ROW: BlockTraits("row", 1, 0),
    _abi.BLOCK_COLUMN: BlockTraits("column", 0, 1),
    _abi.BLOCK_1X128: BlockTraits((1, 128), 1, 128),
    _abi.BLOCK_128X1: BlockTraits((128, 1), 128, 1),
    _abi.BLOCK_128X128: BlockTraits((128, 128), 128, 128),
    _abi.BLOCK_1X32: BlockTraits((1, 32), 1, 32, _abi.E8M0FNU),
    _abi.BLOCK_32X1: BlockTraits((32, 1), 32, 1, _abi.E8M0FNU),
}
MX_BLOCKS = [code for code, traits in BLOCKS.items() if traits.scale_dtype == _abi.E8M0FNU]
BLOCK_NAMES = {code: traits.name for code, traits in BLOCKS.items()}
BLOCK_TRANSPOSES = {
    code: other
    for code, one in BLOCKS.items()
    for other, two in BLOCKS.items()
    if (one.rows, one.cols) == (two.cols, two.rows)
}


def scales_shape(rows: int, cols: int, block: int) -> tuple[int, int]:
    _, down, across, _ = BLOCKS[block]
    return (rows + down - 1) // down if down else 1, (cols + across - 1) // across if across else 1
