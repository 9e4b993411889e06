"""Find a float16 overflow on the simulated NPU, see what the chip would do with it, and fix it."""

import numpy as np

import kernelrt
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph


def build_rms_norm() -> KernelGraph:
    """Return an RMS norm. It squares its input, which overflows float16 for any element over 256."""
    graph = KernelGraph()
    x = graph.input("x", "float32", ("batch", 64))
    graph.output("y", x / graph.op("Sqrt", (x * x).mean(1, keepdims=True)))
    return graph


def main() -> None:
    graph, feeds = build_rms_norm(), {"x": np.random.default_rng(0).normal(0, 300, (4, 64)).astype(np.float32)}
    expected = kernelrt.load(graph).run(feeds)["y"]

    def measure_error(**options: object) -> float:
        session = kernelrt.load(graph, "npu", options=NpuOptions(precision="force_fp16", **options))
        return float(np.linalg.norm(session.run(feeds)["y"] - expected) / np.linalg.norm(expected))

    print(f"On the chip, with no warning, the answer would be off by {measure_error(on_overflow='saturate'):.0%}.")
    try:
        measure_error()
    except kernelrt.DeviceError as error:
        print(f"kernelrt says: {error}")
    fp32_nodes = [node.name for node in graph.nodes if node.op_type in ("Mul", "ReduceMean", "Sqrt")]
    print(f"With keep_fp32={fp32_nodes}, it is off by {measure_error(keep_fp32=fp32_nodes):.2%}.")


if __name__ == "__main__":
    main()
