"""The tuned PyTorch loop of shakespeare.py.

shakespeare_peer.py SETTINGS START OUTPUT
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from transformers import AutoModelForCausalLM, get_scheduler


def main(settings: str, start: str, output: str) -> None:
    config = yaml.safe_load(Path(settings).read_text())
    steps, length, data = config["max_steps"], config["max_length"], Path(config["dataset_name"])
    train, held_out = (
        torch.from_numpy(np.load(data / name).astype("int64")) for name in ["train.npy", "val.npy"]
    )
    batches, held_out = train.view(steps, -1, length + 1), held_out.unfold(0, length + 1, length)

    model = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32).train()
    assert config["weight_decay_skips"] == ["norm", "embedding"]
    decayed = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    others = [weight for weight in model.parameters() if all(weight is not other for other in decayed)]
    optimiser = torch.optim.AdamW(
        [{"params": decayed}, {"params": others, "weight_decay": 0.0}],
        lr=float(config["learning_rate"]),
        betas=(config["adam_beta1"], config["adam_beta2"]),
        eps=float(config["adam_epsilon"]),
        weight_decay=config["weight_decay"],
        fused=True,
    )
    schedule = get_scheduler(
        config["lr_scheduler_type"], optimiser, config["warmup_steps"], steps, config["lr_scheduler_kwargs"]
    )

    def mean_loss(rows: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=config["bf16"]):
            logits = model(rows[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())

    compiled = torch.compile(mean_loss, dynamic=False)

    @torch.no_grad()
    def evaluate() -> float:
        pieces = held_out.split(batches.shape[1])
        return sum(mean_loss(rows).item() * len(rows) for rows in pieces) / len(held_out)

    metrics = []
    for step, rows in enumerate(batches, 1):
        began = time.perf_counter()
        loss = compiled(rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["max_grad_norm"], foreach=True)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        metrics.append({"step": step, "loss": loss.item(), "step_time": time.perf_counter() - began})
        if step % config["eval_steps"] == 0 or step == steps:
            metrics.append({"step": step, "eval_loss": evaluate()})
    Path(output).mkdir()
    Path(output, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
