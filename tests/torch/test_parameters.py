import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import dlpack

from kernelrt.torch import graph_runner


def create_network():
    return nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12)).eval()


def train_one_step(model):
    with torch.enable_grad():
        model(torch.randn(3, 12)).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


REPLACEMENTS = [
    lambda model: setattr(model[0].weight, "data", torch.randn(12, 12)),
    lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(12, 12))),
    lambda model: setattr(model[1], "running_mean", torch.randn(12)),
    lambda model: setattr(model[0].weight, "data", model[0].weight.data.t()),
    lambda model: nn.utils.vector_to_parameters(torch.randn(180), model.parameters()),
    lambda model: model.load_state_dict(create_network().state_dict(), assign=True),
    lambda model: torch.utils.swap_tensors(model[1].running_var, torch.rand(12) + 1),
    lambda model: torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.randn(12, 12))),
    lambda model: setattr(model[0].weight, "data", torch.randn(12, 25)[:, 1::2]),
]
IN_PLACE_WRITES = [
    lambda model: model[0].weight.mul_(2),
    lambda model: model[0].weight.data[3, 4].add_(1),
    lambda model: model.load_state_dict(create_network().state_dict()),
    lambda model: model[0].weight.detach().numpy().fill(0.5),
    lambda model: (model.train()(torch.randn(5, 12)), model.eval()),
    train_one_step,
    lambda model: nn.init.orthogonal_(model[0].weight),
]


@pytest.mark.parametrize(
    ("freeze", "changes"), [(False, IN_PLACE_WRITES + REPLACEMENTS + IN_PLACE_WRITES), (True, REPLACEMENTS)]
)
def test_changed_weights_are_used_by_the_next_call(strict_compiler, freeze, changes):
    model, x = create_network(), torch.randn(4, 12)
    compiled = strict_compiler(model, freeze=freeze)
    for change in changes:
        before = compiled(x)
        change(model)
        assert not torch.allclose(model(x), before)
        assert_close(compiled(x), model(x))


def test_writes_through_aliases_are_used_by_the_next_call(strict_compiler):
    model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))), torch.randn(3, 4)
    model[3].bias.data = torch.from_numpy(numpy_bias := np.ones(4, np.float32))
    aliases = [
        model[0].weight.data,
        model[0].bias.detach()[1:],
        model.state_dict()["1.weight"],
        model[1].bias.data.numpy()[1:],
        dlpack.from_dlpack(dlpack.to_dlpack(model[2].weight)),
        np.from_dlpack(model[2].bias.detach()),
        torch.from_dlpack(model[3].weight.data.t()),
        numpy_bias,
    ]
    compiled = strict_compiler(model)
    for alias in aliases:
        before = compiled(x)
        alias[1] += 1
        assert not torch.allclose(model(x), before)
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_buffer_can_be_resized(strict_compiler, freeze):
    model = nn.Module()
    model.table = nn.Buffer(torch.arange(8.0))
    compiled = strict_compiler(lambda x: x + model.table.sum(), freeze=freeze)
    for length in 8, 8, 4, 4096, 16:
        torch.arange(float(length), out=model.table.resize_(length))
        assert compiled(torch.zeros(())) == length * (length - 1) / 2


def test_channels_last_weight_is_fed_without_a_copy(strict_compiler, graphs, monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)).to(memory_format=torch.channels_last), torch.randn(2, 3, 5, 5)
    compiled = strict_compiler(model)
    assert_close(compiled(x), model(x))
    (session,), feeds = graphs[0].sessions, {}
    run = session.run
    monkeypatch.setattr(session, "run", lambda arrays: feeds.update(arrays) or run(arrays))
    compiled(x)
    assert all(array.flags.c_contiguous for array in feeds.values())
    assert {array.ctypes.data for array in feeds.values()} == {t.data_ptr() for t in (x, *model.parameters())}


def test_repeated_call_converts_only_its_inputs(strict_compiler, monkeypatch):
    compiled, x, converted = strict_compiler(create_network()), torch.randn(4, 12), []
    compiled(x)
    to_array = graph_runner.to_array
    monkeypatch.setattr(graph_runner, "to_array", lambda tensor: converted.append(tensor) or to_array(tensor))
    compiled(x)
    assert len(converted) == 1


def test_instances_share_one_session_by_default(strict_compiler, graphs):
    models, x = [create_network(), create_network()], torch.randn(4, 12)
    call = strict_compiler(lambda model, x: model(x))
    for model in models * 2:
        assert_close(call(model, x), model(x))
    assert len(graphs[0].sessions) == 1


@pytest.mark.parametrize("affine", [False, True])
def test_frozen_instance_has_its_own_session_until_it_is_deleted(strict_compiler, graphs, affine):
    models, x = [nn.BatchNorm1d(12, affine=affine).eval() for _ in range(2)], torch.randn(4, 12)
    models[1].running_mean.normal_()
    call = strict_compiler(lambda model, x: model(x), freeze=True)
    for index in 0, 1, 0, 1:
        assert_close(call(models[index], x), models[index](x))
    sessions = graphs[0].sessions
    call(models[0], x)
    assert len(sessions) == 2 and graphs[0].sessions == sessions
    assert all(len(session.inputs) == 1 for session in sessions)
    models.pop()
    gc.collect()
    assert graphs[0].sessions == sessions[:1]


def test_frozen_instances_in_one_storage_have_their_own_weights(strict_compiler):
    models, x = [nn.Linear(4, 4, bias=False) for _ in range(2)], torch.randn(3, 4)
    models[0].weight.data, models[1].weight.data = torch.randn(2, 4, 4)
    call = strict_compiler(lambda model, x: model(x), freeze=True)
    for model in models:
        assert_close(call(model, x), model(x))


def test_frozen_weights_are_packed_again_after_reset(strict_compiler, graphs):
    model, x = create_network(), torch.randn(4, 12)
    compiled, expected = strict_compiler(model, freeze=True), model(x)
    compiled(x)
    model[0].weight.mul_(2)
    assert_close(compiled(x), expected)
    torch.compiler.reset()
    assert_close(compiled(x), model(x))


def test_buffers_that_the_graph_writes_are_not_frozen(strict_compiler):
    model = create_network().train()
    expected, compiled = copy.deepcopy(model), strict_compiler(model, freeze=True)
    for x in torch.randn(3, 5, 12):
        assert_close(compiled(x), expected(x))
    assert_close(model.state_dict(), expected.state_dict())
