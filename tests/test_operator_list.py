import onnx
import pytest

from kernelrt.graph.operators.registry import NEWEST_OPSETS
from tools import list_operators


@pytest.mark.skipif(onnx.defs.onnx_opset_version() != NEWEST_OPSETS[""], reason="the page is made with another onnx")
def test_operators_page_matches_registry():
    assert list_operators.PAGE_PATH.read_text(encoding="utf-8") == list_operators.format_page(), (
        "run tools/list_operators.py"
    )
