"""The offsets that group rows, as descriptions hand them to the library."""

from typing import Any, NamedTuple

from . import _abi
from ._arguments import integer
from ._call import OPTIONAL_INDICES, Call
from ._dtypes import DTYPE_NAMES
from ._errors import Error
from ._matrix import Matrix, Stacking

OFFSET_ROLES = {"ends": OPTIONAL_INDICES, "counts": OPTIONAL_INDICES}
_SLOT = 128


class Offsets(NamedTuple):
    ends: Matrix | None
    counts: Matrix | None

    @property
    def groups(self) -> int:
        return self.ends.shape[0] if self.ends else 0

    def options(self, expected_rows: int | None = None) -> dict[str, Any]:
        """The fields of the call's options."""
        if expected_rows is None:
            return self._asdict()
        return self._asdict() | {"expected_rows": integer("expected_rows", expected_rows, 1)}

    def padded(self, x: Matrix, block: int) -> tuple[tuple[int, int], Stacking]:
        """The shape and the stacking of x's padded transpose."""
        return padded_transpose(x.layout.rows, x.layout.cols, self.groups, block)


def padded_transpose(
    rows: int, cols: int, groups: int, block: int
) -> tuple[tuple[int, int], Stacking]:
    scales_groups = groups if block == _abi.BLOCK_ROW and groups > 1 else 0
    stacking = Stacking(scales_groups=scales_groups, total_rows=rows)
    return (cols, _SLOT * (rows // _SLOT + groups)), stacking


def _contiguous(call: Call, name: str, offsets: Matrix) -> Matrix:
    if offsets.layout.dtype != _abi.INT32 or len(offsets.shape) != 1 or not offsets.shape[0]:
        raise Error(
            f"{name} is {DTYPE_NAMES[offsets.layout.dtype]} {list(offsets.shape)}, but must be "
            "int32 [G], with a value for each of at least one group"
        )
    if offsets.layout.col_stride == 1:
        return offsets
    call.invoke("copy", offsets, dense := call.dense(offsets.shape, _abi.INT32))
    return dense


def checked_offsets(call: Call, ends: Matrix | None, counts: Matrix | None) -> Offsets:
    if counts and not ends:
        raise Error("counts is given, but ends is not")
    return Offsets(
        ends and _contiguous(call, "ends", ends), counts and _contiguous(call, "counts", counts)
    )
