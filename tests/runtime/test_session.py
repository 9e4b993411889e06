import gc
import itertools
import multiprocessing
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import TensorSpec
from kernelrt.runtime import KernelRuntimeManager
from kernelrt.thread_pool import count_usable_cores
from tests.model_builders import assert_same, graph, ints, model, node, normal


class DenseModel:
    """A session of `layers` layers of y = tanh(y @ weights + offsets), starting from y = pixels."""

    def __init__(self, rng, width=8, layers=1, **settings):
        self.rng, self.width, self.layers, self.weights = rng, width, layers, normal(rng, width, width) / width**0.5
        names, nodes = ["pixels", *(f"h{i}" for i in range(1, layers)), "y"], []
        for a, b in itertools.pairwise(names):
            nodes += [
                node("MatMul", f"{a} w", f"{b}m"),
                node("Add", f"{b}m offsets", f"{b}a"),
                node("Tanh", f"{b}a", b),
            ]
        rows = ("f4", ["batch", width])
        self.session = kernelrt.load(
            model(nodes, {"pixels": rows, "offsets": rows}, "y", {"w": self.weights}), **settings
        )

    def create_feeds(self, rows=5, **replaced):
        return {"pixels": normal(self.rng, rows, self.width), "offsets": normal(self.rng, rows, self.width)} | replaced

    def compute_expected(self, pixels, offsets):
        for _ in range(self.layers):
            pixels = np.tanh(np.asarray(pixels, "f4") @ self.weights + offsets)
        return pixels

    def check_run(self, feeds):
        assert_same([self.session.run(feeds)["y"]], [self.compute_expected(**feeds)])


@pytest.fixture
def dense(rng):
    dense_model = DenseModel(rng)
    dense_model.check_run(dense_model.create_feeds())  # This first run makes the tests also exercise the cached launch.
    return dense_model


def test_session_reports_inputs_outputs_and_placement(dense):
    assert dense.session.inputs == [TensorSpec(name, np.dtype("f4"), ("batch", 8)) for name in ("pixels", "offsets")]
    assert dense.session.outputs == [TensorSpec("y", np.dtype("f4"), ("batch", 8))]
    assert [(each.device, each.nodes) for each in dense.session.placement] == [
        ("cpu:0", ("MatMul_ym", "Add_ya", "Tanh_y"))
    ]
    # The kernel depends on the vector width.
    assert re.search("(Panel|SmallN)MatMul add tanh", str(dense.session.program))


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), "f4", offset=1).reshape(x.shape),
        lambda x: x.astype(">f4"),
        np.ndarray.tolist,
        np.ma.asarray,
    ],
)
def test_run_accepts_feed_in_any_memory_layout(rng, dense, arrange):
    dense.check_run(dense.create_feeds(pixels=arrange(normal(rng, 5, 8))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixels": np.ones((5, 8))}, r"input 'pixels' should be float32\[batch, 8\], but is float64\[5, 8\]"),
        ({"pixels": np.ones((5, 9), "f4")}, r"'pixels' should be float32\[batch, 8\], but is float32\[5, 9\]"),
        ({"pixels": np.ones(8, "f4")}, r"'pixels' should be float32\[batch, 8\], but is float32\[8\]"),
        ({"pixels": None}, "'pixels' should be"),
        ({"pixles": 1}, "no input 'pixles'; its inputs are 'pixels', 'offsets'"),
        (
            {"offsets": np.ones((3, 8), "f4")},
            "input 'pixels' has 5 on axis 0, but input 'offsets' has 3 on axis 0; node 'Add_ya' needs them equal",
        ),
    ],
)
def test_run_names_invalid_feed_and_session_stays_usable(dense, change, message):
    with pytest.raises(kernelrt.InputError, match=message):
        dense.session.run(dense.create_feeds() | change)
    dense.check_run(dense.create_feeds())


def test_run_names_missing_feed(dense):
    with pytest.raises(kernelrt.InputError, match=r"missing input 'offsets' \(float32\[batch, 8\]\)"):
        dense.session.run({"pixels": dense.create_feeds()["pixels"]})


def test_load_lists_all_unsupported_operators():
    nodes = [node("Frobnicate", "x", "a"), node("Quibble", "a", "b"), node("Quibble", "b", "y")]
    with pytest.raises(kernelrt.UnsupportedError, match=r"Frobnicate.*Quibble.*and 1 more"):
        kernelrt.load(model(nodes, {"x": ("f4", [4])}, "y"))


def test_new_input_sizes_do_not_recompile(dense):
    compiled = kernelrt.stats().kernels_compiled
    for rows in [0, 1, 2, 300, 7, 7, 0]:
        dense.check_run(dense.create_feeds(rows))
    assert kernelrt.stats().kernels_compiled == compiled and len(dense.session.program.list_variants()) == 1


def test_violated_guard_compiles_variant_that_shares_weights(rng):
    dense = DenseModel(rng, 512)
    dense.check_run(dense.create_feeds())
    free_bytes = KernelRuntimeManager.instance().get("cpu").memory_info()[0]
    dense.check_run(dense.create_feeds(offsets=normal(rng, 1, 512)))
    dense.check_run(dense.create_feeds())
    assert len(dense.session.program.list_variants()) == 2
    assert free_bytes - KernelRuntimeManager.instance().get("cpu").memory_info()[0] < dense.weights.nbytes / 4


def test_data_dependent_size_ends_segment(rng):
    nodes = [node("Relu", "x", "r"), node("ReduceMax", "lengths", "longest"), node("Slice", "r zero longest", "s")]
    types = {"x": ("f4", ["n"]), "lengths": ("i8", [3])}
    session, x = kernelrt.load(model([*nodes, node("Neg", "s", "y")], types, "y", {"zero": ints(0)})), normal(rng, 50)
    for longest in 7, 40, 0, 99:
        assert_same([session.run({"x": x, "lengths": ints(0, longest, -1)})["y"]], [-np.maximum(x, 0)[:longest]])
    assert [[task.summary for task in each.tasks.tasks] for each in session.program.list_variants()] == [
        ["reduce-max"],
        ["max neg"],
    ]


def test_branch_on_size_compiles_variant_per_outcome(rng):
    branches = {
        f"{side}_branch": graph([node(kind, "x", "z")], {}, "z") for side, kind in [("then", "Neg"), ("else", "Abs")]
    }
    nodes = [node("Size", "x", "n"), node("Less", "n ten", "few"), node("If", "few", "y", **branches)]
    session = kernelrt.load(model(nodes, {"x": ("f4", ["n"])}, "y", {"ten": np.int64(10)}))
    for x in (normal(rng, n) for n in (3, 30, 9, 10)):
        assert_same([session.run({"x": x})["y"]], [-x if len(x) < 10 else abs(x)])
    assert len(session.program.list_variants()) == 2


def test_fetch_returns_intermediate_tensors(dense):
    feeds = dense.create_feeds()
    assert_same(list(dense.session.run(feeds, fetch=["ym"]).values()), [feeds["pixels"] @ dense.weights])
    with pytest.raises(kernelrt.InputError, match="no tensor 'absent'"):
        dense.session.run(feeds, fetch=["absent"])


def test_out_is_written_even_if_it_is_strided_or_also_a_feed(rng):
    dense = DenseModel(rng, 200, 2)
    feeds = dense.create_feeds()
    expected = dense.compute_expected(**feeds)
    for target in np.empty((5, 200), "f4"), np.empty((200, 5), "f4").T, feeds["offsets"]:
        assert dense.session.run(feeds, out={"y": target})["y"] is target
        assert_same([target], [expected])
    with pytest.raises(kernelrt.InputError, match=r"out\['y'\] should be float32\[5, 200\], but is float32\[4, 200\]"):
        dense.session.run(feeds, out={"y": np.empty((4, 200), "f4")})


@pytest.mark.parametrize("length", [4, 100_000])
def test_run_outputs_alias_no_session_memory(rng, length):
    x, k = normal(rng, length), normal(rng, length)
    session = kernelrt.load(
        model([node("Add", "x k", "y"), node("Identity", "y", "twin")], {"x": x}, "y twin x k", {"k": k})
    )
    first = session.run({"x": x})
    for _ in range(2):
        for array in session.run({"x": x.copy()}).values():
            array[...] = 99
    assert_same(list(session.run({"x": x}).values()), [x + k, x + k, x, k])
    session.close()
    assert_same(list(first.values()), [x + k, x + k, x, k])


def test_close_frees_device_memory(rng):
    gc.collect()  # Otherwise garbage from earlier tests could be freed during this one.
    runtime = KernelRuntimeManager.instance().get("cpu")
    with DenseModel(rng, 512).session as session:
        free_bytes = runtime.memory_info()[0]
    assert runtime.memory_info()[0] - free_bytes >= 512 * 512 * 4
    with pytest.raises(kernelrt.DeviceError, match="closed"):
        session.run({})


def test_concurrent_runs_return_correct_results(rng):
    dense = DenseModel(rng, 128, 3, threads=2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(dense.check_run, [dense.create_feeds(1 + i % 97) for i in range(300)]))


def test_submit_copies_feeds(dense):
    feeds = dense.create_feeds()
    expected, future = dense.compute_expected(**feeds), dense.session.submit(feeds)
    feeds["pixels"][...] = 0
    assert_same([future.result()["y"]], [expected])


def test_run_raises_timeout_error_and_session_stays_usable(rng):
    dense = DenseModel(rng, 512, 600, threads=1)
    with pytest.raises(TimeoutError):
        dense.session.run(dense.create_feeds(2000), timeout=0.01)
    assert dense.session.run(dense.create_feeds(1))["y"].shape == (1, 512)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_session_runs_after_fork_and_after_pickling(rng):
    dense = DenseModel(rng, 256, 2, threads=2)
    dense.check_run(feeds := dense.create_feeds(256))
    child = multiprocessing.get_context("fork").Process(target=dense.check_run, args=[feeds])
    child.start()
    child.join()
    assert child.exitcode == 0
    dense.session = pickle.loads(pickle.dumps(dense.session))
    dense.check_run(feeds)


def test_count_usable_cores_applies_cgroup_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert count_usable_cores(tmp_path) == count_usable_cores(tmp_path / "absent")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert count_usable_cores(tmp_path) == 1
