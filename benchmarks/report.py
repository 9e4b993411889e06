"""Formats benchmark results as text, as a Markdown table and as an SVG chart."""

import math
import statistics
from html import escape

import attrs

KERNELRT = "kernelrt"


@attrs.frozen
class Timing:
    turns: list[float]  # The median seconds per call in each round. The name is a key of race.py's --json output.
    first_seconds: float
    peak_megabytes: int
    error: float

    @property
    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)


@attrs.frozen
class Result:
    label: str
    timings: dict[str, Timing]
    failures: dict[str, str]
    tolerance: float

    @property
    def speedup(self) -> float:
        """The fastest baseline's time over kernelrt's, as the median over rounds; 0 if kernelrt fails or is wrong."""
        kernelrt_timing = self.timings.get(KERNELRT)
        if kernelrt_timing is None or not kernelrt_timing.error <= self.tolerance:
            return 0.0
        baselines = [timing for engine, timing in self.timings.items() if engine != KERNELRT]
        fastest = min(baselines, key=lambda timing: timing.milliseconds)
        return statistics.median(a / b for a, b in zip(fastest.turns, kernelrt_timing.turns, strict=True))


def compute_mean_speedup(results: list[Result]) -> float:
    speedups = [result.speedup for result in results]
    return statistics.geometric_mean(speedups) if all(speedups) else 0.0


def format_text(result: Result) -> str:
    lines = [result.label]
    lines += [
        f"  {engine:12}{t.milliseconds:10.4f} ms  first answer {t.first_seconds:5.2f} s"
        f"  peak {t.peak_megabytes:5} MB  error {t.error:.0e}"
        for engine, t in result.timings.items()
    ]
    lines += [f"  {engine:12} {reason}" for engine, reason in result.failures.items()]
    return "\n".join([*lines, f"  speed-up {result.speedup:.2f}"])


def _format_three_digits(value: float) -> str:
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_markdown(results: list[Result], engines: list[str]) -> str:
    """Return a table of `results`. First-run times and memory peaks are listed in the order of `engines`."""
    rows = [["Case", *(f"{engine}, ms" for engine in engines), "Speed-up", "First answer, s", "Peak, MB", "Error"]]
    rows.append(["---"] + ["---:"] * (len(rows[0]) - 1))
    for result in results:
        timings, kernelrt_timing = [result.timings.get(engine) for engine in engines], result.timings.get(KERNELRT)
        times = [_format_three_digits(t.milliseconds) if t else "fails" for t in timings]
        first_run_times = " / ".join(f"{t.first_seconds:.2f}" if t else "–" for t in timings)
        peaks = " / ".join(str(t.peak_megabytes) if t else "–" for t in timings)
        rows.append(
            [
                result.label,
                *times,
                f"{result.speedup:.2f}",
                first_run_times,
                peaks,
                f"{kernelrt_timing.error:.0e}" if kernelrt_timing else "–",
            ]
        )
    rows.append(["Geometric mean", *[""] * len(engines), f"{compute_mean_speedup(results):.2f}", "", "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def render_svg(results: list[Result]) -> str:
    """Return a chart with a bar for each of `results`, longest first, and a dashed line at a speed-up of 1."""
    results = sorted(results, key=lambda result: -result.speedup)
    row_height, top, max_bar_length = 22, 44, 460
    left = 24 + 7 * max(len(result.label) for result in results)
    width, height = left + max_bar_length + 60, top + row_height * len(results) + 28
    scale = max_bar_length / max(results[0].speedup, 1)
    title = f"Speed-up over the fastest peer (geometric mean {compute_mean_speedup(results):.2f}×)"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-size="14" font-weight="bold">{title}</text>',
    ]
    parity_x = left + scale
    for index, result in enumerate(results):
        y, length = top + index * row_height, result.speedup * scale
        colour = "#3b7dd8" if result.speedup >= 1 else "#d9822b"
        parts += [
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(result.label)}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="16" fill="{colour}"/>',
            f'<text x="{max(left + length, parity_x) + 6:.1f}" y="{y + 12}">{result.speedup:.2f}×</text>',
        ]
    parts += [
        f'<path d="M{parity_x:.1f} {top - 6}V{height - 26}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{parity_x:.1f}" y="{height - 12}" text-anchor="middle">1×</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)
