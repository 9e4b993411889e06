"""The fused layers of com.microsoft. Each is decomposed into primitives, which the fusion pass fuses again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelrt.dtypes import FLOAT32, INT32
from kernelrt.errors import UnsupportedError
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import Node
from kernelrt.graph.model.onnx_import import to_numpy_dtype
from kernelrt.graph.operators.activations import Gelu, Swish
from kernelrt.graph.operators.convolution import Conv
from kernelrt.graph.operators.microsoft_quantised import MICROSOFT
from kernelrt.graph.operators.normalisation import LayerNormalization, RMSNormalization
from kernelrt.graph.operators.reductions import Gemm
from kernelrt.graph.operators.registry import load_operators, onnx_op
from kernelrt.graph.quantisation import dequantise
from kernelrt.graph.shape_constraints import ShapeError

ACTIVATION_PARAMETERS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "Celu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _add_terms(x: Value, *terms: Value | None) -> Value:
    for term in terms:
        x = x if term is None else x + F.broadcast_to(term.astype(x.dtype), x.shape)
    return x


@onnx_op("Gelu", "BiasGelu", domain=MICROSOFT)
def BiasGelu(x: Value, bias: Value | None = None) -> Value:
    return Gelu(_add_terms(x, bias))


@onnx_op(domain=MICROSOFT)
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return Gelu(_add_terms(x, bias), approximate="tanh")


@onnx_op(domain=MICROSOFT)
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return Swish(x, alpha=alpha)


@onnx_op()
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    mean_square = (widen_tensor(x) * widen_tensor(x)).mean(range(x.normalise_axis(axis), x.ndim), keepdims=True)
    y = RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, (1 / F.sqrt(mean_square + epsilon)).astype(to_numpy_dtype(stash_type))


@onnx_op(domain=MICROSOFT)
def SkipLayerNormalization(
    x: Value, skip: Value, gain: Value, shift: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _add_terms(x, bias, skip)
    return *LayerNormalization(total, gain, shift, epsilon=epsilon), total


@onnx_op(domain=MICROSOFT)
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _add_terms(x, bias, skip)
    y, inverse_deviation = SimplifiedLayerNormalization(total, gain, epsilon=epsilon)
    return y, F.full(inverse_deviation.shape, 0, FLOAT32), inverse_deviation, total


def _sum_embeddings(
    ids: Value, segments: Value | None, positions: Value | None, look_up: Callable[[int, Value], Value]
) -> Value:
    """Sum the word, position and segment embeddings, which `look_up` reads from tables 0, 1 and 2."""
    position_ids = F.arange(ids.shape[1]) if positions is None else positions
    return _add_terms(look_up(0, ids), look_up(1, position_ids), None if segments is None else look_up(2, segments))


def _check_segments(segments: Value | None, segment_table: Value | None) -> None:
    if (segments is None) != (segment_table is None):
        raise ShapeError(
            "requires both segment_ids and segment_embedding or neither, got only "
            f"{'segment_embedding' if segments is None else 'segment_ids'}"
        )


def _compute_sequence_lengths(ids: Value, mask: Value | None) -> Value:
    return F.full(ids.shape[:1], 0, INT32) if mask is None else F.equal(mask, 1).astype(INT32).sum(1)


@onnx_op(domain=MICROSOFT)
def EmbedLayerNormalization(
    ids: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    _check_segments(segments, segment_table)
    tables = word_table, position_table, segment_table
    total = _sum_embeddings(ids, segments, positions, lambda table, rows: F.take(tables[table], rows, 0))
    return LayerNormalization(total, gain, shift, epsilon=epsilon)[0], _compute_sequence_lengths(ids, mask), total


@onnx_op(domain=MICROSOFT)
def QEmbedLayerNormalization(
    ids: Value, segments: Value | None, *inputs: Value, epsilon: float = 1e-12
) -> tuple[Value, Value]:
    """Apply EmbedLayerNormalization with quantised parameters.

    `inputs` holds five quantised tensors (three tables, the gain and the shift), the mask, five scales, and five zero
    points.
    """
    quantised, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    _check_segments(segments, quantised[2])
    total = _sum_embeddings(
        ids, segments, None, lambda n, rows: dequantise(F.take(quantised[n], rows, 0), scales[n], zeros[n])
    )
    gain, shift = map(dequantise, quantised[3:], scales[3:], zeros[3:], strict=True)
    return LayerNormalization(total, gain, shift, epsilon=epsilon)[0], _compute_sequence_lengths(ids, mask)


@onnx_op("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def transpose_operand(x: Value, is_transposed: int, is_batch_transposed: int) -> Value:
        x = F.move_axis(x, 0, -2) if is_batch_transposed else x
        return x.T if is_transposed and x.ndim > 1 else x

    return alpha * (transpose_operand(a, transA, transBatchA) @ transpose_operand(b, transB, transBatchB))


def _apply_activation(x: Value, name: str, parameters: Mapping[str, float], node: Node) -> Value:
    if name and name not in ACTIVATION_PARAMETERS:
        raise UnsupportedError(
            f"kernelrt does not support {node.op_type} with the activation {name} (node {node.name!r})"
        )
    if unused := [key for key in parameters if key not in ACTIVATION_PARAMETERS.get(name, ())]:
        raise ShapeError(f"has activation={name!r}, which does not take {', '.join(unused)}")
    return load_operators()["", name][0].function(x, **parameters) if name else x


@onnx_op(domain=MICROSOFT)
def FusedGemm(
    *inputs: Value,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    node: Node,
    **gemm_attributes: Any,
) -> Value:
    attributes = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {key: value for key, value in attributes.items() if value is not None}
    return _apply_activation(Gemm(*inputs, **gemm_attributes), activation, parameters, node)


@onnx_op(domain=MICROSOFT)
def FusedConv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    node: Node,
    **window: Any,
) -> Value:
    names = ACTIVATION_PARAMETERS.get(activation, ())
    parameters = {
        names[index] if index < len(names) else f"activation_params[{index}]": value
        for index, value in enumerate(activation_params)
    }
    return _apply_activation(_add_terms(Conv(x, w, bias, **window), residual), activation, parameters, node)
