import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    ints,
    model,
    node,
    run_kernelrt,
    to_symbolic_types,
)

WORDS = np.array([["a", "bé", ""], ["dd", "a", "f"]], object)
SENTENCES = np.array(["The cat, the hat; a bat", "", "naïve x yy  zzz", "?\n"], object)
CONSTANTS = {"flat": ints(-1), "one": ints(1), "three": ints(3), "a": np.array("a", object), "big": ints(2, 1, 1)}


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Reshape", "x flat", "y")],
        [node("Transpose", "x", "t"), node("Flatten", "t", "y", axis=0)],
        [node("Slice", "x one three one", "y")],
        [node("Concat", "x x", "y", axis=1)],
        [node("Gather", "x i", "y", axis=1)],
        [node("Expand", "x big", "y")],
        [node("Equal", "x a", "same"), node("Cast", "same", "y", to=TensorProto.FLOAT)],
        [node("Less", "i one", "c"), node("Where", "c x a", "y")],
        [node("Shape", "x", "y")],
        [node("Shape", "x", "shape"), node("Expand", "a shape", "y")],
        [
            node("SplitToSequence", "x", "s"),
            node("SequenceErase", "s", "t"),
            node("ConcatFromSequence", "t", "y", axis=1),
        ],
    ],
    ids=lambda nodes: "-".join(n.op_type for n in nodes),
)
def test_tensor_operators_take_strings(nodes):
    feeds = {"x": WORDS, "i": ints(2, 0, -1)}
    for inputs in feeds, to_symbolic_types(feeds):
        assert_agrees_with_onnxruntime(model(nodes, inputs, "y", CONSTANTS), feeds)


def test_arithmetic_before_string_gather_runs_on_device():
    nodes, feeds = [node("Neg", "i", "j"), node("Gather", "names j", "y")], {"i": ints(0, -1)}
    session = kernelrt.load(model(nodes, feeds, "y", {"names": WORDS[0]}))
    assert session.run(feeds)["y"].tolist() == ["a", "bé"]
    assert [(p.device, p.nodes[0]) for p in session.placement] == [("cpu:0", "Neg_j"), ("host", "Gather_y")]
    with pytest.raises(kernelrt.InputError, match=r"Gather_y.*index outside"):
        session.run({"i": ints(0, 9)})


def test_cast_to_string_round_trips():
    def cast_round_trip(x):
        nodes = [node("Cast", "x", "text", to=TensorProto.STRING), node("CastLike", "text x", "y")]
        text, y = run_kernelrt(model(nodes, {"x": x}, "text y"), {"x": x})
        assert_same([y], [x], rtol=0, atol=0)
        return text.tolist()

    floats = np.array([0.1, -2, np.nan, -np.inf, 1e-7], np.float32)
    assert cast_round_trip(floats) == ["0.1", "-2", "NaN", "-INF", "0.0000001"]
    assert cast_round_trip(ints(2**63 - 1, -5)) == [str(2**63 - 1), "-5"]
    assert cast_round_trip(np.array([True, False])) == ["1", "0"]
    with pytest.raises(kernelrt.InputError, match="Cast_y"):
        run_kernelrt(model([node("Cast", "x", "y", to=TensorProto.FLOAT)], {"x": WORDS}, "y"), {"x": WORDS})


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "settings",
    [
        {"tokenexp": r"\b\w\w+\b", "mincharnum": 1},
        {"tokenexp": "[[:alpha:]]*", "mincharnum": 3},
        {"separators": [" ", "(,|;)"], "mincharnum": 2},
        {"separators": [""], "mincharnum": 1},
        {"tokenexp": r"\p{L}+", "mincharnum": 1},
        {"tokenexp": "a|at|at,", "mincharnum": 1},
        {"tokenexp": "he|e cat", "mincharnum": 3},
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": ["a|at"], "mincharnum": 1},
        {"separators": [r"\b"], "mincharnum": 1},
        {"tokenexp": "nowhere", "mincharnum": 1},
    ],
)
def test_tokenizer_matches_onnxruntime(mark, settings):
    tokenizer = node("Tokenizer", "x", "y", domain="com.microsoft", mark=mark, pad_value="#", **settings)
    for x in SENTENCES, SENTENCES.reshape(2, 2):
        assert_agrees_with_onnxruntime(model([tokenizer], {"x": x}, "y", domains={"com.microsoft": 1}), {"x": x})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("min_length", "max_length", "skips"), [(1, 3, 0), (2, 2, 2), (1, 2, 1)])
def test_tfidf_vectorizer_on_strings_matches_onnxruntime(mode, min_length, max_length, skips, rng):
    settings = {"min_gram_length": min_length, "max_gram_length": max_length, "max_skip_count": skips, "mode": mode}
    settings |= {"pool_strings": [*"ac", *"abba", *"abc"], "ngram_counts": [0, 2, 6], "ngram_indexes": range(5)}
    feeds = {"x": rng.choice([*"abc"], (4, 30)).astype(object)}
    vectoriser = node("TfIdfVectorizer", "x", "y", weights=[0.5, 2.0, 3.0, 4.0, 5.0], **settings)
    assert_agrees_with_onnxruntime(model([vectoriser], feeds, "y"), feeds)


def test_load_without_host_fallback_rejects_host_operator_in_later_segment():
    nodes = [node("Reshape", "x shape", "t"), node("StringConcat", "t t", "y")]
    with pytest.raises(kernelrt.UnsupportedError, match="only the host can run StringConcat"):
        kernelrt.load(model(nodes, {"x": WORDS, "shape": ints(6)}, "y"), host_fallback=False)


@pytest.mark.parametrize("pattern", [r"\p{Greek}+", r"\w+", r"(?i)\pL\PL*", r"[[:^alpha:]]+", r"\Qa.b\E", "a$\n?"])
def test_regex_full_match_uses_re2_syntax(pattern):
    feeds = {"x": np.array(["αβγ", "abc", "é12", "a.b", "a\n", ""], object)}
    assert_agrees_with_onnxruntime(model([node("RegexFullMatch", "x", "y", pattern=pattern)], feeds, "y"), feeds)


def test_nested_repetition_does_not_backtrack():
    feeds = {"x": np.array(["a" * 100], object)}
    assert not run_kernelrt(model([node("RegexFullMatch", "x", "y", pattern="(a+)+b")], feeds, "y"), feeds)[0].any()


def test_pattern_outside_re2_syntax_is_rejected():
    with pytest.raises(kernelrt.ModelError, match="invalid RE2 regular expression"):
        kernelrt.load(model([node("RegexFullMatch", "x", "y", pattern=r"(a)\1")], {"x": WORDS}, "y"))


@pytest.mark.parametrize("attributes", [{}, {"seed": -3, "positive": 0}])
@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8", "f4", "f8", "O"])
def test_murmur_hash_matches_onnxruntime(rng, dtype, attributes):
    feeds = {"x": np.append(WORDS, SENTENCES) if dtype == "O" else np.frombuffer(rng.bytes(240), dtype).reshape(2, -1)}
    nodes = [node("MurmurHash3", "x", "y", domain="com.microsoft", **attributes)]
    assert_agrees_with_onnxruntime(model(nodes, to_symbolic_types(feeds), "y", domains={"com.microsoft": 1}), feeds)
