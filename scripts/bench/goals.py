"""A figure of ft's beside its peer's, and the goal for their ratio."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    # `tokens/s`, of which more is better, or `s` or `GiB`, of which less is.
    unit: str
    ours: float
    peer: str
    theirs: float
    goal: float = 1
    note: str = ""

    @property
    def ratio(self) -> float:
        """Above 1, ft is ahead."""
        return self.ours / self.theirs if self.unit == "tokens/s" else self.theirs / self.ours


class Absent(Exception):
    """A row needs a program that is not there."""


# Over tuned PyTorch, in bf16. In f32 every goal is to be no worse.
SPEED = {"smol-lora": 2, "gemma3-lora": 2, "gemma2b-lora": 1.7, "smol-full": 1.7}
OTHER_SPEED = 1.5
MEMORY = {"smol-lora": 2, "gemma3-lora": 2}
MEMORY_LIMITS_GIB = {"gemma2b-lora": 6, "smol-full": 3.3}

START_LIMITS_SECONDS = {"smol-lora": 2, "gemma3-lora": 2, "smol-full": 2}
GENERATION = 2
LLAMA_CPP = 0.8
# Both sides run the same code, so the goal leaves room for noise.
LIBRARY = 0.95
