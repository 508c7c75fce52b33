"""Time ft, TRL and tuned PyTorch on the CPU workloads and print one table. See docs/benchmarks.md."""

import argparse
import ctypes.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

import cpu
from figures import WARM_UP_STEPS, after_warm_up, completion_length, markdown, training_rows
from processes import run
from workloads import GSM8K, PRECISIONS, RANDOM_MODELS, SHAKESPEARE, SMOL, WORKLOADS, Workload

REPOSITORY = Path(__file__).resolve().parents[2]
PEERS = [sys.executable, str(Path(__file__).with_name("peers.py"))]
TRAINERS = {
    "ft": "ft",
    "ft-int8": "ft in int8",
    "ft-qlora": "ft with QLoRA",
    "trl": "TRL",
    "trl-qlora": "TRL with QLoRA",
    "torch": "Tuned PyTorch",
}
# What the part of a trainer's name after the dash adds to the workload's settings.
VARIANTS: dict[str, dict[str, bool]] = {"": {}, "int8": {"int8": True}, "qlora": {"load_in_4bit": True}}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "ft-bench")


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    loss: float
    grad_norm: float
    peak_gib: float
    first_step_starts: float
    first_step_ends: float
    step_seconds: float
    completion_length: float

    def beside(self, peer: "Result") -> str:
        """Both trainers' mean loss and gradient norm, which show that they did the same work."""
        return f"loss {self.loss:.3f} and {peer.loss:.3f}, norm {self.grad_norm:.3f} and {peer.grad_norm:.3f}"


def build_ft(target: str = "--bin=ft") -> str:
    command = ["cargo", "build", "--release", target, "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE, text=True).stdout
    return next(path for line in messages.splitlines() if (path := json.loads(line).get("executable")))


def model_folder(name: str, cache: Path, tokenizer: str = SMOL) -> str:
    """Downloads or writes the model, so that no trainer's start-up includes that."""
    if name not in RANDOM_MODELS:
        return snapshot_download(name, allow_patterns=["*.safetensors", "*config.json", "*token*.json"])
    folder = cache / name
    if not folder.exists():
        unfinished = cache / f"{name}.unfinished"
        run([*PEERS, "model", name, str(unfinished), tokenizer])
        unfinished.rename(folder)
    return str(folder)


def peer_environment(cache: Path, threads: str | None = None) -> dict[str, str]:
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if not tcmalloc:
        sys.exit("The peers are timed with tcmalloc. Install it (on Debian, libtcmalloc-minimal4).")
    # Give PyTorch every core that ft uses. By default it takes half on a machine with hyper-threads.
    threads = threads or os.environ.get("OMP_NUM_THREADS", str(cpu.cores()))
    return {
        "LD_PRELOAD": tcmalloc,
        # Inductor compiles the thread count into its kernels, so each count needs its own cache.
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor" / threads),
        "OMP_NUM_THREADS": threads,
    }


def measure(command: list[str], environment: dict[str, str], output: Path) -> Result:
    """Runs one trainer, which writes its metrics in `output`."""
    finished = run(command, environment, milestone=lambda: training_rows(output))
    rows = training_rows(output)
    return Result(
        *after_warm_up(rows),
        peak_gib=finished.peak_bytes / 2**30,
        first_step_starts=finished.milestone - rows[0]["step_time"],
        first_step_ends=finished.milestone,
        step_seconds=statistics.mean(row["step_time"] for row in rows[WARM_UP_STEPS:]),
        completion_length=completion_length(rows),
    )


@contextmanager
def prepared(workload: Workload, args: argparse.Namespace) -> Iterator[Path]:
    """Yields the workload's config file, in a scratch folder with rows in `data` and output in `run`."""
    with tempfile.TemporaryDirectory(dir=args.cache) as scratch:
        settings = workload.prepare(model_folder(workload.model, args.cache), Path(scratch), args.data)
        config = Path(scratch, "config.yaml")
        config.write_text(yaml.safe_dump(settings | PRECISIONS[args.precision]))
        yield config


def time_trainer(workload: Workload, trainer: str, args: argparse.Namespace) -> Result:
    """Times one trainer on a workload. `trainer` is `ft`, `library` (the Rust API) or a job of peers.py."""
    if trainer in TRAINERS:
        trainer, _, variant = trainer.partition("-")
        workload = workload.with_settings(**VARIANTS[variant])
    with prepared(workload.with_settings(max_steps=WARM_UP_STEPS + args.steps), args) as config:
        environment = workload.environment
        if trainer == "ft":
            command = [
                args.ft,
                "train",
                "--config",
                str(config),
                "backend=cpu",
                f"trainer={workload.trainer}",
            ]
        elif trainer == "library":
            settings = yaml.safe_load(config.read_text())
            command = [args.library, *(f"{key}={value}" for key, value in settings.items()), "backend=cpu"]
        else:
            command = [*PEERS, trainer, str(config), *([workload.trainer] if trainer == "trl" else [])]
            environment = peer_environment(args.cache, environment.get("OMP_NUM_THREADS"))
        return measure(command, environment, config.with_name("run"))


def table(results: dict[tuple[str, str], Result]) -> str:
    rows = [
        ["Workload", "Trainer", "Tokens/s", "Over tuned", "Loss", "Grad norm", "Peak GiB"]
        + ["Step 1 starts", "Step 1 ends"]
    ]
    for (workload, trainer), result in results.items():
        tuned = results.get((workload, "torch"))
        rows.append(
            [
                workload,
                TRAINERS[trainer],
                f"{result.tokens_per_second:,.0f}",
                f"{result.tokens_per_second / tuned.tokens_per_second:.2f}×" if tuned else "",
                f"{result.loss:.3f}",
                f"{result.grad_norm:.3f}",
                f"{result.peak_gib:.2f}",
                f"{result.first_step_starts:.1f} s",
                f"{result.first_step_ends:.1f} s",
            ]
        )
    return markdown(rows)


def positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(word)


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that all workload scripts share, and parses the command line."""
    parser.add_argument("--data", type=Path, required=True, help=f"the folder with {GSM8K} and {SHAKESPEARE}")
    parser.add_argument("--ft", help="the binary to time (default: build this repository for release)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for random models, kernels and runs")
    cpu.add_precision(parser)
    args = parser.parse_args()
    for name in [GSM8K, SHAKESPEARE]:
        if not (args.data / name).is_file():
            parser.error(f"--data {args.data} has no {name}; docs/benchmarks.md says where to get it")
    args.cache = args.cache.resolve()
    args.cache.mkdir(parents=True, exist_ok=True)
    print(cpu.describe(args.precision), end="\n\n", flush=True)
    return args


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=["ft", "ft-int8", "trl", "torch"])
    parser.add_argument("--steps", type=positive, default=8, help="timed steps (default: 8)")
    args = parse(parser)
    if not args.ft and any(trainer.startswith("ft") for trainer in args.trainers):
        args.ft = build_ft()

    results = {}
    for workload in args.workloads:
        for trainer in args.trainers:
            print(f"{workload}, {TRAINERS[trainer]}: ", end="", file=sys.stderr, flush=True)
            result = results[workload, trainer] = time_trainer(WORKLOADS[workload], trainer, args)
            print(f"{result.tokens_per_second:,.0f} tokens/s", file=sys.stderr)
    print(table(results))


if __name__ == "__main__":
    main()
