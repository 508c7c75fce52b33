"""The rewards of the GRPO workloads. ft and TRL call the same functions."""

import re
from typing import Any

Completions = list[list[dict[str, str]]]


def brevity(completions: Completions, **_: Any) -> list[float]:
    """Differs within every group, so that no backward pass can be skipped."""
    return [-len(messages[-1]["content"]) / 1000 for messages in completions]


def correctness(completions: Completions, answer: list[str], **_: Any) -> list[float]:
    """Whether the last number is the answer. For a small model, most groups have no advantage."""
    found = (re.findall(r"\d+", messages[-1]["content"].replace(",", "")) for messages in completions)
    return [float(numbers[-1:] == [right]) for numbers, right in zip(found, answer, strict=True)]
