"""Times ft, eager transformers and tuned PyTorch on a GPU, for gpu_check.py. See docs/benchmarks.md."""

import functools
import gc
import subprocess
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

import peers
from figures import WARM_UP_STEPS, after_warm_up, has_fallback, training_rows
from workloads import Workload

TOKENIZER = Path(__file__).resolve().parents[2] / "tests/fixtures/models/gemma"
# The speed-up over each peer that ft aims for.
GOALS = {"eager": 2, "tuned": 1.3}
TIMEOUT_SECONDS = 120


def time_ft(ft: list[str], config: dict[str, Any]) -> tuple[list[dict[str, Any]], float]:
    """Returns ft's metrics and peak bytes. ft is killed after the last timed step, before it saves."""
    run, steps = Path(config["output_dir"]), config["max_steps"]
    path, log = run.with_suffix(".yaml"), run.with_suffix(".log")
    path.write_text(yaml.safe_dump(config | {"max_steps": 10 * steps}))
    with (
        log.open("w") as file,
        subprocess.Popen([*ft, "--config", path], stderr=file, stdout=file) as process,
    ):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(training_rows(run)) < steps and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.2)
        process.kill()
    rows = training_rows(run)[:steps]
    if len(rows) < steps or has_fallback(log.read_text()):
        raise RuntimeError(f"ft failed, or an op fell back:\n{log.read_text()}")
    return rows, rows[-1]["peak_memory"]


def time_peer(
    name: str, config: dict[str, Any], has_images: bool, device: str
) -> tuple[list[dict[str, Any]], float]:
    on_gpu = device == "cuda"
    loss = peers.eager_loss if name == "eager" else functools.partial(peers.tuned_loss, compiles=on_gpu)
    # Batches are collated in advance, as enough DataLoader workers would, so that loading is not timed.
    batches = (peers.image_batches if has_images else peers.token_batches)(config)
    count = config["max_steps"] * config.get("gradient_accumulation_steps", 1)
    ready = [next(batches) for _ in range(count)]
    if on_gpu:
        ready = [({key: x.pin_memory() for key, x in inputs.items()}, targets) for inputs, targets in ready]
        torch.cuda.reset_peak_memory_stats()
    peers.train_loop(config, iter(ready), loss, device)
    return training_rows(Path(config["output_dir"])), torch.cuda.max_memory_reserved() if on_gpu else 0


def release_gpu() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


class Comparison:
    """One workload's model and rows, and the speed of each trainer that has been timed on them."""

    def __init__(self, workload: Workload, scratch: Path, steps: int, device: str) -> None:
        transformers.logging.disable_progress_bar()
        self.workload, self.scratch, self.device = workload, scratch, device
        self.speeds: dict[str, float] = {}
        self.ft_results: list[tuple[float, float]] = []
        release_gpu()
        peers.write_model(workload.model, str(scratch / "model"), str(TOKENIZER), device)
        self.config = workload.prepare(str(scratch / "model"), scratch, scratch)
        self.config["max_steps"] = WARM_UP_STEPS + steps

    def time(self, trainer: str, ft: list[str]) -> str:
        release_gpu()
        config = self.config | {"output_dir": str(self.scratch / trainer)}
        if trainer.startswith("ft"):
            rows, peak = time_ft(ft, config | {"cudnn": trainer == "ft"})
        else:
            rows, peak = time_peer(trainer, config, self.workload.has_images, self.device)
        self.speeds[trainer], loss, norm = after_warm_up(rows)
        if trainer.startswith("ft"):
            self.ft_results.append((loss, norm))
            first_loss, first_norm = self.ft_results[0]
            if not (abs(loss / first_loss - 1) <= 0.02 and abs(norm / first_norm - 1) <= 0.1):
                raise RuntimeError(f"cuDNN changes the loss or the gradient norm: {self.ft_results}")
        step = (rows[-1]["num_tokens"] - rows[-2]["num_tokens"]) / self.speeds[trainer]
        found = f"{self.speeds[trainer]:,.0f} tokens/s, {1e3 * step:.1f} ms a step"
        found += f", loss {loss:.3f}, gradient norm {norm:.3f}, {peak / 2**30:.1f} GiB"
        if trainer in GOALS and "ft" in self.speeds:
            ratio = self.speeds["ft"] / self.speeds[trainer]
            found += (
                f"; ft is {ratio:.2f}×, {'past' if ratio >= GOALS[trainer] else 'short of'} {GOALS[trainer]}×"
            )
        return found
