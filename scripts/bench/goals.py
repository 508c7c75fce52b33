"""A measurement of ft beside the same measurement of a peer, and the goals for their ratio."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    # `tokens/s` (higher is better), or `s` or `GiB` (lower is better).
    unit: str
    ours: float
    peer: str
    theirs: float
    goal: float = 1
    note: str = ""

    @property
    def ratio(self) -> float:
        """How many times better ft is than the peer: above 1, ft is ahead."""
        return self.ours / self.theirs if self.unit == "tokens/s" else self.theirs / self.ours


class MissingProgram(Exception):
    """A benchmark needs a program that is not installed or not built."""


# The speed-ups and memory savings over tuned PyTorch that ft aims for in bf16. In f32 each goal is 1.
SPEED = {"smol-lora": 2, "gemma3-lora": 2, "gemma2b-lora": 1.7, "smol-full": 1.7}
OTHER_SPEED = 1.5
MEMORY = {"smol-lora": 2, "gemma3-lora": 2}
MEMORY_LIMITS_GIB = {"gemma2b-lora": 6, "smol-full": 3.3}
# The speed-up over TRL in DPO and KTO, by precision, and the saving in memory.
PREFERENCE_SPEED = {"bf16": 4, "f32": 2}
PREFERENCE_MEMORY = 2
GRPO_SPEED = {"bf16": 5, "f32": 3}

START_LIMITS_SECONDS = {"smol-lora": 2, "gemma3-lora": 2, "smol-full": 2}
GENERATION = 2
LLAMA_CPP = 0.8
LLAMA_CPP_Q8_0 = 1
MIXED = 5
LLAMA_SERVER = 1.3
# The Rust API and `ft train` run the same code, so this goal only leaves room for noise.
LIBRARY = 0.95
