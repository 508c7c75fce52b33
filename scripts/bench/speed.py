"""Time ft on a CPU beside its peers, and say which rows miss their goals. See docs/benchmarks.md."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import generation
import jobs
import processes
from goals import Figure, MissingProgram
from train import REPOSITORY, build_ft, model_folder, parse, positive
from workloads import PREFERENCES, ROLLOUTS, SMOL_LORA, VARIATIONS, WORKLOADS, Workload

Job = Callable[[Workload, argparse.Namespace], Iterator[Figure]]

ROWS: dict[str, tuple[Job, Workload]] = {
    name: (functools.partial(jobs.training, name), workload)
    for name, workload in (WORKLOADS | VARIATIONS).items()
}
ROWS |= {name: (jobs.preferences, workload) for name, workload in PREFERENCES.items()}
ROWS |= {name: (jobs.rollouts, workload) for name, workload in ROLLOUTS.items()}
ROWS |= {
    "evaluation": (jobs.evaluation, SMOL_LORA),
    "load": (jobs.load, jobs.BRIEF_2B),
    "save": (jobs.save, jobs.BRIEF_2B),
    "merge": (jobs.merge, jobs.BRIEF_2B),
    "resume": (jobs.resume, jobs.BRIEF_2B),
    "data": (jobs.prepare_data, SMOL_LORA),
    "plan": (jobs.plan, jobs.BRIEF_2B),
    "library": (jobs.library, SMOL_LORA),
    "generate": (jobs.generate, SMOL_LORA),
    "generate-batch": (jobs.generate_in_batches, jobs.QUESTIONS),
    "generate-mixed": (generation.mixed, generation.MIXED),
}
# Column widths are fixed, since each line is printed before the later ones are measured.
COLUMNS = {"Row": 15, "Figure": 14, "ft": 16, "Peer": 13, "Peer's": 16, "Ratio": 7, "Goal": 5, "Verdict": 7}
COLUMNS["Note"] = 4


def show(*cells: str) -> None:
    print(f"| {' | '.join(map(str.ljust, cells, COLUMNS.values()))} |", flush=True)


def tiny(workload: Workload, cache: Path) -> Workload:
    """The workload for --dry: its own settings, on a tiny random model and 64 rows."""
    model = "paligemma2-tiny" if workload.has_images else "llama-tiny"
    tokenizer = REPOSITORY / "tests/fixtures/models" / ("gemma" if workload.has_images else "qwen3")
    model_folder(model, cache, str(tokenizer))
    return replace(workload, model=model, rows=lambda folder: workload.rows(folder)[:64])


def measure(name: str, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Runs one benchmark, prints its table lines, and yields each line's verdict and description."""
    job, workload = ROWS[name]
    try:
        for figure in job(tiny(workload, args.cache) if args.dry else workload, args):
            verdict = "dry" if args.dry else "met" if figure.ratio >= figure.goal else "MISSED"
            ours, theirs = (
                f"{x:,.{1 if x >= 10 else 3}f} {figure.unit}" for x in [figure.ours, figure.theirs]
            )
            ratios = f"{figure.ratio:.2f}×", f"{figure.goal:g}×"
            show(name, figure.what, ours, figure.peer, theirs, *ratios, verdict, figure.note)
            yield verdict, f"{name}, {figure.what}, against {figure.peer}: {' of '.join(ratios)}"
    except MissingProgram as reason:
        show(name, *[""] * 6, "ABSENT", str(reason))
        yield "ABSENT", f"{name}: {reason}"
    except (Exception, SystemExit) as error:
        print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
        show(name, *[""] * 6, "FAILED", "see standard error")
        yield "FAILED", name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="NAME", help=f"of {', '.join(ROWS)}"
    )
    parser.add_argument("--steps", type=positive, help="timed steps (default: 8, or 1 with --dry)")
    parser.add_argument(
        "--peer-batches",
        nargs="+",
        type=positive,
        default=[32, 64],
        metavar="N",
        help="transformers' batch sizes in generate-mixed, of which the fastest counts (default: 32 64)",
    )
    parser.add_argument("--dry", action="store_true", help="only show that the rows run, on tiny models")
    args = parse(parser)
    args.steps = args.steps or (1 if args.dry else 8)
    # With --ft, examples/tune.rs is expected where cargo puts it, beside the binary.
    args.library = args.ft and str(Path(args.ft).parent / "examples/tune")
    args.ft = args.ft or build_ft()
    if args.dry:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        processes.preload(["job_peers", "transformers.models.llama.modeling_llama"])

    show(*COLUMNS)
    show(*("-" * width for width in COLUMNS.values()))
    lines = [line for name in args.rows for line in measure(name, args)]
    unmet = sorted(line for line in lines if line[0] not in ["met", "dry"])
    print()
    for verdict, line in unmet:
        print(f"- {verdict} {line}")
    if not unmet:
        print("Every row ran. The figures of a dry run mean nothing." if args.dry else "Every goal is met.")
    sys.exit(any(verdict != "ABSENT" for verdict, _ in unmet))


if __name__ == "__main__":
    main()
