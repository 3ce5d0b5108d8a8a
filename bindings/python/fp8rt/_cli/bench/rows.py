"""What a benchmark measures, as rows and as their summary."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from ..problems import Shape

OURS = "fp8rt"
TUNED = "tuned"
BF16 = "bf16"
PEERS = ("torch", "numpy", "ml_dtypes")


@dataclass
class Row:
    """One problem. `seconds` and `errors` are keyed by contender."""

    shape: Shape
    label: str
    scales: str
    mode: str = ""
    case: str = ""
    flops: int | None = None
    traffic: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    # Time over that of the aligned problem, or for quantizing over the static cast's.
    cost: float | None = None
    # Bytes a second over those of the nearest aligned shape.
    of_aligned: float | None = None
    config: str = ""
    tuned_config: str = ""
    notes: list[str] = field(default_factory=list)
    failure: str = ""

    @property
    def series(self) -> str:
        return " ".join(filter(None, (self.scales, self.mode, self.case)))

    def rate(self, work: int | None, contender: str = OURS) -> float | None:
        """In units of 10^12 a second."""
        return work / self.seconds[contender] / 1e12 if work and contender in self.seconds else None

    def speedup(self, contender: str = OURS) -> float | None:
        """Over the fastest peer."""
        peers = [self.seconds[peer] for peer in PEERS if peer in self.seconds]
        return min(peers) / self.seconds[contender] if peers and contender in self.seconds else None

    @property
    def over_bf16(self) -> float | None:
        return (
            self.seconds[BF16] / self.seconds[OURS] if {BF16, OURS} <= set(self.seconds) else None
        )

    def record(self, contenders: list[str]) -> dict[str, Any]:
        record: dict[str, Any] = {
            "set": self.shape.group,
            "name": self.shape.name,
            "shape": self.label,
            "scales": self.scales,
            "mode": self.mode,
            "case": self.case,
        }
        for name in contenders:
            error = self.errors.get(name)
            record[f"{name}_us"] = self.seconds[name] * 1e6 if name in self.seconds else None
            record[f"{name}_error"] = error if error is not None and math.isfinite(error) else None
        return record | {
            "tflops": self.rate(self.flops),
            "tbps": self.rate(self.traffic),
            "speedup": self.speedup(),
            "tuned_speedup": self.speedup(TUNED),
            "over_bf16": self.over_bf16,
            "cost": self.cost,
            "of_aligned": self.of_aligned,
            "config": self.config,
            "tuned_config": self.tuned_config,
            "note": "; ".join(self.notes),
            "failure": self.failure,
        }


def _geomean(ratios: list[float]) -> float | None:
    return statistics.geometric_mean(ratios) if ratios else None


def summarize(rows: list[Row]) -> list[dict[str, Any]]:
    """The ratios of each set, scale kind, mode and case. Rows without one are still counted."""
    groups: dict[tuple[str, str, str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.shape.group, row.scales, row.mode, row.case), []).append(row)
    summary = []
    for (group, scales, mode, case), members in groups.items():
        ratios = [(ratio, row.label) for row in members if (ratio := row.speedup())]
        tuned = [ratio for row in members if (ratio := row.speedup(TUNED))]
        gains = [row.over_bf16 for row in members if row.over_bf16]
        costs = [row.cost for row in members if row.cost]
        if ratios or gains or costs:
            minimum, minimum_at = min(ratios, default=(None, None))
            summary.append(
                {
                    "set": group,
                    "scales": scales,
                    "mode": mode,
                    "case": case,
                    "compared": len(ratios),
                    "rows": len(members),
                    "geomean": _geomean([ratio for ratio, _ in ratios]),
                    "minimum": minimum,
                    "minimum_at": minimum_at,
                    "tuned_geomean": _geomean(tuned),
                    "over_bf16_geomean": _geomean(gains),
                    "over_bf16_minimum": min(gains, default=None),
                    "cost_geomean": _geomean(costs),
                    "cost_maximum": max(costs, default=None),
                }
            )
    return summary
