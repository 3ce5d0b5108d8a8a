"""What a benchmark measures, as rows and as their summary."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..problems import Shape

OURS = "fp8rt"
TUNED = "tuned"
INVARIANT = "invariant"
BF16 = "bf16"
PEERS = ("torch", "numpy", "ml_dtypes")
# fp8rt and bfloat16, while another stream holds SMs.
BUSY = "busy"
BF16_BUSY = "bf16_busy"
# Times that only serve a ratio: the aligned problem's or the static cast's, and the time that
# this many bytes take on an aligned shape.
BASELINE = "baseline"
ALIGNED = "aligned"


class Ratio(NamedTuple):
    """The least of the times `over`, divided by the time `under`."""

    title: str
    over: tuple[str, ...]
    under: str
    # Of its fields in a summary.
    prefix: str
    worst: str = "minimum"


RATIOS = {
    "speedup": Ratio("speedup", PEERS, OURS, ""),
    "tuned_speedup": Ratio("tuned", PEERS, TUNED, "tuned_"),
    "over_bf16": Ratio("over bf16", (BF16,), OURS, "over_bf16_"),
    "cost": Ratio("cost", (OURS,), BASELINE, "cost_", "maximum"),
    "of_aligned": Ratio("of aligned", (ALIGNED,), OURS, "of_aligned_"),
    "invariant_cost": Ratio("invariant cost", (INVARIANT,), OURS, "invariant_cost_", "maximum"),
    "slowdown": Ratio("slowdown", (BUSY,), OURS, "slowdown_", "maximum"),
    "bf16_slowdown": Ratio("bf16 slowdown", (BF16_BUSY,), BF16, "bf16_slowdown_", "maximum"),
}


@dataclass
class Row:
    """One problem. `seconds`, `errors` and `configs` are keyed by contender."""

    shape: Shape
    label: str
    scales: str = ""
    mode: str = ""
    case: str = ""
    flops: int | None = None
    traffic: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    configs: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failure: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.label, self.scales, self.mode, self.case)))

    def add_peers(self, peers: Row) -> None:
        """Rows that were timed together show the same peers."""
        self.seconds |= peers.seconds
        self.errors |= peers.errors
        self.notes += [note for note in peers.notes if note not in self.notes]
        self.failure = self.failure or peers.failure

    def rate(self, work: int | None) -> float | None:
        """fp8rt's, in units of 10^12 a second."""
        return work / self.seconds[OURS] / 1e12 if work and OURS in self.seconds else None

    def ratio(self, ratio: Ratio) -> float | None:
        over = [self.seconds[name] for name in ratio.over if name in self.seconds]
        under = self.seconds.get(ratio.under)
        return min(over) / under if over and under else None

    def record(self, contenders: list[str]) -> dict[str, Any]:
        record: dict[str, Any] = {"set": self.shape.group, "name": self.shape.name}
        record |= {"shape": self.label, "scales": self.scales, "mode": self.mode, "case": self.case}
        for name in contenders:
            record[f"{name}_us"] = self.seconds[name] * 1e6 if name in self.seconds else None
            record[f"{name}_error"] = self.errors.get(name)
        return record | {
            "tflops": self.rate(self.flops),
            "tbps": self.rate(self.traffic),
            **{key: self.ratio(ratio) for key, ratio in RATIOS.items()},
            "config": self.configs.get(OURS, ""),
            "tuned_config": self.configs.get(TUNED, ""),
            "invariant_config": self.configs.get(INVARIANT, ""),
            "note": "; ".join(self.notes),
            "failure": self.failure,
        }


def summarize(rows: list[Row]) -> list[dict[str, Any]]:
    """Each ratio's geometric mean and worst value, for each set, scale kind, mode and case."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.shape.group, row.scales, row.mode, row.case), []).append(row)
    summary = []
    for key, members in groups.items():
        entry: dict[str, Any] = dict(zip(("set", "scales", "mode", "case"), key, strict=True))
        entry["rows"] = len(members)
        for ratio in RATIOS.values():
            found = [(value, row.label) for row in members if (value := row.ratio(ratio))]
            worst, at = (min if ratio.worst == "minimum" else max)(found, default=(None, None))
            mean = statistics.geometric_mean(value for value, _ in found) if found else None
            fields = {
                "compared": len(found),
                "geomean": mean,
                ratio.worst: worst,
                f"{ratio.worst}_at": at,
            }
            entry |= {ratio.prefix + name: value for name, value in fields.items()}
        if any(entry[f"{ratio.prefix}compared"] for ratio in RATIOS.values()):
            summary.append(entry)
    return summary
