"""Loads the tokenizer of a model on Hugging Face, for the examples that read or write text."""

from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def load_tokenizer(repository: str) -> Any:
    """Return an object with `encode`, `encode_batch`, `decode` and `token_to_id`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    # tokenizers 1.0 has those methods on a compiled tokenizer, but transformers still requires 0.23.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
