"""Run the grpo-quickstart recipe in ft and in TRL, and print each seed's held-out rewards.

See docs/reference/recipes.md. A run that is already in the cache is not repeated. The two draw different
completions, so their rewards are comparable but not equal.
"""

import argparse
import json
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

import yaml

from figures import markdown
from train import CACHE, build_ft

REPOSITORY = Path(__file__).parents[2]
RECIPE = REPOSITORY / "recipes" / "grpo-quickstart.yaml"
METRICS = {
    "Right answers": "eval_rewards/numeric_answer/mean",
    "Reward": "eval_reward",
    "Tokens": "eval_completions/mean_length",
}
NUMBER = r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?"


def numeric_answer(completions: list[list[dict]], answer: list[int], **_: Any) -> list[float]:
    """ft's reward of this name, for completions that mark no answer with a box or tags."""

    def last_number(text: str) -> Fraction | None:
        found = re.findall(rf"({NUMBER})(?: ?/ ?({NUMBER}))?", text)
        if not found:
            return None
        over, under = (Fraction(part.replace(",", "") or 1) for part in found[-1])
        return over / under if under else None

    pairs = zip(completions, answer, strict=True)
    return [float(last_number(completion[0]["content"]) == right) for completion, right in pairs]


def length_reward_up_to(most: int) -> Any:
    def length_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [most / max(most, len(ids)) for ids in completion_ids]

    return length_reward


def train_in_trl(output: Path, overrides: dict[str, Any]) -> None:
    import datasets
    import peft
    import trl

    recipe = yaml.safe_load(RECIPE.read_text()) | overrides
    rewards = re.fullmatch(r"numeric_answer length_reward\(max=(\d+)\)", " ".join(recipe.pop("reward_funcs")))
    assert rewards, "the recipe's rewards have no twins here"
    folder = REPOSITORY / "datasets" / recipe.pop("dataset_name").removeprefix("builtin:")
    train, test = (datasets.Dataset.from_json(str(folder / f"{split}.jsonl")) for split in ["train", "test"])
    lora = {key: recipe.pop(f"lora_{key}") for key in ["r", "target_modules"]}
    lora |= {key: recipe.pop(key) for key in ["lora_alpha", "lora_dropout"]}
    model = recipe.pop("model_name_or_path")
    for key in ["trainer", "output_dir", "use_peft", "sample_prompts", "sample_max_new_tokens"]:
        del recipe[key]
    # These change the speed and the files, and not what is learnt.
    machine = {"use_cpu": True, "gradient_checkpointing": False, "save_strategy": "no", "report_to": "none"}
    config = trl.GRPOConfig(str(output), model_init_kwargs={"dtype": "bfloat16"}, **machine, **recipe)
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=[numeric_answer, length_reward_up_to(int(rewards[1]))],
        args=config,
        train_dataset=train,
        eval_dataset=test,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    trainer.train()
    (output / "metrics.jsonl").write_text("".join(json.dumps(it) + "\n" for it in trainer.state.log_history))


def evaluations(output: Path) -> list[dict[str, float]]:
    path = output / "metrics.jsonl"
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return [row for row in rows if "eval_reward" in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ft", help="the binary to run (default: build this repository for release)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for the runs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--tools", nargs="+", choices=["ft", "TRL"], default=["ft", "TRL"])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="changes to the recipe, for both")
    arguments = parser.parse_args()
    overrides = {key: yaml.safe_load(value) for key, value in (it.split("=", 1) for it in arguments.settings)}

    table = [["Tool", "Seed", *(f"{name}, before and after" for name in METRICS)]]
    for tool in arguments.tools:
        for seed in arguments.seeds:
            output = arguments.cache / "grpo-quickstart" / "-".join([tool, str(seed), *arguments.settings])
            if len(evaluations(output)) < 2 and tool == "ft":
                command = [arguments.ft or build_ft(), "recipe", "grpo-quickstart", f"output_dir={output}"]
                subprocess.run([*command, f"seed={seed}", *arguments.settings], check=True, stdout=sys.stderr)
            elif len(evaluations(output)) < 2:
                train_in_trl(output, overrides | {"seed": seed})
            first, *_, last = evaluations(output)
            table.append([tool, str(seed), *(f"{first[it]:.2f} → {last[it]:.2f}" for it in METRICS.values())])
    print(markdown(table))


if __name__ == "__main__":
    main()
