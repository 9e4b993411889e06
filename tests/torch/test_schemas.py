"""Default arguments and out-of-range scalars, against eager PyTorch."""

import inspect
import re

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from kernelrt.torch.aten.registry import TRANSLATIONS, find_translation
from kernelrt.torch.aten.schemas import bind_arguments
from kernelrt.torch.translation import PLACEMENT_KEYWORDS


def test_omitted_arguments_get_the_schema_defaults(strict_compiler):
    def function(x):
        return F.hardtanh(x, 0, 1), F.hardtanh(x, -1, 2), F.hardtanh(x), torch.ops.aten.hardtanh(x, max_val=3)

    x = torch.tensor([-5.0, -0.5, 0.5, 5.0])
    assert_close(strict_compiler(function)(x), function(x))


def test_translations_accept_every_argument_of_their_schemas():
    packets = [key for key in TRANSLATIONS if isinstance(key, torch._ops.OpOverloadPacket)]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads() if name != "dtype"]
    for overload in overloads + [key for key in TRANSLATIONS if isinstance(key, torch._ops.OpOverload)]:
        # The overloads without a kernel are TorchScript's, and those named "dtype" are for CUDA.
        if torch._C._dispatch_has_kernel(overload.name()) and not overload._schema.is_mutable:
            arguments, keywords = bind_arguments(overload, (), {})
            keywords = dict.fromkeys(keywords.keys() - PLACEMENT_KEYWORDS)
            inspect.signature(find_translation(overload)).bind(None, *arguments, **keywords)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_out_of_range_bounds_match_eager(strict_compiler, dtype, dynamic):
    def function(x, lower, upper):
        clamped = x.clamp(lower, upper), x.clamp_min(lower), x.clamp_max(upper), F.hardtanh(x, 2, upper)
        return clamped, x < upper, x >= lower, x + upper

    limits, compiled = torch.iinfo(dtype), strict_compiler(function, dynamic=dynamic)
    x = torch.tensor([limits.min, 1, 44, 100, limits.max], dtype=dtype)
    for bounds in (3, 50), (limits.min - 7, limits.max + 45):
        assert_close(compiled(x, *bounds), function(x, *bounds))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_out_of_range_bound_from_a_tensor_clamps_nothing(strict_compiler):
    x = torch.tensor([0, 100, 255], dtype=torch.uint8)
    assert_close(strict_compiler(lambda x, upper: x.clamp(max=upper.item()))(x, torch.tensor(300)), x)


@pytest.mark.parametrize(
    ("function", "dtype", "scalar"),
    [
        (lambda x, scalar: x.masked_fill(x > 1, scalar), torch.uint8, 300),
        (lambda x, scalar: x.masked_fill(x > 1, scalar), torch.float16, -1e9),
        (lambda x, scalar: x.clamp(max=scalar), torch.float16, 1e6),
        (lambda x, scalar: F.threshold(x, scalar, 0), torch.int8, 200),
        (lambda x, scalar: F.pad(x, (1, 0), value=scalar), torch.uint8, -1),
        (lambda x, scalar: torch.full_like(x, scalar), torch.int32, 2**32),
        (lambda x, scalar: x.add(x, alpha=scalar), torch.float32, 1e40),
        (lambda x, scalar: x**scalar, torch.int8, -1),
    ],
)
def test_scalar_that_eager_rejects_raises_the_same_error(function, dtype, scalar):
    x, compiled = torch.arange(4).to(dtype), torch.compile(function, backend="kernelrt")
    assert_close(compiled(x, type(scalar)(2)), function(x, 2))
    with pytest.raises(RuntimeError) as expected:
        function(x, scalar)
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        compiled(x, scalar)


def test_float16_remainder_rounds_its_scalar(strict_compiler):
    def function(x):
        return x % 0.1, x.fmod(0.1), x // 0.1, torch.remainder(1e6, x)

    x = torch.tensor([1, -44, 100], dtype=torch.float16)
    assert_close(strict_compiler(function)(x), function(x), equal_nan=True)
