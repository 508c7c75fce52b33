"""Time ft, TRL and tuned PyTorch on the CPU workloads and print one table. See docs/benchmarks.md."""

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml
from huggingface_hub import snapshot_download

from figures import WARM_UP_STEPS, after_warm_up, markdown, training_rows
from workloads import GSM8K, RANDOM_MODELS, SHAKESPEARE, WORKLOADS, Workload

REPOSITORY = Path(__file__).resolve().parents[2]
PEERS = [sys.executable, str(Path(__file__).with_name("peers.py"))]
TRAINERS = {"ft": "ft", "trl": "TRL", "torch": "Tuned PyTorch"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "ft-bench")


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    loss: float
    grad_norm: float
    peak_gib: float
    first_step_starts: float
    first_step_ends: float


def build_ft() -> str:
    command = ["cargo", "build", "--release", "--bin", "ft", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=REPOSITORY, check=True, stdout=subprocess.PIPE, text=True).stdout
    return next(path for line in messages.splitlines() if (path := json.loads(line).get("executable")))


def model_folder(name: str, cache: Path) -> str:
    """Downloads or writes the model, so that no trainer's start-up includes that."""
    if name not in RANDOM_MODELS:
        return snapshot_download(name, allow_patterns=["*.safetensors", "*config.json", "*token*.json"])
    folder = cache / name
    if not folder.exists():
        unfinished = cache / f"{name}.unfinished"
        subprocess.run([*PEERS, "model", name, str(unfinished)], check=True)
        unfinished.rename(folder)
    return str(folder)


def peer_environment(cache: Path) -> dict[str, str]:
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if not tcmalloc:
        sys.exit("The peers are timed with tcmalloc. Install it (on Debian, libtcmalloc-minimal4).")
    return {
        "LD_PRELOAD": tcmalloc,
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        # Every core that ft may use, where torch would take half of a machine that reports hyper-threads.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0)))),
    }


def measure(command: list[str], environment: dict[str, str], output: Path) -> Result:
    """Runs one trainer. Start-up time and peak memory are taken from outside, the same way for all."""
    metrics, log = output / "metrics.jsonl", output.with_suffix(".log")
    with log.open("w") as file:
        started = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | environment, stdout=file, stderr=file)
    while not (metrics.exists() and metrics.stat().st_size):
        if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        time.sleep(0.02)
    first_step_ends = time.perf_counter() - started
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{log.read_text()}\n{' '.join(command)} failed with status {process.returncode}.")

    rows = training_rows(output)
    return Result(
        *after_warm_up(rows),
        peak_gib=usage.ru_maxrss / 2**20,
        first_step_starts=first_step_ends - rows[0]["step_time"],
        first_step_ends=first_step_ends,
    )


def run(workload: Workload, model: str, trainer: str, args: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory(dir=args.cache) as scratch:
        output, config = Path(scratch, "run"), Path(scratch, "config.yaml")
        settings = workload.prepare(model, Path(scratch), args.data)
        config.write_text(yaml.safe_dump(settings | {"max_steps": WARM_UP_STEPS + args.steps}))
        if trainer == "ft":
            return measure([args.ft, "train", "--config", str(config), "backend=cpu"], {}, output)
        return measure([*PEERS, trainer, str(config)], peer_environment(args.cache), output)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help=f"the folder with {GSM8K} and {SHAKESPEARE}")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--steps", type=int, default=8, help="timed steps after the warm-up (default: 8)")
    parser.add_argument("--ft", help="the binary to time (default: build this repository for release)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for random models and compiled kernels")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    for name in [GSM8K, SHAKESPEARE]:
        if not (args.data / name).is_file():
            parser.error(f"--data {args.data} has no {name}; docs/benchmarks.md says where to get it")
    args.cache = args.cache.resolve()
    args.cache.mkdir(parents=True, exist_ok=True)
    if "ft" in args.trainers and not args.ft:
        args.ft = build_ft()

    results = {}
    for workload in args.workloads:
        model = model_folder(WORKLOADS[workload].model, args.cache)
        for trainer in args.trainers:
            print(f"{workload}, {TRAINERS[trainer]}: ", end="", file=sys.stderr, flush=True)
            result = results[workload, trainer] = run(WORKLOADS[workload], model, trainer, args)
            print(f"{result.tokens_per_second:,.0f} tokens/s", file=sys.stderr)
    print(table(results))


if __name__ == "__main__":
    main()
