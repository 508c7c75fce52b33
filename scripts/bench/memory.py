"""Compare `ft plan` with the peak memory that training takes on the CPU workloads. See docs/planning.md."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from train import CACHE, WARM_UP_STEPS, build_ft, measure, model_folder
from workloads import COMMON, GSM8K, SHAKESPEARE, WORKLOADS

TOLERANCE = 0.1


def compare(name: str, args: argparse.Namespace) -> tuple[float, float, float]:
    """In GiB: the planned weights and state, the planned total, and the peak of the largest process."""
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory(dir=args.cache) as scratch:
        folder = Path(scratch, "data")
        folder.mkdir()
        rows = workload.rows(folder if workload.pictures else args.data)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        places = {"model_name_or_path": model_folder(workload.model, args.cache), "dataset_name": str(folder)}
        config, run = Path(scratch, "config.yaml"), Path(scratch, "run")
        config.write_text(yaml.safe_dump(places | COMMON | workload.settings))
        job = ["--config", str(config), "--devices", str(args.devices), "backend=cpu", *args.settings]

        printed = subprocess.run([args.ft, "plan", "--json", *job], check=True, stdout=subprocess.PIPE).stdout
        planned = {part: size / 2**30 for part, size in json.loads(printed)["memory_per_device"].items()}
        steps = f"max_steps={WARM_UP_STEPS + args.steps}"
        peak = measure([args.ft, "train", *job, steps, f"output_dir={run}"], {}, run).peak_gib
    return planned["weights"] + planned["gradients"] + planned["optimizer"], planned["total"], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="more settings, such as fsdp_parallelism=4")
    parser.add_argument("--data", type=Path, required=True, help=f"where {GSM8K} and {SHAKESPEARE} are")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--devices", type=int, default=1, help="CPU processes (default: 1)")
    parser.add_argument(
        "--steps", type=int, default=4, help=f"steps after the first {WARM_UP_STEPS} (default: 4)"
    )
    parser.add_argument("--ft", help="the binary to measure (default: a release build of this repository)")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for random models")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    args.ft = args.ft or build_ft()

    print("| Workload | Weights and state | Planned | Measured | Difference |\n|---|---|---|---|---|")
    missed = []
    for name in args.workloads:
        state, planned, peak = compare(name, args)
        print(
            f"| `{name}` | {state:.2f} | {planned:.2f} | {peak:.2f} | {peak / planned - 1:+.1%} |", flush=True
        )
        if abs(peak / planned - 1) > TOLERANCE:
            missed.append(name)
    if missed:
        sys.exit(f"The peak is over {TOLERANCE:.0%} from the plan on {', '.join(missed)}.")


if __name__ == "__main__":
    main()
