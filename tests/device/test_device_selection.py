"""Listing and choosing devices, and the tensors that a session takes from them."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import kernelrt
from kernelrt.device.cpu import CpuRuntime
from kernelrt.device.npu.runtime import Npu910
from tests.model_builders import model, node, normal

NEGATE = model([node("Neg", "x", "y")], {"x": ("f4", ["n", "m"])}, "y")
SMALL_BYTES = 1 << 20


class SmallNpu(Npu910):
    def capacity(self):
        return SMALL_BYTES


@pytest.fixture(params=[CpuRuntime, SmallNpu])
def device(request):
    """A device that is private to the test, which may therefore release it."""
    return kernelrt.get_device(request.param(request.param.__name__))


def test_devices_lists_cpu_and_simulated_npus():
    listed = kernelrt.devices()
    assert (listed[0].name, listed[0].simulated) == ("cpu:0", False)
    for kind in ("npu-310", "npu-910"):
        assert [(each.number, each.simulated) for each in listed if each.kind == kind] == [(n, True) for n in range(8)]
    chosen = next(each for each in listed if each.name == "npu-310:2")
    assert kernelrt.get_device(chosen).memory_info()[1] == chosen.memory


def test_get_device_resolves_names_and_load_rejects_invalid_ones():
    get = kernelrt.get_device
    assert get("NPU") is get("npu-9") is get(("Npu-910", 0)) is get("npu:0")
    assert get("npu-3:7").name == "npu-310:7"
    assert not get("auto").simulated
    assert kernelrt.load(NEGATE, ("npu", 1)).placement[0].device == "npu-910:1"
    for name, message in [("tpu", "unknown"), ("npu-", "ambiguous"), ("npu:8", "absent"), ([], "empty")]:
        with pytest.raises(kernelrt.DeviceError, match=message):
            kernelrt.load(NEGATE, name)


def test_use_device_nests_and_is_thread_local():
    with kernelrt.use_device("npu:1") as npu:
        with contextlib.suppress(KeyError), kernelrt.use_device(["npu-310", "cpu"]):
            assert kernelrt.load(NEGATE).placement[0].device == "npu-310:0"
            raise KeyError
        assert kernelrt.get_device() is npu
        assert kernelrt.load(NEGATE).placement[0].device == "npu-910:1"
        assert kernelrt.load(NEGATE, "cpu").placement[0].device == "cpu:0"
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(kernelrt.get_device).result().name == "cpu:0"
    assert kernelrt.get_device().name == "cpu:0"


def test_device_tensor_feeds_several_sessions_and_outlives_them(rng, device):
    x = normal(rng, 3, 5)
    address = device.to_device(x)
    for target in (device, device, "cpu", "npu-310"):
        with kernelrt.load(NEGATE, target) as session:
            for feed in (x, address, address):
                np.testing.assert_array_equal(session.run({"x": feed})["y"], -x)
            np.testing.assert_array_equal(session.submit({"x": address}).result()["y"], -x)
            np.testing.assert_array_equal(session.run({"x": address}, out={"y": np.empty_like(x)})["y"], -x)
            with pytest.raises(kernelrt.InputError, match="should be float32"):
                session.submit({"x": device.to_device(np.zeros((3, 5)))})
    np.testing.assert_array_equal(address.to_host(), x)


def test_run_accepts_feed_in_chip_layout_or_with_pending_write(rng):
    npu, x = kernelrt.get_device("npu"), normal(rng, 17, 33)
    session = kernelrt.load(NEGATE, npu)
    np.testing.assert_array_equal(session.run({"x": npu.to_device(x, "FRACTAL_NZ")})["y"], -x)
    queued = npu.run_task(session.program, {"x": x}, npu.stream())["y"]
    np.testing.assert_array_equal(session.run({"x": queued})["y"], x)


def test_reset_invalidates_sessions_and_tensors(rng, device):
    x = normal(rng, 3, 5)
    session, address = kernelrt.load(NEGATE, device), device.to_device(x)
    before = session.run({"x": x})["y"]
    device.reset()
    free, total = device.memory_info()
    assert free == total
    with pytest.raises(kernelrt.DeviceError, match="released"):
        session.run({"x": x})
    session = kernelrt.load(NEGATE, device)
    with pytest.raises(kernelrt.DeviceError, match="released"):
        session.run({"x": address})
    np.testing.assert_array_equal(session.run({"x": x})["y"], before)


def test_host_feeds_use_npu_memory_and_pinned_feeds_count_once():
    npu = kernelrt.get_device(SmallNpu("small"))
    session, shape = kernelrt.load(NEGATE, npu), (100, 1000)  # two such tensors fit, and three do not
    idle_free_bytes = npu.memory_info()[0]
    results = [session.run({"x": np.ones(shape, "f4")})["y"] for _ in range(4)]
    assert idle_free_bytes - npu.memory_info()[0] < results[0].nbytes
    x, y = npu.pinned(shape, "f4"), npu.pinned(shape, "f4")
    x[...] = 2
    assert session.run({"x": x}, out={"y": y})["y"] is y
    assert (y == -2).all()
    with pytest.raises(kernelrt.OutOfMemoryError, match="tensor 'x'"):
        session.run({"x": np.array(x)}, out={"y": y})
    del y
    gc.collect()
    assert (session.submit({"x": x[1:]}).result()["y"] == -2).all()


@pytest.mark.parametrize("dtype", ["f4", "f2", "u1", "i1", "i2", "i8", "?", ml_dtypes.bfloat16])
def test_pinned_supports_numeric_dtypes(rng, device, dtype):
    x, y = device.pinned((3, 4), dtype), device.pinned((4, 3), dtype)
    x[...] = rng.integers(0, 100, x.shape)
    kernelrt.load(model([node("Transpose", "x", "y")], {"x": x}, "y"), [device, "cpu"]).run({"x": x}, out={"y": y})
    assert y.tobytes() == x.T.tobytes()


@pytest.mark.parametrize(("shape", "dtype"), [((2,), object), ((2,), "U3"), ((2,), ">f4"), ((-1, -2), "f4")])
def test_pinned_rejects_invalid_shape_or_dtype(device, shape, dtype):
    with pytest.raises(kernelrt.InputError):
        device.pinned(shape, dtype)
