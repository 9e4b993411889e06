"""Fuzzes the protobuf scan, the importer and lowering with atheris. A model must load, or raise kernelrt.Error.

    python tools/fuzz.py DIRECTORY [--run] [libFuzzer's flags, such as -max_total_time=600]

The corpus in DIRECTORY/corpus starts as ONNX's node tests. Each new kind of failure is printed and saved in
DIRECTORY/findings, and fuzzing goes on. With --run, models are also compiled and run, in guard mode.
"""

import argparse
import contextlib
import os
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx.backend.test.loader import load_model_tests

with atheris.instrument_imports(include=["kernelrt.graph"], exclude=["kernelrt.graph.sizes"]):
    import kernelrt
    from kernelrt.graph import KernelGraph
    from kernelrt.graph.fusion.grouping import fuse
    from kernelrt.graph.lowering.driver import Lowering
    from kernelrt.graph.operators import check_supported
    from kernelrt.graph.passes import run_passes
    from kernelrt.kernel import create_kernel_passes, get_host_target
    from kernelrt.runtime.feed_validation import get_required_inputs

MAX_MODEL_BYTES = 6000
"""This is just over the size from which the importer leaves a weight in the file."""
MAX_CPU_SECONDS = 5
MAX_ADDRESS_SPACE_BYTES = 4 << 30
MAX_FEED_ELEMENTS = 1 << 16

INTEGERS = [-(2**63), -(2**31), -9, -3, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 17, 65, 10**5, 2**31, 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]


class CpuTimeout(BaseException):
    """Raised after MAX_CPU_SECONDS. It is not an Exception, so that kernelrt does not report it as a model error."""


def raise_cpu_timeout(*_):
    raise CpuTimeout


def write_seeds(corpus):
    """Write each ONNX node test to `corpus` twice: unchanged, and with all inputs but the first as weights."""
    corpus.mkdir(parents=True)
    for case in load_model_tests(kind="node"):
        fixed = onnx.ModelProto.FromString(case.model.SerializeToString())
        for info, array in list(zip(fixed.graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(array, np.ndarray | np.generic):
                fixed.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
        for name, model in ("fed", case.model), ("fixed", fixed):
            if model.ByteSize() <= MAX_MODEL_BYTES and "expanded" not in case.name:
                (corpus / f"{case.name}_{name}").write_bytes(model.SerializeToString())


def iterate_fields(message):
    """Yield (message, field) for every field that is set in `message` or in a message nested in it."""
    for field, content in message.ListFields():
        if field.name not in ("producer_name", "ir_version", "output", "type") or field.message_type:
            yield message, field
        if field.message_type and (field.name != "output" or not message.name.startswith("test_")):
            for inner in content if field.is_repeated else [content]:
                yield from iterate_fields(inner)


def mutate_value(rng, old, names):
    if isinstance(old, int):
        return rng.choice([old + 1, old - 1, rng.choice(INTEGERS), rng.choice(INTEGERS)])
    if isinstance(old, float):
        return rng.choice(FLOATS)
    if isinstance(old, str):
        return rng.choice(names)
    offset = rng.randrange(len(old) // 8 + 1) * 8
    return (
        old[:offset] + rng.choice(INTEGERS).to_bytes(8, "little", signed=True)[: len(old) - offset] + old[offset + 8 :]
    )


def mutate_model(data, max_bytes, seed):
    """Return a mutation of `data`. It usually changes one field, since few byte mutations get past the parser."""
    rng = random.Random(seed)
    with contextlib.suppress(DecodeError, IndexError, ValueError, TypeError, AttributeError):
        model = onnx.ModelProto.FromString(data)
        message, field = rng.choice([*iterate_fields(model)] if rng.random() < 0.85 else [])
        names = ["", *(name for node in model.graph.node for name in (*node.input, *node.output))]
        if field.name == "op_type":
            names = [schema.name for schema in onnx.defs.get_all_schemas()]
        content = getattr(message, field.name)
        if not field.is_repeated and (field.message_type or rng.random() < 0.1):
            message.ClearField(field.name)
        elif not field.is_repeated:
            setattr(message, field.name, mutate_value(rng, content, names))
        elif field.message_type or rng.random() < 0.3:
            index = rng.randrange(len(content))
            content.pop(index) if rng.random() < 0.5 else content.append(content[index])
        else:
            index = rng.randrange(len(content))
            content[index] = mutate_value(rng, content[index], names)
        return model.SerializeToString()[:max_bytes]
    return atheris.Mutate(data, max_bytes)


def create_feeds(graph):
    """Return feeds of small values, some of them invalid indices, or None if an input is not a small tensor."""
    rng, feeds = np.random.default_rng(0), {}
    for spec in get_required_inputs(graph):
        shape = [size if isinstance(size, int) else 3 for size in spec.shape or ()]
        if spec.dtype is None or spec.container or np.prod([max(n, 1) for n in shape], dtype=float) > MAX_FEED_ELEMENTS:
            return None
        feeds[spec.name] = rng.integers(0, 4, shape).astype(str if spec.dtype.hasobject else spec.dtype)
    return feeds


def lower_graph(graph, feeds):
    check_supported(graph)
    lowering = Lowering.from_graph(graph, get_required_inputs(graph), tuple(spec.name for spec in graph.outputs))
    segment = lowering.lower_next_segment(dict(enumerate(feeds[spec.name] for spec in get_required_inputs(graph))))
    with segment.scope.activate():
        outputs = run_passes(list(segment.outputs.values()), create_kernel_passes(get_host_target()))
        fuse(dict(zip(segment.outputs, outputs, strict=True)))


def run_graph(graph, feeds):
    with kernelrt.load(graph, threads=1) as session, contextlib.suppress(TimeoutError):
        session.run(feeds, timeout=1)


def try_model(data, action, findings):
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        graph = KernelGraph.from_onnx(data)
        if (feeds := create_feeds(graph)) is not None:
            action(graph, feeds)
    except kernelrt.Error:
        pass
    except (Exception, CpuTimeout) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        kernelrt_frames = [frame for frame in frames if "/kernelrt/" in frame.filename]
        origin = next(
            (f for f in kernelrt_frames if "/operators/" in f.filename and f.name[0].isupper()),
            (kernelrt_frames or [None])[-1],
        )
        path = (
            findings / f"{type(error).__name__}-{origin and Path(origin.filename).stem}-{origin and origin.name}.onnx"
        )
        if not path.exists():
            path.write_bytes(data)
            print(f"finding {path}: {str(error)[:200]}", flush=True)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--run", action="store_true")
    options, flags = parser.parse_known_args()
    corpus, findings = options.directory / "corpus", options.directory / "findings"
    warnings.simplefilter("ignore")
    if not corpus.exists():
        write_seeds(corpus)
    findings.mkdir(exist_ok=True)
    os.environ |= {"KERNELRT_GUARD": "1", "KERNELRT_CACHE_DIR": str(options.directory / "cache")}
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    signal.signal(signal.SIGPROF, raise_cpu_timeout)
    settings = [f"-max_len={MAX_MODEL_BYTES}", f"-artifact_prefix={findings}/", "-rss_limit_mb=0", "-reload=0"]
    action = run_graph if options.run else lower_graph
    arguments = [sys.argv[0], *settings, *flags, str(corpus)]
    atheris.Setup(arguments, lambda data: try_model(data, action, findings), custom_mutator=mutate_model)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
