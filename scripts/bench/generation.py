"""The `generate-mixed` row of speed.py: 256 chats of mixed lengths, from a file and through a server."""

import http.client
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import cpu
import goals
from goals import Figure, MissingProgram
from jobs import TRANSFORMERS, cached_model, export_gguf, peer, precision_settings
from processes import run
from train import prepared
from workloads import SMOL_LORA, Workload, gsm8k_completions

CHATS = 256
NEW_TOKENS = 256
# How many worked examples come before each question, in rotation. They lengthen the prompt, and the model
# then answers as briefly as they do.
SHOTS = [0, 0, 1, 0, 0, 2, 0, 1]
# The fastest of the settings for llama-server that docs/benchmarks.md lists.
LLAMA_SLOTS = 64
LLAMA_OPTIONS = ["--flash-attn", "on", "--no-kv-unified", "--device", "none", "--cache-ram", "0"]
# The tokens in each of llama-server's slots, which hold the longest prompt and its answer.
LLAMA_CONTEXT = 1024
LOOPBACK = "127.0.0.1"

Chat = list[dict[str, str]]


def mixed_chats(data: Path) -> list[dict[str, Chat]]:
    """GSM8K questions. No two chats share an example, so only the template's opening is a common prefix."""
    examples, rows = iter(gsm8k_completions(data)), []
    for index in range(CHATS):
        messages = []
        for _ in range(SHOTS[index % len(SHOTS)] + 1):
            example = next(examples)
            messages.append({"role": "user", "content": example["prompt"].strip()})
            messages.append({"role": "assistant", "content": example["completion"]})
        rows.append({"messages": messages[:-1]})
    return rows


MIXED = replace(SMOL_LORA, rows=mixed_chats)


@dataclass(frozen=True)
class Answers:
    texts: list[str]
    seconds: float

    def tokens(self, model: str) -> int:
        """Counts the tokens from the texts, so that every program's are counted in the same way."""
        tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
        return sum(map(len, tokenizer.encode_batch(self.texts, add_special_tokens=False)))


def column(path: Path, name: str) -> list[Any]:
    return [json.loads(line)[name] for line in path.read_text().split("\n")[:-1]]


def request(port: int, path: str, body: object = None) -> Any:
    """Returns the JSON that a local server answers with, or raises OSError."""
    connection = http.client.HTTPConnection(LOOPBACK, port)
    try:
        method, content = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != http.HTTPStatus.OK:
            raise OSError(f"{path} gave {response.status}: {response.read().decode()}")
        return json.load(response)
    finally:
        connection.close()


@contextmanager
def serving(command: list[str]) -> Iterator[tuple[int, str]]:
    """Starts a server on a free port. Once it answers, yields that port and its model's name."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command[:2], "--port", str(port), *command[2:]]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                try:
                    name = request(port, "/v1/models")["data"][0]["id"]
                except OSError:
                    time.sleep(0.1)
                else:
                    yield port, name
                    return
            log.seek(0)
            sys.exit(f"{log.read()}\n{' '.join(command)} ended before it answered.")
        finally:
            server.terminate()


def through_server(command: list[str], chats: list[Chat], tokens: int) -> Answers:
    """Sends every chat at once, after one request of warm-up."""
    with serving(command) as (port, name), ThreadPoolExecutor(len(chats)) as clients:

        def ask(messages: Chat, tokens: int = tokens) -> str:
            body = {"model": name, "messages": messages, "max_tokens": tokens, "temperature": 0}
            return request(port, "/v1/chat/completions", body)["choices"][0]["message"]["content"] or ""

        ask([{"role": "user", "content": "Hello"}], 2)
        started = time.perf_counter()
        return Answers(list(clients.map(ask, chats)), time.perf_counter() - started)


def llama_server(gguf: str) -> list[str]:
    sizes = ["--parallel", LLAMA_SLOTS, "--ctx-size", LLAMA_SLOTS * LLAMA_CONTEXT, "--threads", cpu.cores()]
    return ["llama-server", "--no-webui", "--model", gguf, *map(str, sizes), *LLAMA_OPTIONS]


def mixed(workload: Workload, args: Namespace) -> Iterator[Figure]:
    with prepared(workload, args) as config:
        model, rows = cached_model(workload, args), config.with_name("data") / "train.jsonl"
        chats, tokens = column(rows, "messages"), 2 if args.dry else NEW_TOKENS
        settings, output = precision_settings(args), config.with_name("answers.jsonl")
        files = [f"--input={rows}", f"--output={output}", f"--max-new-tokens={tokens}"]
        seconds = run([args.ft, "generate", *files, model, *settings]).seconds
        ours = {
            "from a file": Answers(column(output, "completion"), seconds),
            "served": through_server([args.ft, "serve", model, *settings], chats, tokens),
        }

        def figures(name: str, theirs: Answers, goal: float) -> Iterator[Figure]:
            for what, answers in ours.items():
                counts = answers.tokens(model), theirs.tokens(model)
                equal = sum(a.strip() == b.strip() for a, b in zip(answers.texts, theirs.texts, strict=True))
                note = f"{counts[0]:,} and {counts[1]:,} tokens; {equal} answers are the same text"
                rates = counts[0] / answers.seconds, counts[1] / theirs.seconds
                yield Figure(what, "tokens/s", rates[0], name, rates[1], goal, note)

        runs = (Answers(**peer("chat", config, args, tokens, size)) for size in args.peer_batches)
        fastest = max(runs, key=lambda answers: answers.tokens(model) / answers.seconds)
        yield from figures(TRANSFORMERS, fastest, goals.MIXED)
        if not shutil.which("llama-server"):
            raise MissingProgram("llama.cpp's llama-server is not on PATH")
        command = llama_server(export_gguf(model, args.precision, config, args))
        if args.dry:
            # llama-server refuses a random model's invalid UTF-8, and the tiny tokenizer makes long prompts.
            command += ["--grammar", "root ::= [a-z]+", "--ctx-size", str(4 * LLAMA_SLOTS * LLAMA_CONTEXT)]
        yield from figures("llama-server", through_server(command, chats, tokens), goals.LLAMA_SERVER)
