import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelrt
from kernelrt.torch.tensor_conversion import to_array, to_tensor


def test_graph_that_needs_gradients_falls_back_to_pytorch(graphs):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)
    with torch.enable_grad():
        expected = torch.autograd.grad(model(x).sum(), model[0].weight)
        actual = torch.autograd.grad(torch.compile(model, backend="kernelrt")(x).sum(), model[0].weight)
    assert_close(actual, expected)
    assert "gradients" in graphs[0].fallback


def test_random_operator_falls_back_to_pytorch(graphs, caplog):
    def add_noise(x):
        return x + torch.rand_like(x)

    actual = torch.compile(add_noise, backend="kernelrt")(torch.zeros(3))
    torch.manual_seed(0)
    assert_close(actual, add_noise(torch.zeros(3)))
    assert "rand_like" in graphs[0].fallback and str(graphs[0]) in caplog.text


def test_unsupported_graph_raises_when_fallback_is_disabled(strict_compiler):
    with pytest.raises(Exception, match="kernelrt lacks"):
        strict_compiler(lambda x: x * 1j)(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"thread": 2}, "no option 'thread'"), ({"device": "tpu"}, "tpu"), ({"threads": 0}, "threads")],
)
def test_compile_rejects_invalid_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="kernelrt", options=options)(torch.ones(2))


@pytest.mark.parametrize("freeze", [False, True])
def test_device_option_places_graph_on_npu(strict_compiler, graphs, freeze):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU()), torch.randn(3, 16)
    assert_close(strict_compiler(model, device="npu", threads=1, freeze=freeze)(x), model(x), atol=1e-2, rtol=0)
    assert all("npu" in part.device for part in graphs[0].sessions[0].placement)


def test_input_mutation_and_output_views_match_eager(strict_compiler):
    def function(x, y):
        x[1:].mul_(2)
        z = x + y
        return x[0], y.t()[1:], z, z[:, 1], z.sum(), x.shape[0] * 2, None

    arguments = torch.randn(3, 4), torch.randn(3, 4)
    runs = []
    for run in function, strict_compiler(function):
        x, y = map(torch.clone, arguments)
        results = run(x, y)
        for view in results[0], results[1], results[3]:
            view.add_(1)
        runs.append((x, y, results))
    assert_close(*runs, check_stride=True)


def test_strided_inputs_give_eager_values_and_strides(strict_compiler):
    def function(image, rows, repeated):
        return image.relu(), rows.t() + repeated

    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    arguments = image, torch.randn(9, 6)[1::2, 1:], torch.randn(4).expand(5, 4)
    assert_close(strict_compiler(function)(*arguments), function(*arguments), check_stride=True)


def test_to_array_and_to_tensor_share_memory():
    for tensor in torch.randn(4, 6)[1:, ::2], torch.randn(3).bfloat16(), torch.tensor(True):
        assert to_tensor(to_array(tensor)).data_ptr() == tensor.data_ptr()
        assert_close(to_tensor(to_array(tensor)), tensor)
    assert to_array(torch.empty(0, 3)).shape == np.empty((0, 3)).shape


def test_autocast_matches_eager(strict_compiler):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(3, 8)
    with torch.autocast("cpu"):
        assert_close(strict_compiler(model)(x), model(x), atol=2**-7, rtol=2**-7)  # bfloat16 has 8 bits


def test_out_of_range_index_raises_index_error(strict_compiler):
    model = nn.Sequential(nn.Embedding(5, 3))
    compiled = strict_compiler(model)
    for index in 5, -1:
        with pytest.raises(IndexError):
            compiled(torch.tensor([0, index]))
    assert_close(compiled(torch.tensor([4, 0])), model[0].weight[[4, 0]])


def test_symbolic_scalars_and_data_dependent_sizes_match_eager(strict_compiler):
    def function(x, count, factor):
        return x[x > 0] * factor, x[:count] / x.shape[0] ** 0.5

    compiled = strict_compiler(function, dynamic=True)
    for length, count, factor in (6, 2, 0.5), (9, 4, 1.5):
        x = torch.randn(length)
        assert_close(compiled(x, count, factor), function(x, count, factor))


def test_second_input_size_compiles_no_kernel(strict_compiler, graphs):
    compiled = strict_compiler(lambda x: x.view(x.shape[0], -1).softmax(1))
    compiled(torch.randn(2, 3, 3))
    before, x = kernelrt.stats().kernels_compiled, torch.randn(4, 5, 7)
    assert_close(compiled(x), x.flatten(1).softmax(1))
    assert (kernelrt.stats().kernels_compiled, len(graphs)) == (before, 1)


def test_batch_of_one_matches_eager_with_other_axes_of_size_one(strict_compiler):
    def function(x, y):
        joined = torch.cat([x, y]), torch.cat([torch.ones(1, 2), x], 1)
        return joined, x.squeeze(0).sum(0), x.t() @ x, x.view(1, 1, -1).repeat(2, 1, 1), x[0] + torch.arange(1), x + y

    arguments = torch.randn(1, 4), torch.randn(3, 4)
    assert_close(strict_compiler(function)(*arguments), function(*arguments))


def test_mutated_buffers_match_eager(strict_compiler):
    model = nn.Sequential(nn.BatchNorm1d(4)).train()
    expected, compiled = copy.deepcopy(model), strict_compiler(model)
    for x in torch.randn(3, 5, 4):
        assert_close(compiled(x), expected(x))
    assert_close(model.state_dict(), expected.state_dict())


def test_retracing_handles_graph_break_and_early_size_reads(graphs):
    def function(x):
        rows = x.size()[0]
        pooled = nn.functional.adaptive_avg_pool2d(x, 1) * 2
        torch._dynamo.graph_break()
        return pooled.view(rows, -1) + 1

    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert_close(torch.compile(function, backend="kernelrt")(x), function(x))
    assert [graph.fallback for graph in graphs] == [None, None]
