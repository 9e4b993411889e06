"""Ask SmolLM2 a question: `python examples/generate_text.py [QUESTION]`.

One compiled program reads the prompt and then generates each token, while its key/value cache grows.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizer_loader import load_tokenizer

import kernelrt
from kernelrt.graph import KernelGraph, Tensor

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 200


def build_llama(weights: dict[str, np.ndarray], config: dict) -> KernelGraph:
    """Return a graph from new tokens and the key/value cache to the likeliest next token and the extended cache."""
    graph = KernelGraph(opsets={"": 23})  # This is the first opset that has Attention.
    op, heads, kv_heads = graph.op, config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config["hidden_size"] // heads

    def get_weight(name: str) -> np.ndarray:
        return weights[f"model.{name}.weight"].astype(np.float32)

    def normalise(x: Tensor, name: str) -> Tensor:
        return op("RMSNormalization", x, get_weight(name), epsilon=config["rms_norm_eps"])

    embedding = graph.constant(get_weight("embed_tokens"))
    x = op("Gather", embedding, graph.input("tokens", "int64", (1, "new")))
    angles = graph.input("positions", "float32", (1, "new", 1)) * config["rope_theta"] ** -np.arange(
        0, 1, 2 / head_size
    )
    rotation = op("Cos", angles), op("Sin", angles)
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        h = normalise(x, f"{layer}.input_layernorm")
        q, k, v = (h @ get_weight(f"{layer}.self_attn.{name}_proj").T for name in "qkv")
        q = op("RotaryEmbedding", q, *rotation, num_heads=heads)
        k = op("RotaryEmbedding", k, *rotation, num_heads=kv_heads)
        past = [graph.input(f"{layer}.{name}", "float32", (1, kv_heads, "past", head_size)) for name in "kv"]
        h, *cache = op(
            "Attention", q, k, v, None, *past, outputs=3, is_causal=1, q_num_heads=heads, kv_num_heads=kv_heads
        )
        for old, new in zip(past, cache, strict=True):
            graph.output(f"next.{old.name}", new)
        x += h @ get_weight(f"{layer}.self_attn.o_proj").T
        h = normalise(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ get_weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x += (gate * op("Sigmoid", gate) * up) @ get_weight(f"{layer}.mlp.down_proj").T
    logits = normalise(op("Gather", x, -1, axis=1), "norm") @ embedding.transpose()
    graph.output("next.tokens", op("ArgMax", logits, axis=1))
    return graph


def generate(session: kernelrt.Session, prompt: list[int], stop: int) -> Iterator[int]:
    feeds = {"tokens": np.array([prompt]), "positions": np.arange(len(prompt), dtype=np.float32).reshape(1, -1, 1)}
    for spec in session.inputs[2:]:
        feeds[spec.name] = np.zeros([0 if size == "past" else size for size in spec.shape], np.float32)
    for _ in range(MAX_TOKENS):
        next_feeds = {name.removeprefix("next."): array for name, array in session.run(feeds).items()}
        feeds = next_feeds | {"positions": feeds["positions"][:, -1:] + 1}
        if (token := feeds["tokens"].item()) == stop:
            return
        yield token


def main(question: str) -> None:
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    tokenizer = load_tokenizer(REPOSITORY)
    session = kernelrt.load(build_llama(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), config))
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    pending = []
    for token in generate(session, prompt, config["eos_token_id"]):
        pending.append(token)
        # A token may hold only part of a character, which decodes as U+FFFD until the rest follows.
        if not (text := tokenizer.decode(pending)).endswith("\ufffd"):
            print(text, end="", flush=True)
            pending.clear()
    print()


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "Why is the sky blue?")
