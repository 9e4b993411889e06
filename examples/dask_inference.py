"""Run a model over a large array on a Dask cluster: `python examples/dask_inference.py MODEL IN.npy OUT.npy [ADDRESS]`.

Without the address of a scheduler, it starts two workers on this machine. Workers need kernelrt, but not the model's
file: a session pickles with its weights, and compiles itself for the processor where it is unpickled.
"""

import sys
from pathlib import Path

import numpy as np
from distributed import Client, Worker, WorkerPlugin, get_worker

import kernelrt

BATCH = 256


class Model(WorkerPlugin):
    """Loads one session on each worker, including workers that join later. A worker's threads share it."""

    name = "model"

    def __init__(self, session: kernelrt.Session) -> None:
        self.session = session

    def teardown(self, worker: Worker) -> None:
        self.session.close()


def predict(batch: np.ndarray) -> np.ndarray:
    """Run the worker's model with `batch` as its only input, and return the first output."""
    session = get_worker().plugins[Model.name].session
    return session.run({session.inputs[0].name: batch})[session.outputs[0].name]


def predict_all(client: Client, model: str, rows: np.ndarray) -> np.ndarray:
    with kernelrt.load(model, threads=1) as session:  # Dask already runs a task on each core.
        client.register_plugin(Model(session))
    batches = np.split(rows, range(BATCH, len(rows), BATCH))
    return np.concatenate(client.gather(client.map(predict, batches, pure=False)))


def main(model: str, source: str, destination: str, address: str | None = None) -> None:
    if Path(destination).exists():
        sys.exit(f"{destination} already exists")
    with (
        Client(address) if address else Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client
    ):
        results = predict_all(client, model, np.load(source, mmap_mode="r"))
    with Path(destination).open("xb") as file:
        np.save(file, results)
    print(f"Wrote {results.dtype}{list(results.shape)} to {destination}.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (4, 5) else sys.exit(__doc__)
