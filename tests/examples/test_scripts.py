"""Each script in examples/ is run, and its output checked. Models are fetched from Hugging Face once."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from distributed import Client
from huggingface_hub import hf_hub_download
from sklearn import datasets

import kernelrt
from tests.docs.fixtures import build_small_network
from tests.isolated_install import run_python
from tests.model_builders import normal, run_onnxruntime

EXAMPLES = Path(__file__).parents[2] / "examples"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    """Python adds a script's directory to the path, but runpy does not."""
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def example_runner(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_every_example_has_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("*.py"))
    assert [path.name for path in EXAMPLES.glob("*.py") if f'"{path.name}"' not in tests] == []


def test_load_tokenizer_round_trips_text():
    tokenizer = runpy.run_path(str(EXAMPLES / "tokenizer_loader.py"))["load_tokenizer"]("Xenova/all-MiniLM-L6-v2")
    assert tokenizer.decode(tokenizer.encode("owls hunt after dark").ids) == "owls hunt after dark"


def test_semantic_search_ranks_related_sentence_first(example_runner):
    assert "Knead the dough" in example_runner("semantic_search.py", "How is bread made?").splitlines()[1]


def test_fp16_overflow_reports_node_and_keep_fp32_fixes_error(example_runner):
    saturated, error_message, repaired = example_runner("fp16_overflow.py").splitlines()
    before, after = (float(re.search(r"([\d.]+)%", line)[1]) for line in (saturated, repaired))
    assert "'Mul_0' overflows" in error_message
    assert before > 10 and after < 0.1


def test_classify_image_labels_sample_photo(example_runner):
    photo = Path(datasets.__file__).with_name("images") / "china.jpg"  # The photo shows the Summer Palace.
    percentage, label = example_runner("classify_image.py", photo).splitlines()[1].split()
    assert label == "palace" and float(percentage.rstrip("%")) > 90


def test_generate_text_answers_factual_question(example_runner):
    assert "Paris" in example_runner("generate_text.py", "What is the capital of France? Answer in one word.")


def test_generate_with_kv_cache_matches_transformers_without_cache():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = sizes | {"rms_norm_eps": 1e-5, "rope_theta": 1000.0, "tie_word_embeddings": True}
    net = LlamaForCausalLM(LlamaConfig(vocab_size=99, intermediate_size=48, initializer_range=0.5, **config))
    example = runpy.run_path(str(EXAMPLES / "generate_text.py"))
    session = kernelrt.load(example["build_llama"]({name: x.numpy() for name, x in net.state_dict().items()}, config))
    compiled_count, prompt = kernelrt.stats().kernels_compiled, [5, 17, 3]
    generated = list(example["generate"](session, prompt, stop=-1))
    assert generated == net(torch.tensor([prompt + generated[:-1]])).logits[0, 2:].argmax(-1).tolist()
    assert len(set(generated)) > 10 and kernelrt.stats().kernels_compiled == compiled_count


def synthesise_speech(phonemes, path):
    """Write speech for `phonemes` to `path`, using a Piper voice on onnxruntime without noise."""
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    ids = [config["phoneme_id_map"][symbol][0] for symbol in f"^_{'_'.join(phonemes)}_$"]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0, 1, 0], np.float32)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, onnxruntime.GraphOptimizationLevel(0)
    (samples,) = onnxruntime.InferenceSession(hf_hub_download(*VOICE), options).run(None, feeds)
    soundfile.write(path, samples.ravel(), config["audio"]["sample_rate"])


def test_transcribe_recovers_synthesised_sentence(example_runner, tmp_path):
    synthesise_speech("ðə wˈɛðɚ ɪz vˈɛɹi kˈoʊld ðɪs mˈɔːɹnɪŋ.", tmp_path / "speech.wav")
    assert (
        example_runner("transcribe.py", tmp_path / "speech.wav").lower().strip()
        == "the weather is very cold this morning."
    )


def test_dask_inference_matches_onnxruntime(rng, tmp_path):
    network, rows = build_small_network(rng), normal(rng, 1000, 4)
    onnx.save(network, tmp_path / "model.onnx")
    np.save(tmp_path / "rows.npy", rows)
    run_python(EXAMPLES / "dask_inference.py", "model.onnx", "rows.npy", "out.npy", directory=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), *run_onnxruntime(network, {"x": rows}), atol=1e-4)


def test_each_dask_worker_loads_the_model_once(rng, tmp_path, monkeypatch):
    """The workers are threads here, so that their loads can be counted. They still talk over sockets."""
    example, loads, load = runpy.run_path(str(EXAMPLES / "dask_inference.py")), [], kernelrt.Session.__init__
    monkeypatch.setattr(kernelrt.Session, "__init__", lambda *a, **k: loads.append(1) or load(*a, **k))
    network, rows = build_small_network(rng), normal(rng, 5000, 4)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, processes=False, local_directory=tmp_path, **loopback) as client:
        results = example["predict_all"](client, network, rows)
    np.testing.assert_allclose(results, *run_onnxruntime(network, {"x": rows}), atol=1e-4)
    assert len(loads) == 1 + 2  # The client loads once, and so does each worker.
