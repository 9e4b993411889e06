"""Time kernelrt against baseline engines, on a directory built by zoo.py, architectures.py or operators.py.

Each engine has its own process, and they run alternately, so that neither drift in the host's speed nor one engine's
spinning threads bias the result. A call takes and returns NumPy arrays. The speed-up is the fastest baseline's time
divided by kernelrt's, as the median over rounds. The error is the largest relative L2 distance of an output from
onnxruntime's, and a case that exceeds its tolerance, or does not run, scores zero. The exit status is 1 when a case is
below its target in targets.json (1 if it has none), or below --at-least if that is set.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs
import numpy as np
import report
from engines import ENGINES, EngineError, EngineProcess, Load
from report import KERNELRT, Result, Timing

REFERENCE = "onnxruntime"
SETTLE_SECONDS = 0.1  # The previous engine's threads stop spinning within this time.
TOLERANCE = 1e-4
# Dynamic quantisation turns a last-bit difference into a full quantisation step, and a vocoder amplifies it.
WIDER_TOLERANCES = {"minilm_int8": 0.2, "piper": 1e-3}


def get_case_label(case: Path) -> str:
    return f"{case.parent.name}/{case.stem}"


def compute_relative_error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    if [output.shape for output in outputs] != [reference.shape for reference in expected]:
        return float("inf")
    pairs = [
        (output.astype(float), reference.astype(float)) for output, reference in zip(outputs, expected, strict=True)
    ]
    return float(
        np.max([np.linalg.norm(output - reference) / (np.linalg.norm(reference) or 1) for output, reference in pairs])
    )


def benchmark_case(
    case: Path, engines: Mapping[str, Callable[[], Load]], threads: int, round_count: int, reference: str
) -> Result:
    processes, failures = {}, {}
    for engine, importer in engines.items():
        try:
            processes[engine] = EngineProcess(importer, case, threads)
        except EngineError as error:
            failures[engine] = str(error)
    if reference in failures:
        raise SystemExit(f"{get_case_label(case)}: no reference to compare with: {failures[reference]}")
    round_seconds = {engine: [] for engine in processes}
    for _ in range(round_count):
        for engine, process in processes.items():
            time.sleep(SETTLE_SECONDS)
            round_seconds[engine].append(process.measure_round())
    timings, expected = {}, processes[reference].first_run.outputs
    for engine, process in processes.items():
        process.close()
        first_run = process.first_run
        timings[engine] = Timing(
            round_seconds[engine],
            first_run.seconds,
            first_run.peak_megabytes,
            compute_relative_error(first_run.outputs, expected),
        )
    return Result(get_case_label(case), timings, failures, WIDER_TOLERANCES.get(case.parent.name, TOLERANCE))


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME[/CASE]", help="default: every case")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engines", type=lambda names: names.split(","), default=",".join(ENGINES))
    parser.add_argument("--at-least", type=float, help="the speed-up that every case must reach")
    parser.add_argument("--markdown", action="store_true", help="end with a table")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="write a bar chart of the speed-ups")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every measurement")
    return parser


def find_missed_targets(results: list[Result], min_speedup: float | None) -> list[str]:
    if min_speedup is not None:
        return [result.label for result in results if result.speedup < min_speedup]
    targets = json.loads(Path(__file__).with_name("targets.json").read_text())
    return [result.label for result in results if result.speedup < targets.get(result.label, 1)]


def main() -> None:
    parser = create_parser()
    args = parser.parse_args()
    if not {KERNELRT, REFERENCE} <= set(args.engines) <= set(ENGINES):
        parser.error(f"--engines takes names from {', '.join(ENGINES)}, and needs {KERNELRT} and {REFERENCE}")
    cases = sorted(args.root.glob("*/*.npz"))
    cases = [case for case in cases if not args.names or {get_case_label(case), case.parent.name} & set(args.names)]
    if not cases:
        parser.error(f"no such case under {args.root}")

    results = []
    for case in cases:
        results.append(
            benchmark_case(case, {name: ENGINES[name] for name in args.engines}, args.threads, args.rounds, REFERENCE)
        )
        print(report.format_text(results[-1]), flush=True)
    if args.json:
        records = [attrs.asdict(result) | {"speedup": result.speedup} for result in results]
        args.json.write_text(json.dumps(records, indent=1))
    if args.svg:
        args.svg.write_text(report.render_svg(results), encoding="utf-8")
    if args.markdown:
        print(f"\n{report.format_markdown(results, args.engines)}\n")
    missed, worst = find_missed_targets(results, args.at_least), min(result.speedup for result in results)
    mean = report.compute_mean_speedup(results)
    print(f"geometric mean {mean:.2f}, worst {worst:.2f}, {len(missed)} of {len(results)} short", *missed)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
