import pytest
import torch

import kernelrt.torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def graphs():
    with kernelrt.torch.record() as captured:
        yield captured


@pytest.fixture
def strict_compiler():
    """A function like torch.compile, with which a fallback to PyTorch is an error."""

    def compile_strictly(function, dynamic=None, **options):
        options["fallback"] = False
        return torch.compile(function, backend="kernelrt", fullgraph=True, dynamic=dynamic, options=options)

    return compile_strictly
