import numpy as np
import onnx
import pytest
import torch
from torch import nn

from kernelrt import SGD, AdamW, CrossEntropy, InputError, ModelError, Trainer
from tests.model_builders import run_onnxruntime
from tests.training import format1
from tests.training.networks import build_network, create_batch, export_network, get_exported_model


@pytest.fixture(scope="module")
def dropout_model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, (3, 2)), nn.Dropout(0.3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return export_network(net, create_batch("cnn", 0)["x"], training=torch.onnx.TrainingMode.TRAINING)


@pytest.mark.parametrize("name", ["state.npz", "état.ONNX"])
def test_load_checkpoint_resumes_bitwise(dropout_model, name, tmp_path):
    first, second = (Trainer(dropout_model, CrossEntropy(), AdamW(0.01), accumulate=2) for _ in range(2))
    first.lr = 0.03
    for index in range(3):
        first.step(create_batch("cnn", index))
    first.save_checkpoint(tmp_path / name)
    second.step(create_batch("cnn", 9))
    second.load_checkpoint(tmp_path / name)
    for index in range(3, 8):
        np.testing.assert_equal(second.step(create_batch("cnn", index)), first.step(create_batch("cnn", index)))
    np.testing.assert_equal(second.weights_to_host(), first.weights_to_host())
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_dropout_mask_differs_between_steps_and_is_off_in_evaluate(dropout_model):
    trainer = Trainer(dropout_model, CrossEntropy(), SGD(0))
    assert len({float(trainer.step(create_batch("cnn", 0))["loss"]) for _ in range(3)}) == 3
    assert len({float(trainer.evaluate(create_batch("cnn", 0))["loss"]) for _ in range(3)}) == 1


def test_onnx_checkpoint_runs_as_model(tmp_path):
    trainer, feeds = Trainer(get_exported_model("mlp"), CrossEntropy(), AdamW(0.1)), create_batch("mlp", 0)
    trainer.step(feeds)
    trainer.save_checkpoint(path := tmp_path / "state.onnx")
    (y,) = run_onnxruntime(onnx.load(path), {"x": feeds["x"]})
    np.testing.assert_allclose(y, trainer.evaluate(feeds)["y"], atol=1e-5)
    resumed = Trainer(path, CrossEntropy(), AdamW())
    resumed.load_checkpoint(path)
    np.testing.assert_equal([resumed.step(feeds), resumed.step(feeds)], [trainer.step(feeds), trainer.step(feeds)])
    resumed.save(path)
    assert {x.name for x in onnx.load(path).graph.initializer} == dict(build_network("mlp").named_parameters()).keys()


def test_load_checkpoint_rejects_mismatch_without_changing_state(tmp_path):
    other = Trainer(get_exported_model("mlp"), CrossEntropy(), SGD(0.5, momentum=0.9))
    other.step(create_batch("mlp", 0))
    other.save_checkpoint(tmp_path / "sgd.npz")
    other.save(tmp_path / "plain.onnx")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "sgd.npz").read_bytes()[:-100])
    np.savez(tmp_path / "later.npz", **dict(np.load(tmp_path / "sgd.npz")) | {"kernelrt.training/format": 3})
    trainer = Trainer(get_exported_model("mlp"), CrossEntropy(), AdamW())
    before = trainer.weights_to_host()
    expected_errors = {
        "sgd.npz": "lacks 'exp_avg/",
        "plain.onnx": "not a checkpoint",
        "cut.npz": "damaged",
        "later.npz": "format 3",
    }
    for name, pattern in expected_errors.items():
        with pytest.raises(ModelError, match=pattern):
            trainer.load_checkpoint(tmp_path / name)
    np.testing.assert_equal(trainer.weights_to_host(), before)
    with pytest.raises(InputError, match=r"\.onnx or \.npz"):
        trainer.save_checkpoint(tmp_path / "state.pt")


def test_failed_save_checkpoint_preserves_previous_file(tmp_path, monkeypatch):
    trainer = Trainer(get_exported_model("mlp"), CrossEntropy())
    trainer.save_checkpoint(path := tmp_path / "state.npz")
    contents = path.read_bytes()

    def raise_disk_full(file, **_):
        file.write(b"PK")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="no space"):
        trainer.save_checkpoint(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [contents]


@pytest.mark.parametrize("suffix", ["npz", "onnx"])
def test_format_1_resumes_mid_accumulation_with_more_parameters(suffix, tmp_path):
    initial = {name: torch.tensor(array) for name, array in format1.create_weights().items()}

    def compute_loss(indices, centres, first, mask, second):
        batches = [format1.create_batch(index) for index in indices]
        x, labels = (torch.tensor(np.concatenate([feeds[name] for feeds in batches])) for name in ("x", "labels"))
        return nn.functional.cross_entropy((x - centres) @ first * mask @ second, labels)

    # The run that wrote the checkpoint averaged its batches with equal weights.
    first, mask = (initial[name].clone().requires_grad_() for name in ("first.weight", "mask"))
    optimizer = torch.optim.SGD([first, mask], 0.1, momentum=0.9)
    for index in range(format1.STEP_COUNT):
        (compute_loss([index], initial["centres"], first, mask, first) / 2).backward()
        if index == 1:
            optimizer.step()
            optimizer.zero_grad()
    centres, second = (x.detach().clone().requires_grad_() for x in (initial["centres"], first))
    second.grad, mask.grad = first.grad.clone(), None
    optimizer.add_param_group({"params": [centres, second]})
    optimizer.state[second]["momentum_buffer"] = optimizer.state[first]["momentum_buffer"].clone()
    for indices, factor in ([3], 0.5), ([4, 5], 1):
        (compute_loss(indices, centres, first, initial["mask"], second) * factor).backward()
        optimizer.step()
        optimizer.zero_grad()

    upgraded, resumed = format1.create_trainer(), format1.create_trainer()
    for index in range(2):
        upgraded.step(format1.create_batch(index))
    upgraded.load_checkpoint(format1.DATA_DIRECTORY / f"format1.{suffix}")
    upgraded.save_checkpoint(path := tmp_path / f"format2.{suffix}")
    resumed.load_checkpoint(path)
    for index in range(format1.STEP_COUNT, 6):
        resumed.step(format1.create_batch(index))
    actual, expected = resumed.weights_to_host(), {"centres": centres, "first.weight": first, "second.weight": second}
    assert (actual.keys(), resumed.updates) == (expected.keys(), 3)
    for name, parameter in expected.items():
        np.testing.assert_allclose(actual[name], parameter.detach(), atol=1e-5, err_msg=name)


def test_format_1_of_another_optimizer_is_rejected():
    trainer = Trainer(format1.create_model(), CrossEntropy(), AdamW(), accumulate=2)
    with pytest.raises(ModelError, match="lacks 'exp_avg/"):
        trainer.load_checkpoint(format1.DATA_DIRECTORY / "format1.npz")
