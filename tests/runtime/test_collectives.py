"""Collectives, in jobs of one, two and three ranks. collective_job.py contains each rank's checks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph

JOB = Path(__file__).with_name("collective_job.py")
TIMEOUT_SECONDS = 180


def launch_job(
    rank_count,
    *arguments,
):
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [*([mpiexec, "-n", str(rank_count)] if rank_count > 1 else []), sys.executable, *map(str, arguments)]
    # At this timeout the launcher terminates its ranks, which killing the launcher might not do.
    environment = os.environ | {"MPIEXEC_TIMEOUT": str(TIMEOUT_SECONDS + 10)}
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, env=environment)


def build_single_node_graph(op_type, dtype="float32", **attributes):
    graph = KernelGraph()
    graph.output("y", graph.op(op_type, graph.input("x", dtype, (1,)), **attributes))
    return graph


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    job_directory = tmp_path_factory.mktemp("collectives")
    build_single_node_graph("AllGather", "int64").save(job_directory / "gather.onnx")
    return job_directory


@pytest.mark.parametrize("rank_count", [1, 2, 3])
def test_collectives_match_numpy_on_every_rank(rank_count, job_directory):
    result = launch_job(rank_count, JOB, "check", job_directory)
    assert result.returncode == 0, result.stderr
    assert len(list(job_directory.glob(f"rank * of {rank_count}"))) == rank_count


@pytest.mark.parametrize(
    ("mode", "device", "message"),
    [("raise", "cpu", "injected failure"), ("exit", "npu", "node 'AllReduce_0' failed: rank 1 has left the job")],
)
def test_rank_stopping_between_collectives_fails_job(mode, device, message):
    result = launch_job(2, JOB, "fail", mode, device)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are found through /proc")
def test_rank_exiting_before_join_fails_job():
    script = "import os\nif os.environ['PMI_RANK'] == '0':\n import kernelrt.distributed as d; d.rank()"
    result = launch_job(2, "-c", script)
    assert result.returncode != 0
    assert "another rank ended before it joined" in result.stderr


def test_load_rejects_multiple_ranks_without_mpi4py(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(kernelrt.DeviceError, match=r"needs mpi4py.*kernelrt\[mpi\]"):
        kernelrt.load(build_single_node_graph("AllReduce"))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (build_single_node_graph("AllReduce", reduction="mean"), "none of sum, prod, max, min"),
        (build_single_node_graph("AllReduce", "bool"), "only integers and real numbers"),
        (build_single_node_graph("Broadcast", root=1), "ranks are 0 to 0"),
        (build_single_node_graph("AllGather", axis=1), "no axis 1"),
    ],
)
def test_load_rejects_malformed_collective(graph, message):
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(graph)


def test_unused_collective_of_constant_is_not_eliminated():
    graph = build_single_node_graph("Neg")
    graph.op("AllReduce", np.float32([1, 2]))
    session = kernelrt.load(graph)
    assert "AllReduce(" in str(session.program)
    assert {name: y.tolist() for name, y in session.run({"x": np.float32([3])}).items()} == {"y": [-3]}
