"""The workloads: a model, its rows, and the flat config that ft and both peers are given."""

import functools
import itertools
import json
import random
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from family_shapes import SHAPES

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = "gsm8k-train-2000.jsonl"
SHAKESPEARE = "tiny-shakespeare.txt"

GEMMA = {"num_hidden_layers": 18, "num_key_value_heads": 1, "head_dim": 256}
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}

# Published architectures, to be given random weights: some real ones are gated, and speed does not depend on
# the values.
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "gemma-3-270m": GEMMA
    | {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "sliding_window": 512,
    },
    "gemma-2b": GEMMA
    | {
        "model_type": "gemma",
        "vocab_size": 256000,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_attention_heads": 8,
    },
    "gemma-3-1b-lm1b": GEMMA
    | {
        "model_type": "gemma3_text",
        "vocab_size": 35008,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "sliding_window": 512,
    },
    "qwen3-0.6b": QWEN3
    | {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "qwen3-8b": QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "paligemma2-3b-224": {
        "model_type": "paligemma",
        "projection_dim": 2304,
        # Gemma 2's defaults are the 2B model's sizes.
        "text_config": {"model_type": "gemma2", "vocab_size": 257216},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "patch_size": 14,
            "vision_use_head": False,
        },
    },
}

COMMON = {
    "bf16": True,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}
PRECISIONS: dict[str, dict[str, Any]] = {"bf16": {}, "f32": {"bf16": False, "dtype": "float32"}}


def gsm8k_completions(data: Path) -> list[dict[str, str]]:
    rows = map(json.loads, (data / GSM8K).read_text().splitlines())
    return [{"prompt": row["question"] + "\n", "completion": row["answer"]} for row in rows]


def gsm8k_text(data: Path) -> list[dict[str, str]]:
    return [{"text": row["prompt"] + row["completion"]} for row in gsm8k_completions(data)]


def gsm8k_pairs(data: Path) -> list[dict[str, str]]:
    """Each question with its own answer chosen, and the next question's answer rejected."""
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in itertools.pairwise(gsm8k_completions(data))
    ]


def gsm8k_few_shot_pairs(data: Path) -> list[dict[str, str]]:
    """The same pairs, each after four worked examples."""
    examples = [row["text"] + "\n\n" for row in gsm8k_text(data)[::-1]]
    return [
        row | {"prompt": "".join(examples[4 * at : 4 * at + 4]) + row["prompt"]}
        for at, row in enumerate(gsm8k_pairs(data)[:256])
    ]


def gsm8k_unpaired(data: Path) -> list[dict[str, Any]]:
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for row in gsm8k_pairs(data)[:256]
        for side in ["chosen", "rejected"]
    ]


def gsm8k_prompts(data: Path) -> list[dict[str, Any]]:
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"].strip()}],
            "answer": row["completion"].split("#### ")[-1].replace(",", ""),
        }
        for row in gsm8k_completions(data)[:256]
    ]


def shakespeare(data: Path, characters: int = 2400) -> list[dict[str, str]]:
    """Passages well over `max_length` tokens long, so that truncation gives every row the same length."""
    pieces = textwrap.wrap((data / SHAKESPEARE).read_text(), characters, replace_whitespace=False)
    return [{"text": piece} for piece in pieces[:-1]]


def coloured_discs(folder: Path, question: str = "What colour is the disc?") -> list[dict[str, str]]:
    """Writes JPEG files of a photograph's size beside the data. Every row has the same number of tokens."""
    rng, rows = random.Random(0), []
    (folder.parent / "images").mkdir()
    for index in range(64):
        colour, path = rng.choice(["red", "green", "blue", "white"]), f"../images/{index}.jpg"
        image = Image.frombytes("RGB", (80, 60), rng.randbytes(80 * 60 * 3)).resize((640, 480))
        ImageDraw.Draw(image).circle((rng.randint(150, 490), rng.randint(150, 330)), 140, colour)
        image.save(folder / path)
        rows.append({"image": path, "prefix": f"answer en {question}", "suffix": colour})
    return rows


def discs_in_few_tokens(folder: Path) -> list[dict[str, str]]:
    """Shorter text, so that the tiny tokenizer makes rows about as long as Gemma's makes of VQAv2."""
    return [row | {"suffix": row["suffix"][0]} for row in coloured_discs(folder, "What colour?")]


def random_ids(rows: int, length: int) -> Callable[[Path], list[dict[str, Any]]]:
    """Full-length rows of one example each, which is the most expensive case for attention."""
    ids = range(10, 32000)
    return lambda _: [{"input_ids": random.Random(row).choices(ids, k=length)} for row in range(rows)]


def lora(rank: int, alpha: int, targets: list[str] | str, batch: int) -> dict[str, Any]:
    return {
        "dtype": "bfloat16",
        "use_peft": True,
        "lora_r": rank,
        "lora_alpha": alpha,
        "lora_dropout": 0.0,
        "lora_target_modules": targets,
        "learning_rate": 2e-4,
        "per_device_train_batch_size": batch,
    }


@dataclass(frozen=True)
class Workload:
    # A Hub id, or a key of RANDOM_MODELS.
    model: str
    # Makes the rows, given the folder of public data files or, with `has_images`, the folder for the rows.
    rows: Callable[[Path], list[dict[str, Any]]]
    settings: dict[str, Any]
    has_images: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    # The command of ft and of TRL that trains on the rows.
    trainer: str = "sft"

    def with_settings(self, **settings: Any) -> "Workload":
        return replace(self, settings=self.settings | settings)

    def prepare(self, model: str, scratch: Path, public_data: Path) -> dict[str, Any]:
        """Writes the rows in `scratch`/data, and returns the config of a run that writes to `scratch`/run."""
        data = scratch / "data"
        data.mkdir()
        rows = self.rows(data if self.has_images else public_data)
        (data / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = {"model_name_or_path": model, "dataset_name": str(data), "output_dir": str(scratch / "run")}
        return paths | COMMON | self.settings


PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA_ALL_LINEAR = lora(16, 32, PROJECTIONS, batch=8)
FULL = {"dtype": "float32", "learning_rate": 2e-5, "max_length": 512, "per_device_train_batch_size": 4}

WORKLOADS = {
    "smol-lora": Workload(SMOL, gsm8k_completions, LORA_ALL_LINEAR),
    "gemma3-lora": Workload("gemma-3-270m", gsm8k_completions, LORA_ALL_LINEAR),
    "gemma2b-lora": Workload("gemma-2b", gsm8k_text, lora(4, 4, ["q_proj", "v_proj"], batch=4)),
    "smol-full": Workload(SMOL, shakespeare, FULL),
    "paligemma2-lora": Workload(
        "paligemma2-3b-224", coloured_discs, lora(8, 8, PROJECTIONS, 2), has_images=True
    ),
}

SMOL_LORA = WORKLOADS["smol-lora"]
VARIATIONS = {
    "batch-1": SMOL_LORA.with_settings(per_device_train_batch_size=1),
    # PyTorch cannot hold 64 rows' activations, so it accumulates. ft depends only on the global batch size.
    "batch-64": SMOL_LORA.with_settings(per_device_train_batch_size=16, gradient_accumulation_steps=4),
    "length-16": Workload(SMOL, shakespeare, LORA_ALL_LINEAR | {"max_length": 16}),
    "length-8192": Workload(
        SMOL,
        functools.partial(shakespeare, characters=40_000),
        LORA_ALL_LINEAR | {"max_length": 8192, "per_device_train_batch_size": 1},
    ),
    "rank-4": SMOL_LORA.with_settings(lora_r=4, lora_alpha=8),
    "rank-128": SMOL_LORA.with_settings(lora_r=128, lora_alpha=256),
    "dropout": SMOL_LORA.with_settings(lora_dropout=0.1),
    "f32": SMOL_LORA.with_settings(**PRECISIONS["f32"]),
    "one-thread": replace(SMOL_LORA, environment={"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}),
}

PREFERENCES = {
    "dpo": Workload(SMOL, gsm8k_pairs, lora(16, 32, PROJECTIONS, batch=4), trainer="dpo"),
    "kto": Workload(SMOL, gsm8k_unpaired, LORA_ALL_LINEAR, trainer="kto"),
    "dpo-few-shot": Workload(
        SMOL,
        gsm8k_few_shot_pairs,
        lora(64, 64, ["q_proj", "v_proj"], batch=1) | {"max_length": 2048},
        trainer="dpo",
    ),
}


def grpo(reward: str, **settings: Any) -> Workload:
    """Four prompts a step, with eight completions each, and a function of reward_functions.py."""
    sampling = {"num_generations": 8, "max_completion_length": 192, "shuffle_dataset": False}
    # A low rate keeps the two trainers' completions about equally long.
    batch = {"gradient_accumulation_steps": 4, "learning_rate": 1e-6}
    settings = lora(8, 16, PROJECTIONS, batch=8) | sampling | batch | settings
    settings["reward_funcs"] = [f"reward_functions.{reward}"]
    environment = {"PYTHONPATH": str(Path(__file__).parent)}
    return Workload(SMOL, gsm8k_prompts, settings, environment=environment, trainer="grpo")


ROLLOUTS = {
    "grpo": grpo("brevity"),
    "grpo-sparse": grpo("correctness"),
    "grpo-kl": grpo(
        "brevity", beta=0.04, num_generations=4, max_completion_length=64, gradient_accumulation_steps=2
    ),
}

QWEN3_LORA = lora(16, 32, PROJECTIONS, batch=2) | {"gradient_accumulation_steps": 4}
FAMILY_LORA = QWEN3_LORA | {"lora_target_modules": "all-linear"}
RANDOM_MODELS |= {name: SHAPES[name].config("whole") for name in ["qwen3.5-0.8b", "gemma-4-e2b"]}
GPU_FULL = {"dtype": "float32", "learning_rate": 2e-5}

GPU_WORKLOADS = {
    "qwen3-0.6b-lora": Workload("qwen3-0.6b", random_ids(256, 2048), QWEN3_LORA),
    "qwen3-8b-lora": Workload("qwen3-8b", random_ids(256, 2048), QWEN3_LORA),
    "gemma2b-lora": Workload("gemma-2b", random_ids(256, 1024), lora(4, 4, ["q_proj", "v_proj"], batch=8)),
    "qwen3.5-0.8b-lora": Workload("qwen3.5-0.8b", random_ids(256, 2048), FAMILY_LORA),
    "gemma-4-e2b-lora": Workload("gemma-4-e2b", random_ids(256, 2048), FAMILY_LORA),
    "gemma3-lm1b": Workload(
        "gemma-3-1b-lm1b", random_ids(1024, 128), GPU_FULL | {"per_device_train_batch_size": 32}
    ),
    "qwen3-0.6b-grpo": Workload(
        "qwen3-0.6b",
        lambda _: [{"prompt": f"{row}: " + "the otter " * 32} for row in range(256)],
        lora(16, 32, PROJECTIONS, batch=64)
        | {"max_completion_length": 512, "reward_funcs": ["length_reward(target=1, unit='characters')"]},
        trainer="grpo",
    ),
    "paligemma2": Workload(
        "paligemma2-3b-224",
        discs_in_few_tokens,
        GPU_FULL | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2},
        has_images=True,
    ),
}

# Tiny models that exercise the same code paths on a CPU, for --dry.
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY_DECODER = TINY | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 32000}
RANDOM_MODELS["qwen3-tiny"] = QWEN3 | TINY_DECODER
RANDOM_MODELS["llama-tiny"] = TINY_DECODER | {
    "model_type": "llama",
    "vocab_size": 320,
    "max_position_embeddings": 8192,
}
RANDOM_MODELS["paligemma2-tiny"] = {
    "model_type": "paligemma",
    "projection_dim": 32,
    "text_config": {"model_type": "gemma2"} | TINY_DECODER,
    "vision_config": RANDOM_MODELS["paligemma2-3b-224"]["vision_config"] | TINY | {"patch_size": 56},
}
DRY_WORKLOADS = {
    "qwen3-tiny-lora": replace(GPU_WORKLOADS["qwen3-0.6b-lora"], model="qwen3-tiny", rows=random_ids(64, 16)),
    "qwen3-tiny-grpo": replace(GPU_WORKLOADS["qwen3-0.6b-grpo"], model="qwen3-tiny").with_settings(
        per_device_train_batch_size=8, max_completion_length=8
    ),
    "paligemma2-tiny": replace(GPU_WORKLOADS["paligemma2"], model="paligemma2-tiny"),
}
