"""The directory layout that race.py reads: DIR/NAME/model.onnx, and one DIR/NAME/CASE.npz of feeds for each case."""

import argparse
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

Feeds = dict[str, np.ndarray]
Cases = dict[str, Feeds]
# A builder writes a model to the path, and returns its cases.
Builder = Callable[[Path, np.random.Generator], Cases]


def sample_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def build_from_command_line(builders: Mapping[str, Builder], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(builders)}")
    args = parser.parse_args()
    if unknown := set(args.names) - set(builders):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    for name in args.names or builders:
        directory = args.root / name
        if any(directory.glob("*.npz")):  # The feeds are written last, so this model is complete.
            continue
        directory.mkdir(parents=True, exist_ok=True)
        # The seed comes from the name, so that a model does not depend on which others are built with it.
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        for case, feeds in builders[name](directory / "model.onnx", rng).items():
            np.savez(directory / f"{case}.npz", **feeds)
        print("built", name, flush=True)
