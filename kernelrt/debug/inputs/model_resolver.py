"""Resolves a model path or hf:// URL to a local file."""

import os
import posixpath
from pathlib import Path

from kernelrt.debug.inputs.model_files import find_external_locations
from kernelrt.errors import ModelError
from kernelrt.graph.model.onnx_file import OpenFile, parse_file


def model_path(model: str | os.PathLike[str]) -> Path:
    """Return the local path of `model`, which is a path or "hf://owner/repo[@revision]/file".

    A file on the Hugging Face Hub is downloaded together with its external data. Raises ModelError if the URL is
    malformed, huggingface_hub is not installed, or the download fails.
    """
    if not (isinstance(model, str) and model.startswith("hf://")):
        return Path(model)
    try:
        import huggingface_hub
    except ImportError:
        raise ModelError("a model at hf:// needs huggingface_hub: pip install 'kernelrt[hub]'") from None
    try:
        uri = huggingface_hub.parse_hf_uri(model)
    except ValueError as error:
        raise ModelError(f"model URL must have the form hf://owner/repo/file.onnx, got {model}: {error}") from None
    if not _is_inside_directory(uri.path_in_repo):
        raise ModelError(f"model URL must have the form hf://owner/repo/file.onnx, got {model}")

    def download_file(file: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(uri.id, file, repo_type=uri.type, revision=uri.revision))
        except Exception as error:  # The client raises its own errors, and those of its HTTP library.
            reason = " ".join(str(error).split())
            raise ModelError(f"cannot fetch {file} of {uri.id} from the Hugging Face Hub: {reason}") from error

    path = download_file(uri.path_in_repo)
    for location in dict.fromkeys(find_external_locations(parse_file(OpenFile(path))[0])):
        if _is_inside_directory(location):  # Loading rejects any other location.
            download_file(posixpath.normpath(posixpath.join(posixpath.dirname(uri.path_in_repo), location)))
    return path


def _is_inside_directory(location: str) -> bool:
    return posixpath.normpath(location).split("/")[0] not in ("", ".", "..")
