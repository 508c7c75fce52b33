"""The Python side of train.py, which starts it afresh for each job.

    peers.py trl CONFIG [KIND]  train with TRL's trainer for sft, dpo, kto or grpo
    peers.py torch CONFIG       train with a bare, compiled PyTorch loop
    peers.py layers CONFIG      train with that loop, compiled layer by layer
    peers.py model NAME FOLDER  write a model with random weights

Each trainer writes metrics.jsonl in the config's output_dir, under ft's names.
"""

import functools
import itertools
import json
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from transformers.modeling_layers import GradientCheckpointingLayer

import paligemma
from workloads import RANDOM_MODELS, SMOL

IGNORED = -100
# A batch is the model's keyword inputs, and each position's next-token target.
Batch = tuple[dict[str, torch.Tensor], torch.Tensor]
Loss = Callable[[dict[str, torch.Tensor], torch.Tensor], torch.Tensor]


def has_vision_tower(config: Any) -> bool:
    return hasattr(config, "vision_config")


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if has_vision_tower(config) else AutoModelForCausalLM


class StepLog:
    """Writes metrics.jsonl, timing each step from the end of the previous one."""

    def __init__(self, output: str) -> None:
        Path(output).mkdir(exist_ok=True)
        self.path = Path(output, "metrics.jsonl")
        self.last = time.perf_counter()

    def write(self, loss: float, grad_norm: float, num_tokens: int, **others: float) -> None:
        now = time.perf_counter()
        row = {"loss": loss, "grad_norm": grad_norm, "num_tokens": num_tokens, "step_time": now - self.last}
        self.last = now
        with self.path.open("a") as file:
            file.write(json.dumps(row | others) + "\n")


class LogSteps(TrainerCallback):
    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        self.steps = StepLog(args.output_dir)

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            lengths = {name: value for name, value in logs.items() if name.startswith("completions/")}
            self.steps.write(logs["loss"], logs["grad_norm"], logs["num_tokens"], **lengths)


def train_trl(path: str, kind: str = "sft") -> None:
    # Imported here so that datasets and TRL add nothing to the bare PyTorch loop's memory and start-up.
    import trl
    from datasets import load_dataset
    from trl import ModelConfig, ScriptArguments, TrlParser, get_peft_config, get_quantization_config
    from trl.scripts.grpo import GRPOScriptArguments

    config_class, trainer_class = (getattr(trl, kind.upper() + part) for part in ["Config", "Trainer"])
    script_class = GRPOScriptArguments if kind == "grpo" else ScriptArguments
    parser = TrlParser((script_class, config_class, ModelConfig))
    script, training, model = parser.parse_args_and_config(["--config", path, "--use_cpu", "true"])
    options: dict[str, Any] = {}
    if kind == "grpo":
        options["reward_funcs"] = [pkgutil.resolve_name(name) for name in script.reward_funcs]
    training.model_init_kwargs = {"dtype": model.dtype}
    if quantization := get_quantization_config(model):
        training.model_init_kwargs |= {"quantization_config": quantization, "device_map": "cpu"}
    if has_vision_tower(AutoConfig.from_pretrained(model.model_name_or_path)):
        # TRL has no collator for PaliGemma.
        processor = AutoProcessor.from_pretrained(model.model_name_or_path)
        options["data_collator"] = functools.partial(paligemma.collate, processor, script.dataset_name)
        training.remove_unused_columns = False
    trainer_class(
        model.model_name_or_path,
        args=training,
        train_dataset=load_dataset(script.dataset_name, split="train", cache_dir=training.output_dir),
        peft_config=get_peft_config(model),
        callbacks=[LogSteps()],
        **options,
    ).train()


def packed_batches(config: dict[str, Any]) -> Iterator[Batch]:
    """Batches of the concatenated examples, cut into rows of the mean length so that none is padded."""
    tokenizer = AutoTokenizer.from_pretrained(config["model_name_or_path"])
    lines = Path(config["dataset_name"], "train.jsonl").read_text().splitlines()
    ids: list[int] = []
    labels: list[int] = []
    for row in map(json.loads, lines):
        prompt = row.get("prompt", "")
        text = row.get("text") or prompt + row["completion"]
        tokens = tokenizer(text + tokenizer.eos_token).input_ids[: config.get("max_length")]
        unsupervised = max(1, len(tokenizer(prompt).input_ids))
        ids += tokens
        labels += [IGNORED] * unsupervised + tokens[unsupervised:]
    # The length is rounded to a multiple of 16, which suits the compiled SIMD kernels.
    shape = (config["per_device_train_batch_size"], 16 * round(len(ids) / len(lines) / 16))
    size = shape[0] * shape[1]
    targets = [*labels[1:], IGNORED]
    starts = range(0, len(ids) - size + 1, size)
    batches = [[torch.tensor(flat[at : at + size]).view(shape) for flat in (ids, targets)] for at in starts]
    return (({"input_ids": ids}, targets) for ids, targets in itertools.cycle(batches))


def image_batches(config: dict[str, Any]) -> Iterator[Batch]:
    """Batches of image examples, which all have the same length and so need no padding."""
    processor, folder = AutoProcessor.from_pretrained(config["model_name_or_path"]), config["dataset_name"]
    rows = itertools.cycle(map(json.loads, Path(folder, "train.jsonl").read_text().splitlines()))

    def batch(_: int) -> Batch:
        inputs = paligemma.collate(processor, folder, list(itertools.islice(rows, size)))
        assert inputs.pop("attention_mask").all(), "no row may be padded"
        return inputs, torch.nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORED)

    size = config["per_device_train_batch_size"]
    return map(batch, itertools.count())


def token_batches(config: dict[str, Any]) -> Iterator[Batch]:
    """Batches of pre-tokenised rows, which all have the same length."""
    lines = Path(config["dataset_name"], "train.jsonl").read_text().splitlines()
    rows = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    for ids in itertools.cycle(rows.split(config["per_device_train_batch_size"])):
        yield {"input_ids": ids}, torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED)


def tuned_loss(model: Any, compiles: bool, by_layer: bool = False) -> Loss:
    """The tuned loss: a compiled decoder, and a compiled lm_head applied only to supervised positions."""
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)

    def body(inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return model.model(**inputs, use_cache=False).last_hidden_state

    # The head is compiled separately, since only its input's shape changes from step to step.
    @torch.compile(disable=not compiles)
    def head(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(cap * torch.tanh(logits / cap) if cap else logits, targets)

    by_layer = by_layer or model.device.type != "cpu"
    whole = torch.compile(body, dynamic=False, disable=not compiles or by_layer)
    if compiles and by_layer:
        # Compile each layer separately, as torchtitan does on GPUs, so that all layers share one compilation.
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.compile(dynamic=False)

    def loss(inputs: dict[str, torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        # Supervised positions are found on the CPU, which avoids synchronising with the GPU.
        supervised = (targets.flatten() != IGNORED).nonzero()[:, 0]
        picks, ids = (
            x.to(model.device, non_blocking=True) for x in (supervised, targets.flatten()[supervised])
        )
        rows = whole(inputs).flatten(0, 1).index_select(0, picks), ids
        for tensor in rows:
            torch._dynamo.mark_dynamic(tensor, 0)
        return head(*rows)

    return loss


def eager_loss(model: Any) -> Loss:
    """The model's own forward pass and loss, as transformers' Trainer calls them."""

    def loss(inputs: dict[str, torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        labels = targets.roll(1, 1).to(model.device, non_blocking=True)
        return model(**inputs, labels=labels, use_cache=False).loss

    return loss


def with_lora(model: Any, config: dict[str, Any]) -> Any:
    lora = LoraConfig(
        r=config["lora_r"],
        lora_alpha=config["lora_alpha"],
        lora_dropout=config["lora_dropout"],
        target_modules=config["lora_target_modules"],
    )
    return get_peft_model(model, lora)


def load_model(config: dict[str, Any], device: str = "cpu") -> Any:
    folder = config["model_name_or_path"]
    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=config["dtype"], device_map=device)


def adamw(model: Any, config: dict[str, Any]) -> Any:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.optim.AdamW(trainable, config["learning_rate"], weight_decay=0.0, fused=True)


def autocast(config: dict[str, Any], device: str = "cpu") -> Any:
    return torch.autocast(device, torch.bfloat16, enabled=config["bf16"])


def train_loop(
    config: dict[str, Any], batches: Iterator[Batch], loss_of: Callable[[Any], Loss], device: str = "cpu"
) -> None:
    torch.manual_seed(0)
    model = load_model(config, device)
    if config.get("use_peft"):
        model = with_lora(model, config).get_base_model()
    optimiser = adamw(model.train(), config)
    trainable = optimiser.param_groups[0]["params"]
    loss, accumulation = loss_of(model), config.get("gradient_accumulation_steps", 1)

    log, tokens = StepLog(config["output_dir"]), 0
    for _ in range(config["max_steps"]):
        total = torch.zeros((), device=device)
        for inputs, targets in itertools.islice(batches, accumulation):
            with autocast(config, device):
                moved = {name: tensor.to(device, non_blocking=True) for name, tensor in inputs.items()}
                part = loss(moved, targets) / accumulation
            part.backward()
            total += part.detach()
            tokens += targets.numel()
        norm = torch.nn.utils.clip_grad_norm_(trainable, 1.0, foreach=True)
        optimiser.step()
        optimiser.zero_grad()
        log.write(total.item(), norm.item(), tokens)


def train_torch(path: str, by_layer: bool = False) -> None:
    config = yaml.safe_load(Path(path).read_text())
    has_images = has_vision_tower(AutoConfig.from_pretrained(config["model_name_or_path"]))
    batches = (image_batches if has_images else packed_batches)(config)
    train_loop(config, batches, functools.partial(tuned_loss, compiles=True, by_layer=by_layer))


def write_model(name: str, folder: str, tokenizer: str = SMOL, device: str = "cpu") -> None:
    """Writes a random model. `tokenizer` replaces the real, gated one; its ids fit every vocabulary here."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**RANDOM_MODELS[name])
    processor = AutoTokenizer.from_pretrained(tokenizer)
    if has_vision_tower(config):
        processor = paligemma.stand_in_processor(config, processor)
        config.image_token_index = processor.image_token_id
    processor.save_pretrained(folder)
    # Initialise in bf16 and save in shards, so that peak memory stays near the model's size.
    with torch.device(device):
        model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


if __name__ == "__main__":
    jobs: dict[str, Any] = {
        "trl": train_trl,
        "torch": train_torch,
        "layers": functools.partial(train_torch, by_layer=True),
        "model": write_model,
    }
    jobs[sys.argv[1]](*sys.argv[2:])
