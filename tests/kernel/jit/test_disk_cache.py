import multiprocessing
import os
import resource
import signal
import subprocess
import sys

from kernelrt import disk_cache
from tests.robustness.processes import run_in_fork
from tests.robustness.test_process_lifecycle import check_scale_kernel

PROGRAM = """
import numpy, kernelrt
graph = kernelrt.graph.KernelGraph()
graph.output("y", graph.input("x", "f4", ("n",)) * 3)
assert kernelrt.load(graph).run({"x": numpy.ones(5, "f4")})["y"].sum() == 15
print(kernelrt.stats().kernels_compiled, kernelrt.stats().cache_hits)
"""


def run_in_new_process(directory, **settings):
    environment = os.environ | {"KERNELRT_CACHE_DIR": str(directory), **settings}
    return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)


def test_second_process_loads_kernel_from_cache(tmp_path):
    assert [run_in_new_process(tmp_path).stdout for _ in range(2)] == ["1 0\n", "1 1\n"]


def test_size_text_is_independent_of_hash_seed():
    program = """
from kernelrt.graph.sizes import Expr, Symbol, maximum
a, b = Expr.from_atom(Symbol(0)), Expr.from_atom(Symbol(1))
print(sum(maximum(a // n, b) for n in range(2, 9)))
"""
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert (
        len({subprocess.check_output([sys.executable, "-c", program], env=environment) for environment in environments})
        == 1
    )


def test_highest_debug_level_prints_ir_and_assembly(tmp_path):
    titles = [
        line for line in run_in_new_process(tmp_path, KERNELRT_DEBUG="4").stderr.splitlines() if line[:3] == "== "
    ]
    assert titles[0] == "== graph as lowered"
    assert titles[-3:] == ["== LLVM IR of Loops", "== assembly of Loops", "== timings"]


def test_read_entry_misses_on_renamed_or_truncated_file(tmp_path):
    disk_cache.write_entry(tmp_path, "one", b"code")
    assert disk_cache.read_entry(tmp_path, "one") == b"code"
    (tmp_path / "one").rename(tmp_path / "two")
    assert disk_cache.read_entry(tmp_path, "two") is None
    disk_cache.write_entry(tmp_path, "one", b"code")
    os.truncate(tmp_path / "one", 34)
    assert disk_cache.read_entry(tmp_path, "one") is None


def test_read_entry_misses_in_world_writable_directory(tmp_path):
    disk_cache.write_entry(tmp_path, "one", b"code")
    tmp_path.chmod(0o777)
    assert disk_cache.read_entry(tmp_path, "one") is None


def test_model_runs_with_unwritable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    assert run_in_new_process(tmp_path / "file" / "cache").stdout == "1 0\n"


def test_cache_opens_and_writes_nothing_in_world_writable_directory(tmp_path):
    os.mkfifo(tmp_path / "planted")
    tmp_path.chmod(0o777)
    disk_cache.write_entry(tmp_path, "one", b"code")
    assert run_in_fork(disk_cache.read_entry, tmp_path, "planted") == 0 and not (tmp_path / "one").exists()


def test_failed_cache_write_is_ignored_and_leaves_no_file(tmp_path, monkeypatch):
    def compile_with_file_size_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        check_scale_kernel(-17.5)

    monkeypatch.setenv("KERNELRT_CACHE_DIR", str(tmp_path))
    assert run_in_fork(compile_with_file_size_limit) == 0 and not list((tmp_path / "kernels").iterdir())


def test_read_entry_returns_complete_entry_during_concurrent_writes(tmp_path):
    def rewrite_and_read(code):
        for _ in range(50):
            disk_cache.write_entry(tmp_path, "one", code)
            assert disk_cache.read_entry(tmp_path, "one") in object_codes

    object_codes = [bytes([n]) * 20_000 * n for n in range(1, 5)]
    writers = [
        multiprocessing.get_context("fork").Process(target=rewrite_and_read, args=[code]) for code in object_codes
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 4 and list(tmp_path.iterdir()) == [tmp_path / "one"]


def test_write_entry_bounds_cache_size_and_evicts_only_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_KERNEL_CACHE_BYTES", 20_000)
    monkeypatch.setattr(disk_cache, "EVICTION_INTERVAL_BYTES", 3000)
    (tmp_path / "notes.txt").write_text("mine")
    for index in range(100):
        disk_cache.write_entry(tmp_path, f"{index:064x}", bytes(1000))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 24_000
    assert disk_cache.read_entry(tmp_path, f"{99:064x}") and (tmp_path / "notes.txt").exists()
