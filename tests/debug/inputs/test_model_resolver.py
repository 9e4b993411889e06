import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

import kernelrt
from kernelrt.debug import make_inputs, model_path
from tests.model_builders import model, node, normal, run_onnxruntime


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local directory that mocks the repository owner/repo at revision v1."""

    def download(repository, file, repo_type, revision):
        assert (repository, repo_type, revision) == ("owner/repo", "model", "v1")
        (tmp_path / "cache" / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / "hub" / file, tmp_path / "cache" / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    (tmp_path / "hub" / "onnx").mkdir(parents=True)
    return tmp_path / "hub"


def test_model_path_downloads_external_data(hub, rng):
    x, w, b = normal(rng, 3, 64)
    nodes = [node("Constant", "", "b", value=onnx.numpy_helper.from_array(b, "b")), node("Sum", "x w b", "y")]
    external_data_options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(
        model(nodes, {"x": x}, "y", {"w": w}), hub / "onnx/m.onnx", save_as_external_data=True, **external_data_options
    )
    path = model_path("hf://owner/repo@v1/onnx/m.onnx")
    assert sorted(file.name for file in path.parent.iterdir()) == ["b", "m.onnx", "w"]
    np.testing.assert_allclose(kernelrt.load(path).run({"x": x})["y"], x + w + b, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "cause"), [("absent.onnx", "cannot fetch absent.onnx"), ("../m.onnx", "must have the form")]
)
def test_model_path_rejects_missing_or_escaping_file(hub, file, cause):
    with pytest.raises(kernelrt.ModelError, match=cause):
        model_path(f"hf://owner/repo@v1/{file}")


def test_generated_inputs_are_valid_for_minilm():
    path = model_path("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    feeds = make_inputs(path, dims={"seq": 24})
    assert feeds["attention_mask"].all() and feeds["input_ids"].max() > 1000 and feeds["token_type_ids"].max() == 1
    assert np.isfinite(run_onnxruntime(onnx.load(path), feeds)[0]).all()
