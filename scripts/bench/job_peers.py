"""What transformers and PEFT do for the rows of jobs.py.

    job_peers.py JOB CONFIG [ARGUMENT...]

Each job prints its figures as JSON. Python's imports are in none of them.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.generation import BaseStreamer

import peers
from figures import WARM_UP_STEPS

Config = dict[str, Any]


class Stopwatch:
    def __init__(self) -> None:
        self.started = time.perf_counter()

    def read(self, **figures: Any) -> dict[str, Any]:
        return {"seconds": time.perf_counter() - self.started} | figures


class TokenTimer(BaseStreamer):
    """Records the time at which `generate` emits the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def load_model_and_tokenizer(config: Config) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(config["model_name_or_path"], padding_side="left")
    return peers.load_model(config), tokenizer


def complete(model: Any, tokenizer: Any, prompts: list[str], tokens: int, **options: Any) -> list[str]:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, **options)
    return tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def step(model: Any, optimiser: Any, config: Config) -> None:
    ids = torch.arange(config["max_length"])[None]
    with peers.autocast(config):
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimiser.step()


def evaluate(config: Config, steps: str) -> dict[str, Any]:
    model = peers.with_lora(peers.load_model(config), config).get_base_model().eval()
    loss, batches = peers.tuned_loss(model, compiles=True, by_layer=True), peers.packed_batches(config)

    def score(count: int) -> int:
        chosen = list(itertools.islice(batches, count))
        with torch.no_grad(), peers.autocast(config):
            for batch in chosen:
                loss(*batch).item()
        return sum(targets.numel() for _, targets in chosen)

    score(WARM_UP_STEPS)
    watch = Stopwatch()
    return watch.read(tokens=score(int(steps)))


def load(config: Config, prompt: str) -> dict[str, Any]:
    watch = Stopwatch()
    complete(*load_model_and_tokenizer(config), [prompt], 1)
    return watch.read()


def checkpoint(config: Config, folder: str) -> dict[str, Any]:
    """Saves a checkpoint and a result after one step, as transformers' Trainer does."""
    model, tokenizer = load_model_and_tokenizer(config)
    model = peers.with_lora(model, config)
    optimiser = peers.adamw(model, config)
    step(model, optimiser, config)
    watch = Stopwatch()
    for part, place in itertools.product([model, tokenizer], [f"{folder}/checkpoint", folder]):
        part.save_pretrained(place)
    torch.save(optimiser.state_dict(), f"{folder}/checkpoint/optimizer.pt")
    return watch.read()


def resume(config: Config, folder: str) -> dict[str, Any]:
    watch = Stopwatch()
    model = PeftModel.from_pretrained(
        load_model_and_tokenizer(config)[0], f"{folder}/checkpoint", is_trainable=True
    )
    optimiser = peers.adamw(model, config)
    optimiser.load_state_dict(torch.load(f"{folder}/checkpoint/optimizer.pt"))
    step(model, optimiser, config)
    return watch.read()


def export(config: Config, folder: str, dtype: str, adapter: str | None = None) -> dict[str, Any]:
    watch = Stopwatch()
    model, tokenizer = load_model_and_tokenizer(config | {"dtype": dtype})
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    model.save_pretrained(folder, max_shard_size="5GB")
    tokenizer.save_pretrained(folder)
    return watch.read()


def plan(config: Config) -> dict[str, Any]:
    watch = Stopwatch()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(config["model_name_or_path"]))
        trainable, _ = peers.with_lora(model, config).get_nb_trainable_parameters()
    return watch.read(trainable=trainable)


def generate(config: Config, prompt: str, tokens: str) -> dict[str, Any]:
    """Times decoding alone: from the first new token to the last, without the prefill."""
    timer = TokenTimer()
    complete(
        *load_model_and_tokenizer(config), [prompt], int(tokens), min_new_tokens=int(tokens), streamer=timer
    )
    return {"seconds": timer.times[-1] - timer.times[1]}


def answer(config: Config) -> dict[str, Any]:
    lines = Path(config["dataset_name"], "train.jsonl").read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines]
    model, tokenizer = load_model_and_tokenizer(config)
    complete(model, tokenizer, prompts[:1], 2)
    watch = Stopwatch()
    return watch.read(answers=complete(model, tokenizer, prompts, config["sample_max_new_tokens"]))


def chat(config: Config, tokens: str, batch_size: str) -> dict[str, Any]:
    """Answers chats in batches of similar prompt length, which spares most of the padding."""
    lines = Path(config["dataset_name"], "train.jsonl").read_text().splitlines()
    model, tokenizer = load_model_and_tokenizer(config)
    complete(model, tokenizer, ["Hello"], 2)
    watch = Stopwatch()
    chats = [json.loads(line)["messages"] for line in lines]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    lengths = [len(ids) for ids in tokenizer(prompts).input_ids]
    order = sorted(range(len(prompts)), key=lengths.__getitem__)
    texts: dict[int, str] = {}
    for start in range(0, len(order), int(batch_size)):
        rows = order[start : start + int(batch_size)]
        answers = complete(model, tokenizer, [prompts[row] for row in rows], int(tokens))
        texts.update(zip(rows, answers, strict=True))
    return watch.read(texts=[texts[row] for row in range(len(prompts))])


if __name__ == "__main__":
    jobs: list[Any] = [evaluate, load, checkpoint, resume, export, plan, generate, answer, chat]
    name, path, *arguments = sys.argv[1:]
    [job] = [job for job in jobs if job.__name__ == name]
    print(json.dumps(job(yaml.safe_load(Path(path).read_text()), *arguments)))
