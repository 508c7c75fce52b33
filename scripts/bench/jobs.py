"""The benchmarks of speed.py: one function for each row of its table, which yields that row's figures."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cpu
import data
import goals
from figures import training_rows
from goals import Figure, MissingProgram
from processes import Finished, run
from train import build_ft, model_folder, peer_environment, prepared, time_trainer
from workloads import SMOL_LORA, VARIATIONS, WORKLOADS, Workload, gsm8k_completions

PEER = [sys.executable, str(Path(__file__).with_name("job_peers.py"))]
TUNED, TRANSFORMERS, PEFT, TRL = "tuned PyTorch", "transformers", "PEFT", "TRL"
# A prompt that a model continues without ever emitting its stop token.
COUNTING = "1, 2, 3, 4, 5, 6, 7, 8,"
# Gemma 2B with one short step, so that loading and saving dominate the time.
BRIEF_2B = replace(WORKLOADS["gemma2b-lora"], rows=lambda _: [{"text": COUNTING * 2}] * 2).with_settings(
    max_length=16, per_device_train_batch_size=1, max_steps=1, save_strategy="steps"
)
QUESTIONS = replace(
    SMOL_LORA,
    # `ft eval` raises its token limit to fit the longest completion, so the completions are short.
    rows=lambda folder: [
        {"prompt": row["prompt"] + "Let's think step by step.", "completion": " So"}
        for row in gsm8k_completions(folder)[:32]
    ],
).with_settings(sample_max_new_tokens=64)
NEW_TOKENS = 128
DECODING_RUNS = 5
DATA_MEGABYTES = 20


def ft(command: str, config: Path, args: Namespace, *words: str, **options: Any) -> Finished:
    return run([args.ft, command, "--config", str(config), "backend=cpu", *words], **options)


def peer(job: str, config: Path, args: Namespace, *words: object) -> dict[str, Any]:
    printed = run([*PEER, job, str(config), *map(str, words)], peer_environment(args.cache)).output
    return json.loads(printed.splitlines()[-1])


def seconds_in(phase: str, config: Path) -> float:
    """The seconds that the config's run spent in `phase`, according to its report.json."""
    return json.loads((config.with_name("run") / "report.json").read_text())["times"][phase]


def cached_model(workload: Workload, args: Namespace) -> str:
    """Reads the weights into the page cache, so that no timing waits for the disk. Returns their folder."""
    folder = model_folder(workload.model, args.cache)
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass
    return folder


def precision_settings(args: Namespace) -> list[str]:
    types = ["bf16=true"] if args.precision == "bf16" else ["bf16=false", "dtype=float32"]
    return ["backend=cpu", *types]


def generate_command(model: str, tokens: int, args: Namespace) -> list[str]:
    options = ["--raw", f"--max-new-tokens={tokens}"]
    return [args.ft, "generate", *options, model, COUNTING, *precision_settings(args)]


def export_gguf(model: str, dtype: str, config: Path, args: Namespace) -> str:
    gguf = str(config.with_name(f"{dtype}.gguf"))
    run([args.ft, "export", model, gguf, f"--dtype={dtype}"])
    return gguf


def training(name: str, workload: Workload, args: Namespace) -> Iterator[Figure]:
    ours = time_trainer(workload, "ft", args)
    theirs = time_trainer(workload, "layers" if name in VARIATIONS else "torch", args)
    bf16 = args.precision == "bf16" and workload.settings.get("bf16", True)
    goal = goals.SPEED.get(name, goals.OTHER_SPEED) if bf16 else 1
    note = ours.beside(theirs)
    yield Figure("steps", "tokens/s", ours.tokens_per_second, TUNED, theirs.tokens_per_second, goal, note)
    if bf16 and name in goals.MEMORY_LIMITS_GIB:
        yield Figure("memory", "GiB", ours.peak_gib, "a limit", goals.MEMORY_LIMITS_GIB[name])
    elif name in WORKLOADS:
        goal = goals.MEMORY.get(name, 1) if bf16 else 1
        yield Figure("memory", "GiB", ours.peak_gib, TUNED, theirs.peak_gib, goal)
    if name in goals.START_LIMITS_SECONDS:
        yield Figure("start-up", "s", ours.first_step_starts, "a limit", goals.START_LIMITS_SECONDS[name])


def preferences(workload: Workload, args: Namespace) -> Iterator[Figure]:
    ours, theirs = (time_trainer(workload, side, args) for side in ["ft", "trl"])
    goal = goals.PREFERENCE_SPEED[args.precision]
    yield Figure(
        "steps", "tokens/s", ours.tokens_per_second, TRL, theirs.tokens_per_second, goal, ours.beside(theirs)
    )
    yield Figure("memory", "GiB", ours.peak_gib, TRL, theirs.peak_gib, goals.PREFERENCE_MEMORY)


def rollouts(workload: Workload, args: Namespace) -> Iterator[Figure]:
    ours, theirs = (time_trainer(workload, side, args) for side in ["ft", "trl"])
    settings = workload.settings
    completions = settings["per_device_train_batch_size"] * settings["gradient_accumulation_steps"]
    # The trainers draw different completions, so their steps' times cannot be compared directly.
    speeds = [completions * side.completion_length / side.step_seconds for side in [ours, theirs]]
    note = f"{ours.completion_length:.0f} and {theirs.completion_length:.0f} tokens a completion"
    yield Figure("whole steps", "tokens/s", speeds[0], TRL, speeds[1], goals.GRPO_SPEED[args.precision], note)
    yield Figure("memory", "GiB", ours.peak_gib, TRL, theirs.peak_gib)


def evaluation(workload: Workload, args: Namespace) -> Iterator[Figure]:
    rows = args.steps * workload.settings["per_device_train_batch_size"]
    with prepared(workload, args) as config:
        folder = config.with_name("data")
        held_out = (folder / "train.jsonl").read_text().splitlines(keepends=True)[:rows]
        examples = ft("data", config, args, "--json").output.splitlines()[:rows]
        tokens = sum(len(json.loads(line)["input_ids"]) for line in examples)
        (folder / "test.jsonl").write_text("".join(held_out))
        once = ["max_steps=1", "per_device_train_batch_size=1", "eval_strategy=steps", "eval_steps=1"]
        ft("train", config, args, *once)
        ours, theirs = tokens / seconds_in("evaluation", config), peer("evaluate", config, args, args.steps)
    yield Figure("held-out loss", "tokens/s", ours, TUNED, theirs["tokens"] / theirs["seconds"])


def load(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        ours = run(generate_command(cached_model(workload, args), 1, args)).seconds
        yield Figure(
            "to first token", "s", ours, TRANSFORMERS, peer("load", config, args, COUNTING)["seconds"]
        )


def save(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        ft("train", config, args)
        theirs = peer("checkpoint", config, args, config.with_name("peer"))["seconds"]
        yield Figure("checkpoint", "s", seconds_in("checkpoint", config), PEFT, theirs)
        out = config.with_name("export")
        ours = run([args.ft, "export", cached_model(workload, args), str(out)]).seconds
        shutil.rmtree(out)
        theirs = peer("export", config, args, out, "auto")["seconds"]
        yield Figure("whole model", "s", ours, TRANSFORMERS, theirs)


def merge(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        ft("train", config, args)
        adapter, out = config.with_name("run"), config.with_name("export")
        ours = run([args.ft, "export", str(adapter), str(out), "--dtype=f32"]).seconds
        shutil.rmtree(out)
        cached_model(workload, args)
        theirs = peer("export", config, args, out, "float32", adapter)["seconds"]
        yield Figure("to f32 files", "s", ours, PEFT, theirs)


def resume(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        ft("train", config, args)
        output, folder = config.with_name("run"), config.with_name("peer")
        ours = ft("train", config, args, "max_steps=2", milestone=lambda: training_rows(output)[1:]).milestone
        peer("checkpoint", config, args, folder)
        yield Figure("to end of step", "s", ours, PEFT, peer("resume", config, args, folder)["seconds"])


def prepare_data(workload: Workload, args: Namespace) -> Iterator[Figure]:
    model, megabytes = model_folder(workload.model, args.cache), 1 if args.dry else DATA_MEGABYTES
    with prepared(workload, args) as config:
        rows = data.write_rows(model, config.parent, "completion", megabytes)
        ours, theirs = data.time_ft(args.ft, model, rows), data.time_peer(model, rows)
    assert ours.tokens == theirs.tokens, f"ft made {ours.tokens} tokens, and the peer {theirs.tokens}"
    yield Figure(f"{megabytes} MB", "s", ours.seconds, "datasets, TRL", theirs.seconds)


def plan(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        ours, theirs = ft("plan", config, args, "--json"), peer("plan", config, args)
    counts = json.loads(ours.output)["trainable_parameters"], theirs["trainable"]
    assert counts[0] == counts[1], f"the two count other trainable parameters: {counts}"
    yield Figure("2B model", "s", ours.seconds, PEFT, theirs["seconds"])


def library(workload: Workload, args: Namespace) -> Iterator[Figure]:
    args.library = args.library or build_ft("--example=tune")
    if not Path(args.library).exists():
        raise MissingProgram(f"no {args.library}: cargo build --release --example tune")
    ours, theirs = (time_trainer(workload, side, args).tokens_per_second for side in ["library", "ft"])
    yield Figure("steps", "tokens/s", ours, "ft train", theirs, goals.LIBRARY)


def decoding_rate(model: str, args: Namespace, *settings: str) -> float:
    """Tokens per second of decoding, from `ft generate`'s first output to its token-limit message."""
    # A random model would soon draw its stop token.
    tokens = 4 if args.dry else NEW_TOKENS
    command = [*generate_command(model, tokens, args), *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        process.stdout.read(1)
        started, log = time.perf_counter(), ""
        for line in process.stderr:
            if b"Cut short" in line:
                return (tokens - 1) / (time.perf_counter() - started)
            log += line.decode()
    sys.exit(f"{log}\nft generate ended before {tokens} tokens.")


def median_decoding_rate(model: str, args: Namespace, *settings: str) -> float:
    return statistics.median(decoding_rate(model, args, *settings) for _ in range(DECODING_RUNS))


def llama_cpp_rate(gguf: str) -> float:
    """llama.cpp's median tokens per second of decoding, with flash attention or without, whichever wins."""
    sizes = ["-p", "0", "-n", str(NEW_TOKENS), "-r", str(DECODING_RUNS), "-t", str(cpu.cores()), "-ngl", "0"]
    results = json.loads(run(["llama-bench", "-m", gguf, *sizes, "-fa", "0,1", "-o", "json"]).output)
    return max(statistics.median(result["samples_ts"]) for result in results)


def generate(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        model = cached_model(workload, args)
        ours = median_decoding_rate(model, args)
        theirs = (NEW_TOKENS - 1) / peer("generate", config, args, COUNTING, NEW_TOKENS)["seconds"]
        yield Figure("decoding", "tokens/s", ours, TRANSFORMERS, theirs, goals.GENERATION)
        if not shutil.which("llama-bench"):
            raise MissingProgram("llama.cpp's llama-bench is not on PATH")
        theirs = llama_cpp_rate(export_gguf(model, args.precision, config, args))
        yield Figure("decoding", "tokens/s", ours, "llama.cpp", theirs, goals.LLAMA_CPP)
        gguf = export_gguf(model, "q8_0", config, args)
        ours, theirs = median_decoding_rate(model, args, "int8=true"), llama_cpp_rate(gguf)
        yield Figure("in int8", "tokens/s", ours, "llama.cpp", theirs, goals.LLAMA_CPP_Q8_0, "at q8_0")


def generate_in_batches(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        # ft creates this file after computing the loss and before generating, so it marks the start of
        # generation.
        path = config.with_name("answers.jsonl")
        ours = ft("eval", config, args, "--all-rows", f"--predictions={path}", milestone=path.exists)
        answers = [json.loads(line)["generated"] for line in path.read_text().split("\n")[:-1]]
        theirs = peer("answer", config, args)
    equal = sum(one == other for one, other in zip(answers, theirs["answers"], strict=True))
    what, seconds, note = (
        f"{len(answers)} answers",
        ours.seconds - ours.milestone,
        f"{equal} are the same text",
    )
    yield Figure(what, "s", seconds, TRANSFORMERS, theirs["seconds"], goals.GENERATION, note)
