"""Time a training step against eager PyTorch, by race.py's method, after building the models in DIR.

Both sides do the same arithmetic: dropout is off and batch norms use their stored statistics. The error is that of the
second step's loss, so it covers one update. The exit status is 1 when a case is under its target speed-up, or
its peak memory is not below PyTorch's.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import report
from engines import Load, Run
from model_directory import Feeds, sample_normal
from race import benchmark_case

REFERENCE = "pytorch"


@attrs.frozen
class Job:
    create_feeds: Callable[[np.random.Generator], Feeds]
    """Returns the model's inputs, followed by the labels or the target."""
    optimizer: str
    lr: float
    target_speedup: float


def create_minilm_feeds(rng: np.random.Generator) -> Feeds:
    from torch_export import sample_sentences

    return sample_sentences(rng, 16, 32) | {"target": sample_normal(rng, 16, 32, 384)}


JOBS = {
    "mlp/b64": Job(
        lambda rng: {"input": sample_normal(rng, 64, 32), "target": sample_normal(rng, 64, 8)}, "SGD", 0.1, 4
    ),
    "minilm/b16s32": Job(create_minilm_feeds, "AdamW", 2e-5, 1.3),
    "resnet18/b8": Job(
        lambda rng: {"pixel_values": sample_normal(rng, 8, 3, 224, 224), "labels": rng.integers(0, 1000, 8)},
        "SGD",
        1e-3,
        1.2,
    ),
}


def build_case(case: Path, job: Job) -> None:
    import torch
    import transformers
    import zoo
    from torch_export import FirstOutput, export_module

    torch.manual_seed(0)
    feeds = job.create_feeds(np.random.default_rng(0))
    inputs = dict(list(feeds.items())[:-1])
    minilm = functools.partial(transformers.AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2")
    net = {"mlp": zoo.create_mlp, "minilm": minilm, "resnet18": zoo.create_resnet18}[case.parent.name]()
    case.parent.mkdir(parents=True, exist_ok=True)
    torch.save(net, case.with_name("model.pt"))
    axes = {name: {0: "batch", 1: "seq"} if x.dtype == np.int64 else {0: "batch"} for name, x in inputs.items()}
    # The older exporter can leave batch norms unfolded, as they are in PyTorch.
    export_module(case.with_name("model.onnx"), FirstOutput(net, *inputs), inputs, axes, torchscript=True, folded=False)
    np.savez(case, **feeds)


def repeat_first_call(step: Run) -> Run:
    """Wrap `step` so that its first call runs two steps and returns the second loss, which reflects one update."""
    steps = [lambda feeds: (step(feeds), step(feeds))[1]]
    return lambda feeds: (steps.pop() if steps else step)(feeds)


def import_kernelrt(optimizer: str, lr: float, is_classifier: bool) -> Load:
    import kernelrt.training

    def load(path: str, threads: int) -> Run:
        loss = kernelrt.CrossEntropy() if is_classifier else kernelrt.MeanSquaredError()
        trainer = kernelrt.Trainer(path, loss, getattr(kernelrt, optimizer)(lr), threads=threads)
        return repeat_first_call(lambda feeds: [trainer.step(feeds)["loss"]])

    return load


def import_pytorch(optimizer: str, lr: float, is_classifier: bool) -> Load:
    import torch

    def load(path: str, threads: int) -> Run:
        torch.set_num_threads(threads)
        net = torch.load(Path(path).with_suffix(".pt"), weights_only=False).eval()
        torch_optimizer = getattr(torch.optim, optimizer)(net.parameters(), lr)
        criterion = torch.nn.CrossEntropyLoss() if is_classifier else torch.nn.MSELoss()

        def step(feeds: Feeds) -> list[Any]:
            *inputs, target = map(torch.from_numpy, feeds.values())
            torch_optimizer.zero_grad()
            output = net(*inputs)
            loss = criterion(output if isinstance(output, torch.Tensor) else output[0], target)
            loss.backward()
            torch_optimizer.step()
            return [loss.detach().numpy()]

        return repeat_first_call(step)

    return load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME/CASE", help=f"default: all of {', '.join(JOBS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args, results, missed = parser.parse_args(), [], []
    for name in args.names or JOBS:
        case, job = args.root / f"{name}.npz", JOBS[name]
        if not case.exists():
            build_case(case, job)
        settings = job.optimizer, job.lr, "labels" in np.load(case)
        importers = {report.KERNELRT: import_kernelrt, REFERENCE: import_pytorch}
        engines = {engine: functools.partial(importer, *settings) for engine, importer in importers.items()}
        results.append(result := benchmark_case(case, engines, args.threads, args.rounds, REFERENCE))
        print(report.format_text(result), flush=True)
        peaks = [timing.peak_megabytes for timing in result.timings.values()]
        missed += [name] * (result.speedup < job.target_speedup or peaks[0] >= peaks[-1])
    print(f"{len(missed)} of {len(results)} short", *missed)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
