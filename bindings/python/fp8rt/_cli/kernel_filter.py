"""Narrows the list of every kernel down to those that some dtypes need."""

from __future__ import annotations

from dataclasses import dataclass

from .problems import FORMATS, ITEM_BYTES


def dtypes_of(line: str) -> dict[str, str]:
    """The options of a kernel's line whose values are dtypes."""
    pairs = (word.partition("=")[::2] for word in line.split()[1:])
    return {name: value for name, value in pairs if value in FORMATS or value in ITEM_BYTES}


@dataclass(frozen=True)
class KernelFilter:
    """What a program uses. None stands for anything."""

    pairs: list[tuple[str, str]] | None
    in_dtypes: list[str] | None
    out_dtypes: list[str] | None

    def keeps(self, line: str) -> bool:
        dtypes = dtypes_of(line)
        if "lhs" in dtypes:
            return self._keeps_matmul((dtypes["lhs"], dtypes["rhs"]), dtypes.get("out"))
        if "input" in dtypes:
            return self._keeps_quantizing(dtypes["input"], dtypes.get("format"))
        return "output" not in dtypes or dtypes["output"] in self._outputs

    @property
    def _formats(self) -> set[str]:
        return {name for pair in self.pairs for name in pair} if self.pairs else set(FORMATS)

    @property
    def _outputs(self) -> set[str]:
        return set(self.out_dtypes or {*ITEM_BYTES, *self._formats})

    @property
    def _fp8_outputs(self) -> set[str]:
        """A matmul that cannot fuse one of these writes float32, which is then quantized."""
        return self._outputs & set(FORMATS)

    def _keeps_matmul(self, pair: tuple[str, str], out: str | None) -> bool:
        # A kernel may swap its operands.
        if self.pairs and pair not in self.pairs and pair[::-1] not in self.pairs:
            return False
        return out is None or out in self._outputs or (out == "float32" and bool(self._fp8_outputs))

    def _keeps_quantizing(self, source: str, format: str | None) -> bool:
        targets = self._formats if source in (self.in_dtypes or ITEM_BYTES) else set()
        if source == "float32":
            targets |= self._fp8_outputs
        return format in targets if format else bool(targets)
