import os

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    os.environ["KERNELRT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def guarded(monkeypatch):
    monkeypatch.setenv("KERNELRT_GUARD", "1")


@pytest.fixture
def rng():
    return np.random.default_rng(0)
