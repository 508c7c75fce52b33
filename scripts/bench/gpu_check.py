"""Checks a built ft on this machine's GPUs and prints one table. It needs no network and no Rust."""

import argparse
import importlib.util
import json
import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from figures import has_fallback, markdown, metrics
from workloads import DRY_WORKLOADS, GPU_WORKLOADS

MODELS = Path(__file__).resolve().parents[2] / "tests/fixtures/models"
# Tolerances against TRL's f32 metrics: absolute for f32 losses, relative for grad_norm and for all of bf16.
TOLERANCES = {"loss": 1e-4, "eval_loss": 1e-4, "grad_norm": 1e-3}
BF16_TOLERANCES = {"loss": 0.02, "eval_loss": 0.02, "grad_norm": 0.1}
SAMPLE = ["gemma3_full", "qwen2_lora", "paligemma2_full", "gemma4_unified_full"]
# Training amplifies these tiny models' rounding errors, on a CPU too, so in bf16 only the first step counts.
SENSITIVE = ["gemma4_full", "qwen3_5_full"]
# These models keep a KV cache, one that layers share, and a recurrent cache.
GENERATING = ["gemma3_text", "gemma4_text", "qwen3_5_text"]
# DPO and KTO with each kind of reference model and of shared prompt, and models with a score head.
OTHER_TRAINERS = [
    *["dpo_mix", "dpo_full", "dpo_recurrent", "dpo_images", "dpo_qlora", "kto_lora"],
    *["reward_lora", "single_label_full"],
]
# The trainers that sample. A completion's draws are the same on every device.
ON_POLICY = [
    *["grpo_dapo", "grpo_entropy_bonus", "grpo_recurrent", "grpo_images", "rloo_full"],
    *["distillation_jsd", "distillation_soft_caps"],
]
CUDNN_CAPABILITIES = [9.0, 10.0, 10.3]
# Two-rank meshes, each with the settings that keep the fixture cases' global batch size.
HALF_BATCH = ["per_device_train_batch_size=2", "gradient_accumulation_steps=1"]
MESHES = {
    "data 2": HALF_BATCH,
    "FSDP 2": [*HALF_BATCH, "fsdp_parallelism=2", "remat_policy=qkv_proj_offloaded"],
    "tensor 2": ["tensor_parallelism=2"],
    "context 2": ["context_parallelism=2"],
}

# A check's name, and a function that runs it and returns a summary or raises on failure.
Check = tuple[str, Callable[[], str]]


class Checks:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work, self.ft = args, work, str(args.ft.resolve())
        self.backend = "cpu" if args.dry else "cuda"
        shutil.copytree(MODELS, work, dirs_exist_ok=True)
        shutil.copytree(MODELS / "heads/cases", work / "cases", dirs_exist_ok=True)
        recorded = [MODELS / f"{name}.jsonl" for name in ["preference", "on_policy", "distillation"]]
        for case in (json.loads(line) for file in recorded for line in file.read_text().splitlines()):
            folder = work / "cases" / case["name"]
            folder.mkdir()
            (folder / "config.yaml").write_text(json.dumps(case["config"]))
            (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in case["metrics"]))

    def run(self, *command: str, **variables: str) -> str:
        """Returns a command's stdout. Raises if it fails, or if an op fell back from the GPU kernels."""
        ended = subprocess.run(
            command, cwd=self.work, env=os.environ | variables, capture_output=True, text=True, timeout=90
        )
        if ended.returncode or has_fallback(ended.stderr):
            raise RuntimeError(f"{' '.join(command)}\n{ended.stdout[-3000:]}{ended.stderr[-3000:]}")
        return ended.stdout

    def training(self, case: str, *settings: str) -> tuple[list[str], Path]:
        run = self.work / "runs" / secrets.token_hex(4)
        config = ["--config", f"cases/{case}/config.yaml", f"output_dir={run}", f"backend={self.backend}"]
        return [self.ft, "train", *config, *settings], run

    def follows_trl(self, case: str, *settings: str, last_step: float = math.inf) -> str:
        command, run = self.training(case, *settings)
        self.run(*command, "--devices", "1")
        return worst_difference(self.work / "cases" / case, run, "bf16=true" in settings, last_step)

    def follows_the_cpu(self, case: str) -> str:
        (on_cpu, expected), (command, run) = self.training(case, "backend=cpu"), self.training(case)
        self.run(*on_cpu, "--devices", "1")
        self.run(*command, "--devices", "1")
        return worst_difference(expected, run)

    def cases(self) -> list[str]:
        # The cases of the real SmolLM2 need the Hub.
        tiny = [path.name for path in (MODELS / "cases").iterdir() if not path.name.startswith("smol_")]
        return SAMPLE if self.args.dry else sorted(tiny)

    def capability(self) -> float:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        return 0 if self.args.dry else float(self.run(*query).split()[0])

    def kernels(self) -> Iterator[Check]:
        def doctor() -> str:
            lines = self.run(self.ft, "doctor").splitlines()
            own = [line for line in lines if self.args.dry or line.startswith("GPU ")]
            passed = sum("matches the reference" in line for line in own)
            if not passed:
                raise RuntimeError("\n".join(lines))
            return f"{passed} kinds match the reference"

        def cudnn() -> str:
            report = self.run(self.ft, "doctor")
            version = re.search(r"cuDNN [\d.]+", report)
            if not version or "no cuDNN" in report:
                raise RuntimeError(report)
            return f"{version[0]} accepts every graph, and matches the reference"

        yield "ft doctor", doctor
        if self.capability() in CUDNN_CAPABILITIES:
            yield "cuDNN's attention", cudnn

    def parity(self) -> Iterator[Check]:
        for case in [*self.cases(), *OTHER_TRAINERS]:
            yield f"{case}, f32", partial(self.follows_trl, case)
        for case in ON_POLICY[:: 3 if self.args.dry else 1]:
            yield f"{case}, against the CPU", partial(self.follows_the_cpu, case)
        for case in SAMPLE:
            yield f"{case}, bf16", partial(self.follows_trl, case, "bf16=true")
            yield f"{case}, reference", partial(self.follows_trl, case, "backend=reference")
            for setting in ["int8=true", *["fp8=true"] * (self.capability() >= 8.9)]:
                yield f"{case}, {setting}", partial(self.follows_trl, case, "bf16=true", setting)
        for case in SENSITIVE:
            yield f"{case}, first step in bf16", partial(self.follows_trl, case, "bf16=true", last_step=1)
        yield "8-bit AdamW", partial(self.follows_trl, "gemma3_full", "bf16=true", "optim=adamw_8bit")
        for policy in ["chunked", "offloaded", "nested"]:
            yield f"remat_policy={policy}", partial(self.follows_trl, "qwen2_lora", f"remat_policy={policy}")
        for model in GENERATING:
            yield f"{model}, generation", partial(self.generates, model)
        yield "resuming", self.resumes

    def recipes(self) -> Iterator[Check]:
        def trains(name: str, backend: str) -> str:
            run = f"runs/{name}-{backend}"
            self.run(
                self.ft,
                "recipe",
                name,
                "--debug",
                "--devices",
                "1",
                f"backend={backend}",
                f"output_dir={run}",
            )
            return "trains"

        names = [line.split()[0] for line in self.run(self.ft, "recipe").splitlines() if line[:1].isalpha()]
        known = [name for name in names if (MODELS.parents[2] / f"recipes/{name}.yaml").exists()]
        for name in known[:1] if self.args.dry else known:
            for backend in [self.backend, "reference"]:
                yield f"{name} --debug, {backend}", partial(trains, name, backend)

    def generates(self, model: str) -> str:
        command = [self.ft, "generate", model, "the otter", "--raw", "--max-new-tokens", "40"]
        texts = {
            self.run(*command, "dtype=float32", "bf16=false", f"backend={on}") for on in ["cpu", self.backend]
        }
        if len(texts) > 1:
            raise RuntimeError(f"the texts differ: {texts}")
        return "the CPU's text"

    def resumes(self) -> str:
        settings = ["bf16=true", "save_strategy=steps", "save_steps=3", "--devices", "1"]
        (unbroken, first), (resumed, second) = (self.training("gemma3_full", *settings) for _ in range(2))
        self.run(*unbroken)
        self.run(*resumed, f"resume_from_checkpoint={first}/checkpoint-3")
        if len({(run / "model.safetensors").read_bytes() for run in (first, second)}) > 1:
            raise RuntimeError("the resumed run's weights are not the unbroken run's")
        return "bit for bit"

    def nccl(self) -> Iterator[Check]:
        cases = ["llama_full", "paligemma2_lora", "gemma4_full", "qwen3_5_full"]
        for name, settings in MESHES.items():
            for case in cases[:1] if self.args.dry else cases:
                yield f"{case}, {name}", partial(self.on_two_ranks, case, settings)
        # Only gradients that cross nodes in bf16 take an all-to-all.
        in_bf16 = [*HALF_BATCH, "bf16=true"]
        yield "gemma3_full, data 2 in bf16", partial(self.on_two_ranks, "gemma3_full", in_bf16, as_nodes=True)

    def on_two_ranks(self, case: str, settings: list[str], as_nodes: bool = False) -> str:
        command, run = self.training(case, *settings)
        if not (as_nodes or self.args.dry) and len(self.run("nvidia-smi", "--list-gpus").splitlines()) > 1:
            self.run(*command, "--devices", "2")
            return worst_difference(self.work / "cases" / case, run)
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"FT_NODES": "2", "FT_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}"}
        job |= {"FT_JOB_SECRET": secrets.token_hex(), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

        # NCCL refuses two ranks on one GPU, unless different NCCL_HOSTIDs make them look like two hosts.
        def node(rank: str) -> str:
            return self.run(*command, "--devices", "1", FT_NODE_RANK=rank, NCCL_HOSTID=f"node-{rank}", **job)

        with ThreadPoolExecutor() as pool:
            list(pool.map(node, ["0", "1"]))
        found = worst_difference(self.work / "cases" / case, run, "bf16=true" in settings)
        return f"{found}, as two nodes on one device"

    def sanitizer(self) -> Iterator[Check]:
        def is_clean(tool: str, *command: str) -> str:
            self.run("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *command)
            return "clean"

        for tool in [] if self.args.dry else self.args.tools:
            yield f"{tool}, every kernel's trials", partial(is_clean, tool, self.ft, "doctor")
            for case in ["paligemma2_full", *SENSITIVE]:
                training = self.training(case, "bf16=true", "--devices", "1")[0]
                yield f"{tool}, {case}", partial(is_clean, tool, *training)

    def speed(self) -> Iterator[Check]:
        # Imported here because only the speed checks need PyTorch, transformers and PEFT.
        from gpu_speed import Comparison

        ft = [self.ft, "train", "--devices", "1", f"backend={self.backend}", *self.args.set]
        for name, workload in (DRY_WORKLOADS if self.args.dry else GPU_WORKLOADS).items():
            if name not in (self.args.workloads or [name]):
                continue
            with tempfile.TemporaryDirectory() as scratch:
                comparison = Comparison(workload, Path(scratch), self.args.steps, self.backend)
                # The peers' loops only do SFT.
                for trainer in self.args.trainers if workload.trainer == "sft" else ["ft"]:
                    command = [*ft, f"trainer={workload.trainer}"]
                    yield f"{name}, {trainer}", partial(comparison.time, trainer, command)


def worst_difference(case: Path, run: Path, in_bf16: bool = False, last_step: float = math.inf) -> str:
    """Checks a run's metrics against those in the folder `case`, and describes the largest loss error."""
    worst = 0.0
    for key, bound in (BF16_TOLERANCES if in_bf16 else TOLERANCES).items():
        found, expected = (
            [row[key] for row in metrics(it) if key in row and row["step"] <= last_step] for it in (run, case)
        )
        for ours, theirs in zip(found, expected, strict=True):
            # A step in which no group has an advantage has no gradient.
            error = abs(ours - theirs) / ((theirs or 1) if in_bf16 or key == "grad_norm" else 1)
            if not error <= bound:
                raise RuntimeError(
                    f"{key} is not within {bound}\n  found:    {found}\n  expected: {expected}"
                )
            worst = max(worst, error * (key == "loss"))
    return f"loss within {worst:.0e}"


def attempt(part: str, check: Check) -> list[str]:
    name, started = check[0], time.perf_counter()
    try:
        verdict, found = "ok", check[1]()
    except Exception as error:  # Any failure is reported, and the other checks still run.
        verdict, found = "FAILED", "see above"
        print(f"{name} failed: {type(error).__name__}: {error}", file=sys.stderr)
    print(f"{name}: {found}", file=sys.stderr, flush=True)
    return [part, name, verdict, found, f"{time.perf_counter() - started:.0f}"]


def use_pytorchs_libraries() -> None:
    """Adds the CUDA libraries of NVIDIA's Python wheels, if installed, to LD_LIBRARY_PATH for ft."""
    wheels = importlib.util.find_spec("nvidia")
    roots = wheels.submodule_search_locations or [] if wheels else []
    folders = [str(folder) for root in roots for folder in Path(root).glob("*/lib")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))


def main() -> None:
    parts = ["kernels", "parity", "recipes", "nccl", "speed"]
    trainers = ["ft", "ft-no-cudnn", "eager", "tuned"]
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("ft", type=Path, help="the binary, built with --features cuda")
    parser.add_argument("--parts", nargs="+", choices=[*parts, "sanitizer"], default=parts)
    parser.add_argument("--dry", action="store_true", help="go through it all on the CPU, with tiny models")
    parser.add_argument("--workloads", nargs="+", choices=GPU_WORKLOADS | DRY_WORKLOADS)
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=trainers)
    parser.add_argument("--steps", type=int, default=8, help="timed steps after the warm-up (default: 8)")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for ft's timed runs"
    )
    parser.add_argument(
        "--tools", nargs="+", default=["memcheck"], help="compute-sanitizer's (default: memcheck)"
    )
    args = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    use_pytorchs_libraries()

    rows = [["Part", "Check", "Verdict", "Found", "Seconds"]]
    with tempfile.TemporaryDirectory() as work:
        checks = Checks(args, Path(work))
        for part in args.parts:
            if part == "speed":
                done = [attempt(part, check) for check in checks.speed()]
            else:
                # The first check runs alone, since it may compile and self-test the kernels for the rest.
                pending = list(getattr(checks, part)())
                done = [attempt(part, check) for check in pending[:1]]
                with ThreadPoolExecutor(min(6, os.cpu_count() or 1)) as pool:
                    done += pool.map(partial(attempt, part), pending[1:])
            rows += done
    print(markdown(rows))
    sys.exit(any(row[2] == "FAILED" for row in rows))


if __name__ == "__main__":
    main()
