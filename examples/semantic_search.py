"""Rank sentences against a query with MiniLM: `python examples/semantic_search.py [QUERY]`."""

import sys
import time
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizer_loader import load_tokenizer

import kernelrt

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

SENTENCES = [
    "Knead the dough and let it rise overnight.",
    "A profiler shows where a program spends its time.",
    "The train to the coast leaves at seven.",
    "Caching results avoids computing them twice.",
    "Owls hunt mostly after dark.",
]


def embed(session: kernelrt.Session, tokenizer: Any, texts: list[str]) -> np.ndarray:
    """Return a unit vector for each of `texts`: the normalised mean of its token embeddings."""
    rows = [np.compress(encoding.attention_mask, encoding.ids) for encoding in tokenizer.encode_batch(texts)]
    length = max(map(len, rows))
    ids = np.array([np.pad(row, (0, length - len(row))) for row in rows], np.int64)
    mask = np.array([np.arange(length) < len(row) for row in rows], np.int64)
    outputs = session.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    query = " ".join(sys.argv[1:]) or "How can I make my code run faster?"
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = load_tokenizer(REPOSITORY)

    start = time.perf_counter()
    with kernelrt.load(model) as session:
        loaded = time.perf_counter()
        query_vector, *vectors = embed(session, tokenizer, [query, *SENTENCES])
        finished = time.perf_counter()

    print(query)
    for score, sentence in sorted(zip(np.dot(vectors, query_vector), SENTENCES, strict=True), reverse=True):
        print(f"{score:7.2f}  {sentence}")
    print(f"Loaded in {loaded - start:.2f} s; embedded {len(vectors) + 1} texts in {1e3 * (finished - loaded):.1f} ms.")


if __name__ == "__main__":
    main()
