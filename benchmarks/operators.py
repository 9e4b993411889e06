"""Build a sweep of single operators, each with a small and a large case, to find those that are slow alone."""

from functools import partial
from pathlib import Path

import attrs
import numpy as np
import onnx
from model_directory import Builder, Cases, build_from_command_line, sample_normal
from numpy.random import Generator
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 21, 10
Shape = tuple[int, ...]


@attrs.frozen
class Input:
    """A runtime input, with its shape in each case. The axes on which the two shapes differ are symbolic."""

    small: Shape
    large: Shape
    index_limit: int | None = None  # If set, the input holds int64 indices below this bound.

    def sample_feed(self, rng: Generator, shape: Shape) -> np.ndarray:
        return sample_normal(rng, *shape) if self.index_limit is None else rng.integers(0, self.index_limit, shape)

    def declare(self, name: str) -> onnx.ValueInfoProto:
        sizes = [a if a == b else f"n{a}_{b}" for a, b in zip(self.small, self.large, strict=True)]
        dtype = onnx.TensorProto.FLOAT if self.index_limit is None else onnx.TensorProto.INT64
        return helper.make_tensor_value_info(name, dtype, sizes)


@attrs.frozen
class Weights:
    shape: Shape


Operand = Input | Weights | np.ndarray | None


def build_operator_model(
    op_type: str, operands: tuple[Operand, ...], output_count: int, attributes: dict, path: Path, rng: Generator
) -> Cases:
    names = ["" if operand is None else f"x{index}" for index, operand in enumerate(operands)]
    runtime_inputs, constants = {}, []
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, Input):
            runtime_inputs[name] = operand
        elif operand is not None:
            array = sample_normal(rng, *operand.shape) if isinstance(operand, Weights) else operand
            constants.append(numpy_helper.from_array(array, name))
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(output_count)], **attributes)
    inputs = [operand.declare(name) for name, operand in runtime_inputs.items()]
    graph = helper.make_graph([node], op_type, inputs, map(helper.make_empty_tensor_value_info, node.output), constants)
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return {
        "small": {name: operand.sample_feed(rng, operand.small) for name, operand in runtime_inputs.items()},
        "large": {name: operand.sample_feed(rng, operand.large) for name, operand in runtime_inputs.items()},
    }


def define_model(op_type: str, *operands: Operand, outputs: int = 1, **attributes: object) -> Builder:
    return partial(build_operator_model, op_type, operands, outputs, attributes)


def build_random_forest(path: Path, rng: Generator) -> Cases:
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    feature_count = 20
    x = sample_normal(rng, 4000, feature_count)
    classes = (np.sin(2 * x) @ sample_normal(rng, feature_count, 3)).argmax(1)
    forest = RandomForestClassifier(100, max_depth=10, random_state=0).fit(x, classes)
    onnx.save(to_onnx(forest, x[:1], options={"zipmap": False}, target_opset=OPSET), path)
    return {
        "small": {"X": sample_normal(rng, 1, feature_count)},
        "large": {"X": sample_normal(rng, 5000, feature_count)},
    }


def to_int64(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def define_image(channels: int, side: int = 113) -> Input:
    return Input((1, channels, 9, 11), (1, channels, side, side + 6))


MATRIX = Input((13, 37), (1201, 1531))
CUBE = Input((5, 13, 37), (61, 173, 211))
UPSAMPLE_SCALES = np.array([1, 1, 2, 2], np.float32)
SAME_PADS = {"pads": [1, 1, 1, 1]}

MOVEMENT = {
    "transpose_matrix": define_model("Transpose", MATRIX),
    "transpose_batched": define_model("Transpose", CUBE, perm=[0, 2, 1]),
    "transpose_reversed": define_model("Transpose", CUBE),
    "transpose_heads": define_model("Transpose", Input((1, 7, 12, 64), (8, 301, 12, 64)), perm=[0, 2, 1, 3]),
    "transpose_to_channels_last": define_model("Transpose", define_image(96), perm=[0, 2, 3, 1]),
    "transpose_from_rgb": define_model("Transpose", Input((1, 9, 11, 3), (1, 719, 1001, 3)), perm=[0, 3, 1, 2]),
    "depth_to_space": define_model("DepthToSpace", define_image(64), blocksize=2, mode="CRD"),
    "concat_first": define_model("Concat", MATRIX, MATRIX, MATRIX, axis=0),
    "concat_last": define_model("Concat", CUBE, CUBE, axis=2),
    "slice_strided": define_model("Slice", MATRIX, to_int64(1, 0), to_int64(-1, -1), to_int64(0, 1), to_int64(1, 2)),
    "pad_reflect": define_model("Pad", define_image(64), to_int64(0, 0, 2, 2, 0, 0, 2, 2), mode="reflect"),
    "tile": define_model("Tile", Input((3, 7), (301, 411)), to_int64(3, 5)),
    "gather_rows": define_model("Gather", Weights((10000, 256)), Input((1, 9), (16, 401), index_limit=10000)),
    "gather_columns": define_model(
        "Gather", Input((3, 500), (2001, 500)), Input((7,), (333,), index_limit=500), axis=1
    ),
    "gather_elements": define_model(
        "GatherElements", Input((3, 500), (2001, 500)), Input((3, 7), (2001, 333), 500), axis=1
    ),
    "gather_nd": define_model("GatherND", Weights((100, 100, 32)), Input((9, 2), (30001, 2), index_limit=100)),
}
ELEMENTWISE = {
    "add": define_model("Add", MATRIX, MATRIX),
    "add_row": define_model("Add", MATRIX, Input((37,), (1531,))),
    "add_column": define_model("Add", MATRIX, Input((13, 1), (1201, 1))),
    "mul_outer": define_model("Mul", Input((13, 1), (1201, 1)), Input((1, 37), (1, 1531))),
    "mul_channels": define_model("Mul", define_image(96), Weights((96, 1, 1))),
    "sub_rgb": define_model("Sub", Input((9, 11, 3), (719, 1001, 3)), Weights((3,))),
    "sigmoid": define_model("Sigmoid", MATRIX),
    "gelu": define_model("Gelu", MATRIX),
}
ALONG_AXES = {
    **{f"reduce_sum_{axis}": define_model("ReduceSum", CUBE, to_int64(axis)) for axis in range(3)},
    **{f"reduce_max_{axis}": define_model("ReduceMax", CUBE, to_int64(axis)) for axis in range(3)},
    **{f"softmax_{axis}": define_model("Softmax", CUBE, axis=axis) for axis in range(3)},
    **{f"argmax_{axis}": define_model("ArgMax", MATRIX, axis=axis) for axis in range(2)},
    **{f"cumsum_{axis}": define_model("CumSum", MATRIX, np.array(axis, np.int64)) for axis in range(2)},
    "reduce_mean_outer": define_model("ReduceMean", CUBE, to_int64(0, 2)),
    "reduce_l2_all": define_model("ReduceL2", CUBE),
    "layer_norm": define_model("LayerNormalization", Input((3, 768), (2001, 768)), Weights((768,)), Weights((768,))),
    "instance_norm": define_model("InstanceNormalization", define_image(64), Weights((64,)), Weights((64,))),
    "topk_5": define_model("TopK", Input((1, 100), (64, 32003)), to_int64(5), outputs=2),
    "topk_300": define_model("TopK", Input((1, 400), (8, 25201)), to_int64(300), outputs=2),
}
IMAGES = {
    **{
        f"resize_{mode}": define_model("Resize", define_image(32), None, UPSAMPLE_SCALES, mode=mode)
        for mode in ("nearest", "linear", "cubic")
    },
    "resize_to_size": define_model("Resize", define_image(3, 719), None, None, to_int64(1, 3, 224, 224), mode="linear"),
    "max_pool": define_model("MaxPool", define_image(64), kernel_shape=[3, 3], strides=[2, 2], **SAME_PADS),
    "average_pool": define_model("AveragePool", define_image(64), kernel_shape=[3, 3], **SAME_PADS),
    "global_average_pool": define_model("GlobalAveragePool", define_image(512, 57)),
}
PRODUCTS = {
    "conv_pointwise": define_model("Conv", define_image(96, 57), Weights((160, 96, 1, 1))),
    "conv_strided": define_model("Conv", define_image(48), Weights((96, 48, 3, 3)), strides=[2, 2], **SAME_PADS),
    "conv_dilated": define_model("Conv", define_image(64, 57), Weights((64, 64, 3, 3)), dilations=[2, 2], pads=[2] * 4),
    "conv_grouped": define_model("Conv", define_image(128, 57), Weights((128, 4, 3, 3)), group=32, **SAME_PADS),
    "conv_depthwise_3": define_model("Conv", define_image(96), Weights((96, 1, 3, 3)), group=96, **SAME_PADS),
    "conv_depthwise_7": define_model("Conv", define_image(96, 57), Weights((96, 1, 7, 7)), group=96, pads=[3] * 4),
    "conv_1d": define_model("Conv", Input((1, 80, 17), (1, 80, 3001)), Weights((128, 80, 5)), pads=[2, 2]),
    "conv_3d": define_model(
        "Conv", Input((1, 16, 3, 5, 7), (1, 16, 15, 37, 41)), Weights((32, 16, 3, 3, 3)), pads=[1] * 6
    ),
    "conv_transposed": define_model(
        "ConvTranspose", define_image(64, 57), Weights((64, 32, 4, 4)), strides=[2, 2], **SAME_PADS
    ),
    "matmul_fed": define_model("MatMul", Input((13, 37), (701, 531)), Input((37, 11), (531, 613))),
    "matmul_batched": define_model("MatMul", Input((2, 13, 64), (24, 197, 64)), Input((2, 64, 13), (24, 64, 197))),
    "matmul_many_tiny": define_model("MatMul", Input((5, 4, 4), (50001, 4, 4)), Input((5, 4, 4), (50001, 4, 4))),
    "matmul_vector": define_model("MatMul", MATRIX, Input((37,), (1531,))),
}
BUILDERS = MOVEMENT | ELEMENTWISE | ALONG_AXES | IMAGES | PRODUCTS | {"random_forest": build_random_forest}

if __name__ == "__main__":
    build_from_command_line(BUILDERS, __doc__)
