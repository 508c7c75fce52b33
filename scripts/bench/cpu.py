"""What this CPU is, and the precision in which it is fair to compare on it."""

import argparse
import os
import platform
import re
from pathlib import Path

BF16_SETS = ["amx_bf16", "avx512_bf16", "bf16"]
VECTOR_SETS = ["avx512f", "avx2", "sve", "asimd"]


def field(name: str) -> str:
    found = re.search(rf"^(?:{name})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def supported(sets: list[str]) -> list[str]:
    flags = field("flags|Features").split()
    return [name for name in sets if name in flags]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe(precision: str) -> str:
    sets = " ".join(supported(BF16_SETS + VECTOR_SETS))
    return f"{field('model name') or platform.machine()} ({sets}), {cores()} threads, {precision}"


def add_precision(parser: argparse.ArgumentParser) -> None:
    # Without the instructions PyTorch emulates bf16, many times slower than its own f32.
    default = "bf16" if supported(BF16_SETS) else "f32"
    parser.add_argument(
        "--precision", choices=["bf16", "f32"], default=default, help=f"default on this CPU: {default}"
    )
