"""An atomic write changes a file's contents and nothing else."""

import os
import stat
import subprocess
import sys

from kernelrt.atomic_write import open_atomic_writer


def test_write_through_symlink_preserves_link_and_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with open_atomic_writer(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o600)


def test_write_to_fifo_reaches_reader(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with open_atomic_writer(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new"


def test_write_removes_temporary_file_of_killed_writer_only(tmp_path):
    script = (
        "import sys, kernelrt.atomic_write as module\n"
        "with module.open_atomic_writer(sys.argv[1]): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "killed"], **pipes) as killed,
        subprocess.Popen([sys.executable, "-c", script, tmp_path / "alive"], **pipes) as alive,
    ):
        for writer in killed, alive:
            writer.stdout.readline()
        killed.kill()
        killed.wait()
        with open_atomic_writer(tmp_path / "new"):
            pass
        alive.communicate(b"\n")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alive", "new"]
