"""Feeds from other libraries, device tensors exported to them, and asyncio."""

import array
import asyncio

import numpy as np
import pytest
import torch

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.runtime.feed_validation import validate_feeds
from tests.model_builders import assert_same, model, node, normal

NEGATE = model([node("Neg", "x", "y")], {"x": ("f4", ["n"])}, "y")


class DlpackWrapper:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class ArrayInterfaceWrapper:
    def __init__(self, x):
        self.x, self.__array_interface__ = x, x.__array_interface__


@pytest.fixture(scope="module")
def session():
    return kernelrt.load(NEGATE)


@pytest.mark.parametrize("wrap", [DlpackWrapper, ArrayInterfaceWrapper, memoryview, torch.from_numpy])
def test_external_feed_is_read_without_copy(rng, session, wrap):
    x = normal(rng, 10)
    assert np.shares_memory(validate_feeds(session.graph, {"x": wrap(x)})["x"], x)
    for part in x, x, x[::3], x[:0]:
        assert_same([session.run({"x": wrap(part)})["y"], session.submit({"x": wrap(part)}).result()["y"]], [-part] * 2)
    assert_same([kernelrt.get_device("cpu").to_device(wrap(x)).to_host()], [x])


def test_run_accepts_standard_library_array(session):
    assert session.run({"x": array.array("f", [1, 2])})["y"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (torch.ones(2, dtype=torch.float64), "is float64"),
        (torch.ones(2, requires_grad=True), "detach"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(2).to_sparse(), "strided"),
        (torch.ones(2, device="meta"), "meta"),
    ],
)
def test_run_rejects_unconvertible_torch_tensor(session, feed, message):
    with pytest.raises(kernelrt.InputError, match=f"'x'.*{message}"):
        session.run({"x": feed})


@pytest.mark.parametrize("feed", [[300], [-1], [1 << 63], [1 << 70], [0.5]])
def test_run_rejects_list_not_representable_in_input_dtype(feed):
    with pytest.raises(kernelrt.InputError, match="uint8"):
        kernelrt.load(model([node("Identity", "x", "y")], {"x": ("u1", [1])}, "y")).run({"x": feed})


@pytest.mark.parametrize("feed", [np.array(["é"], "T"), np.array(["é".encode()]), ["é"]])
def test_run_accepts_every_string_array_type(feed):
    (y,) = kernelrt.load(model([node("Identity", "x", "y")], {"x": (object, [1])}, "y")).run({"x": feed}).values()
    assert (y.dtype, y.tolist()) == (object, ["é"])


def test_cpu_address_export_waits_and_shares_memory(rng):
    cpu, x = kernelrt.get_device("cpu"), normal(rng, 1 << 20)
    cpu.load_task(program := cpu.gen_task(KernelGraph.from_onnx(NEGATE)))
    address = cpu.run_task(program, {"x": torch.from_numpy(x)})["y"]
    tensor = torch.from_dlpack(address)
    assert np.array_equal(tensor, -x)
    tensor[0] = 7
    assert address.to_host()[0] == np.asarray(address)[0] == np.from_dlpack(address)[0] == 7
    assert not np.shares_memory(np.array(address), np.asarray(address))
    del address
    cpu.run_task(program, {"x": -x})["y"].to_host()
    assert np.array_equal(tensor[1:], -x[1:]), "the tensor must keep its block out of the pool"


def test_npu_address_is_exported_only_by_copy(rng):
    address = kernelrt.get_device("npu").to_device(x := normal(rng, 2, 3, 4, 5), layout="NC1HWC0")
    assert_same([np.asarray(address), np.from_dlpack(address, device="cpu")], [x, x])
    with pytest.raises(BufferError, match="to_host"):
        torch.from_dlpack(address)


def test_submit_future_can_be_awaited(rng, session):
    gather_session = kernelrt.load(model([node("Gather", "x at", "y")], {"x": ("f4", [2]), "at": ("i8", [1])}, "y"))
    xs = [normal(rng, size) for size in range(20)]

    async def run_all():
        with pytest.raises(kernelrt.InputError, match="index"):
            await asyncio.wrap_future(gather_session.submit({"x": [1, 2], "at": [2]}))
        return await asyncio.gather(*(asyncio.wrap_future(session.submit({"x": x})) for x in xs))

    assert_same([outputs["y"] for outputs in asyncio.run(run_all())], [-x for x in xs])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_low_precision_floats_round_trip_through_dlpack(dtype):
    tensor = torch.arange(4).to(getattr(torch, dtype))
    address = kernelrt.get_device("cpu").to_device(tensor)
    assert address.to_host().dtype.name == dtype
    assert torch.from_dlpack(address).float().tolist() == [0, 1, 2, 3]
