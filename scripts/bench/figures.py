"""Reads a run's metrics, and prints tables."""

import json
import statistics
from pathlib import Path
from typing import Any

WARM_UP_STEPS = 2


def metrics(run: Path) -> list[dict[str, Any]]:
    """The rows of metrics.jsonl, without a last line that is still being written."""
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def training_rows(run: Path) -> list[dict[str, Any]]:
    return [row for row in metrics(run) if "loss" in row]


def after_warm_up(rows: list[dict[str, Any]]) -> tuple[float, float, float]:
    """Returns tokens per second, mean loss and mean gradient norm over the steps after the warm-up."""
    timed = rows[WARM_UP_STEPS:]
    tokens = rows[-1]["num_tokens"] - rows[WARM_UP_STEPS - 1]["num_tokens"]
    loss, norm = (statistics.mean(row[key] for row in timed) for key in ["loss", "grad_norm"])
    return tokens / sum(row["step_time"] for row in timed), loss, norm


def completion_length(rows: list[dict[str, Any]]) -> float:
    """The mean tokens in a completion after the warm-up, which is zero for a trainer that does not sample."""
    return statistics.mean(row.get("completions/mean_length", 0) for row in rows[WARM_UP_STEPS:])


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its heading, with columns aligned for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def has_fallback(log: str) -> bool:
    """Whether ft's log says that an op left its GPU kernel, or that attention left cuDNN."""
    return any(words in log for words in ["fell back", "failed its check", "cuDNN refused"])
