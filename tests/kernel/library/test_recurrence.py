import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import kernelrt
from tests.model_builders import (
    assert_same,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 5


def build_recurrent_layer(rng, operator, units, optional="", dtype="f4", **attributes):
    """Return a model with symbolic sequence length and batch size, and a function that creates its feeds."""
    directions, columns = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * units
    shapes = {"w": (columns, FEATURES), "r": (columns, units), "b": (2 * columns,), "p": (3 * units,)}
    weights = {name: (normal(rng, directions, *shape) / units**0.5).astype(dtype) for name, shape in shapes.items()}
    state = (dtype, [directions, "n", units])
    types = {"x": (dtype, ["t", "n", FEATURES]), "lengths": ("i4", ["n"]), "h": state, "c": state}
    slots = ["b", "lengths", "h", "c", "p"][: 5 if operator == "LSTM" else 3]
    names = ["x", "w", "r", *(name if name in optional.split() else "_" for name in slots)]
    outputs = "y last_h last_c" if operator == "LSTM" else "y last_h"
    types, weights = ({name: item for name, item in table.items() if name in names} for table in (types, weights))

    def make_feeds(time, batch):
        x, h, c = (normal(rng, *s, dtype=dtype) for s in [(time, batch, FEATURES), *[(directions, batch, units)] * 2])
        lengths = rng.permutation([time, *rng.integers(0, time + 1, batch)][:batch]).astype("i4")
        return {name: array for name, array in {"x": x, "lengths": lengths, "h": h, "c": c}.items() if name in types}

    nodes = [node(operator, " ".join(names), outputs, hidden_size=units, **attributes)]
    return model(nodes, types, outputs, weights), make_feeds


@pytest.mark.parametrize(
    ("operator", "units", "optional", "attributes"),
    [
        ("RNN", 1, "", {}),
        ("RNN", 70, "b lengths h", {"direction": "bidirectional", "activations": ["Relu", "Tanh"]}),
        ("GRU", 19, "b lengths h", {"direction": "reverse"}),
        ("GRU", 32, "b h", {"direction": "bidirectional", "linear_before_reset": 1, "clip": 0.7}),
        ("GRU", 7, "lengths", {"activations": ["HardSigmoid", "Softsign"]}),
        ("LSTM", 64, "b", {}),
        ("LSTM", 21, "b lengths h c p", {"direction": "bidirectional", "clip": 0.5}),
        ("LSTM", 4, "b c", {"input_forget": 1}),
        (
            "LSTM",
            9,
            "b h",
            {
                "direction": "bidirectional",
                "activations": ["Sigmoid", "LeakyRelu", "ScaledTanh", "HardSigmoid", "Elu", "Affine"],
                "activation_alpha": [0.1, 0.9, 0.3, 0.8, 0.5],
                "activation_beta": [1.2, 0.4, 0.1],
            },
        ),
    ],
)
def test_recurrent_layers_match_onnxruntime_at_many_sizes(rng, operator, units, optional, attributes):
    proto, make_feeds = build_recurrent_layer(rng, operator, units, optional, **attributes)
    session = kernelrt.load(proto)
    for time, batch in (1, 1), (6, 1), (5, 3), (4, 14), (3, 61):
        feeds = make_feeds(time, batch)
        expected = run_onnxruntime(proto, feeds)
        assert_same(list(session.run(feeds).values()), expected)
        assert_same(run_numpy_reference(proto, feeds), expected)
    assert len(list(session.program.list_variants())) == 1


@pytest.mark.parametrize(
    ("operator", "units", "optional", "attributes", "threads"),
    [
        ("LSTM", 128, "b h c", {}, 2),
        ("LSTM", 171, "b lengths h c p", {"direction": "bidirectional"}, 7),
        ("GRU", 203, "b lengths h", {"direction": "reverse"}, 2),
        ("GRU", 200, "b h", {"linear_before_reset": 1}, 3),
        ("RNN", 260, "h", {}, 4),
    ],
)
def test_partitioned_layer_is_bitwise_equal_to_single_threaded(rng, operator, units, optional, attributes, threads):
    proto, make_feeds = build_recurrent_layer(rng, operator, units, optional, **attributes)
    single_threaded, multithreaded = kernelrt.load(proto, threads=1), kernelrt.load(proto, threads=threads)
    for time, batch in (1, 1), (40, 1), (9, 3), (4, 14), (3, 61):
        feeds = make_feeds(time, batch)
        outputs = list(multithreaded.run(feeds).values())
        assert_same(outputs, run_onnxruntime(proto, feeds))
        assert_same(outputs, list(single_threaded.run(feeds).values()), rtol=0, atol=0)
    assert [y.shape[-2] for y in multithreaded.run(make_feeds(4, 0)).values()] == [0] * len(outputs)
    feeds = make_feeds(0, 2)
    assert_same(list(multithreaded.run(feeds).values()), list(single_threaded.run(feeds).values()), rtol=0, atol=0)


def test_lstm_compiles_to_one_matmul_and_one_recurrence_task(rng):
    proto, _ = build_recurrent_layer(rng, "LSTM", 32, "b", direction="bidirectional")
    assert list_task_summaries(kernelrt.load(proto))[:2] == ["PanelMatMul add", "PanelRecurrence"]


def test_lstm_returns_initial_state_for_zero_steps_and_empty_for_zero_batch(rng):
    proto, make_feeds = build_recurrent_layer(rng, "LSTM", 6, "h c")
    feeds = make_feeds(0, 3)
    assert_same(run_kernelrt(proto, feeds), [np.zeros((0, 1, 3, 6), "f4"), feeds["h"], feeds["c"]])
    assert [y.shape for y in run_kernelrt(proto, make_feeds(4, 0))] == [(4, 1, 0, 6), (1, 0, 6), (1, 0, 6)]


def test_gru_result_is_bitwise_independent_of_batch_size(rng):
    proto, make_feeds = build_recurrent_layer(rng, "GRU", 40, "b")
    x, session = make_feeds(7, 9)["x"], kernelrt.load(proto)
    np.testing.assert_array_equal(session.run({"x": x})["y"][:, :, 4:5], session.run({"x": x[:, 4:5]})["y"])


@pytest.mark.parametrize(
    ("units", "per_channel", "weight_type", "direction"),
    [(23, False, QuantType.QUInt8, "bidirectional"), (250, True, QuantType.QInt8, "forward")],
)
def test_dynamically_quantised_lstm_matches_onnxruntime(rng, tmp_path, units, per_channel, weight_type, direction):
    proto, make_feeds = build_recurrent_layer(rng, "LSTM", units, "b lengths h c", direction=direction)
    # With weights of 7 bits, ONNX Runtime's sums are exact on every processor.
    quantize_dynamic(proto, tmp_path / "q.onnx", per_channel=per_channel, weight_type=weight_type, reduce_range=True)
    quantised = onnx.load(tmp_path / "q.onnx")
    assert [graph_node.op_type for graph_node in quantised.graph.node] == ["DynamicQuantizeLSTM"]
    session = kernelrt.load(quantised, threads=2)
    for time, batch, tolerance in (1, 1, 1e-5), (6, 1, 2e-3), (5, 3, 0.05), (2, 30, 0.05):
        feeds = make_feeds(time, batch)
        outputs = list(session.run(feeds).values())
        assert_same(outputs, run_onnxruntime(quantised, feeds), atol=tolerance)
        assert_same(outputs, run_numpy_reference(quantised, feeds), atol=min(tolerance, 2e-3))


def test_float64_lstm_matches_reference(rng):
    proto, make_feeds = build_recurrent_layer(
        rng, "LSTM", 11, "b lengths h c p", "f8", activations=["Sigmoid", "Softplus", "Tanh"]
    )
    feeds = make_feeds(5, 4)
    assert_same(run_kernelrt(proto, feeds), run_numpy_reference(proto, feeds), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize(("length", "units"), [(-1, 3), (4, 3), (4, 256)])
def test_gru_rejects_out_of_range_sequence_length(rng, length, units):
    proto, make_feeds = build_recurrent_layer(rng, "GRU", units, "lengths")
    with pytest.raises(kernelrt.InputError, match="GRU_y"):
        run_kernelrt(proto, make_feeds(3, 2) | {"lengths": np.array([1, length], "i4")})


def test_rnn_rejects_unknown_activation(rng):
    proto, make_feeds = build_recurrent_layer(rng, "RNN", 3, activations=["Swish"])
    with pytest.raises(kernelrt.ModelError, match="activations among"):
        run_kernelrt(proto, make_feeds(1, 1))
