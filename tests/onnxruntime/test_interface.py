"""Each test runs the same code on kernelrt.onnxruntime and on ONNX Runtime, and compares the results or errors."""

import ctypes
import inspect
import queue
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import kernelrt.onnxruntime
from tests.model_builders import graph, ints, model, node, normal

X = np.array([[1, -2], [3, 4], [-5, 6]], np.float32)
W = np.array([10, 20], np.float32)
NODES = [node("Add", "x w", "y"), node("Neg", "y", "inner"), node("Relu", "inner", "z")]
MODEL = model(NODES, {"x": ("f4", ["batch", 2]), "w": W}, "y z", {"w": W})
MODEL.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"


def to_builtin(item):
    if isinstance(item, np.ndarray):
        return str(item.dtype), item.shape, item.tolist()
    return [*map(to_builtin, item)] if isinstance(item, list | tuple) else item


def capture_outcome(run_scenario, *arguments):
    try:
        return to_builtin(run_scenario(*arguments))
    except Exception as error:
        return type(error).__name__


def assert_same_outcome(run_scenario, raises=None):
    actual, expected = (capture_outcome(run_scenario, ort) for ort in (kernelrt.onnxruntime, onnxruntime))
    assert actual == expected
    assert actual == raises if raises else not isinstance(actual, str)


def load_session(ort, proto=MODEL, options=None, **settings):
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(proto.SerializeToString(), options, **settings)


def get_signature(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(arg.name, arg.type, arg.shape, str(arg)) for arg in group] for group in groups]


def build_identity_model(declared):
    value_infos = [[helper.make_value_info(name, declared)] for name in "xy"]
    graph = helper.make_graph([node("Identity", "x", "y")], "main", *value_infos)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@pytest.mark.parametrize("names", [None, [], ["y"], ["z", "y"], ("z",), ["y", "y"]])
@pytest.mark.parametrize("only_fetches", [False, True])
def test_run_returns_outputs_in_requested_order(names, only_fetches):
    def run_scenario(ort):
        session, options = load_session(ort), ort.RunOptions()
        options.only_execute_path_to_fetches = only_fetches
        return session.run(names, {"x": X}), session.run(names, {"x": X[:1], "w": -W}, options)

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize(
    ("names", "feeds", "error"),
    [
        (["inner"], {"x": X}, "InvalidArgument"),
        ("output", {"x": X}, "TypeError"),
        (None, {}, "ValueError"),
        (None, {"x": X, "other": X}, "InvalidArgument"),
        (None, {"x": X.astype(float)}, "InvalidArgument"),
        (None, {"x": X[0]}, "InvalidArgument"),
        (None, {"x": X.T}, "InvalidArgument"),
    ],
)
def test_run_with_invalid_arguments_raises_same_error_class(names, feeds, error):
    assert_same_outcome(lambda ort: load_session(ort).run(names, feeds), error)


@pytest.mark.parametrize(
    ("source", "error"), [("/no/such.onnx", "NoSuchFile"), (b"junk", "InvalidProtobuf"), (MODEL, "TypeError")]
)
def test_loading_invalid_model_raises_same_error_class(source, error):
    assert_same_outcome(lambda ort: ort.InferenceSession(source), error)


@pytest.mark.parametrize(
    ("element_type", "feed"),
    [
        (TensorProto.FLOAT, [[1, 2]]),
        (TensorProto.FLOAT, [[True, False]]),
        (TensorProto.FLOAT, [np.array([0.1, 0.2])]),
        (TensorProto.FLOAT16, [[0.1]]),
        (TensorProto.INT64, [[1.5, -2.5]]),
        (TensorProto.INT32, [[], []]),
        (TensorProto.BOOL, [[1, 0]]),
        (TensorProto.STRING, [["a", "é"]]),
        (TensorProto.STRING, [[1, 2]]),
        (TensorProto.STRING, np.array([["a", "é"]])),
        (TensorProto.STRING, np.array([["a", np.nan, None, 3, 2.5, True]], object)),
        (TensorProto.FLOAT, X.T),
    ],
)
def test_run_converts_list_and_string_feeds(element_type, feed):
    assert_same_outcome(
        lambda ort: load_session(
            ort, build_identity_model(helper.make_tensor_type_proto(element_type, [None, None]))
        ).run(None, {"x": feed})
    )


FLOAT_TENSOR_TYPE = helper.make_tensor_type_proto(TensorProto.FLOAT, [2, "n", None])
ELEMENT_TYPE_NAMES = (
    "DOUBLE FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E5M2 BOOL STRING INT8 UINT8 INT16 UINT16 UINT32 INT64 UINT64"
)


@pytest.mark.parametrize(
    "declared",
    [
        FLOAT_TENSOR_TYPE,
        helper.make_tensor_type_proto(TensorProto.FLOAT, None),
        helper.make_tensor_type_proto(TensorProto.FLOAT, []),
        helper.make_tensor_type_proto(TensorProto.FLOAT, [-1]),
        helper.make_sequence_type_proto(FLOAT_TENSOR_TYPE),
        helper.make_optional_type_proto(FLOAT_TENSOR_TYPE),
        helper.make_optional_type_proto(helper.make_sequence_type_proto(FLOAT_TENSOR_TYPE)),
        *(helper.make_tensor_type_proto(TensorProto.DataType.Value(name), [2]) for name in ELEMENT_TYPE_NAMES.split()),
    ],
)
def test_node_arg_types_and_shapes_match_onnxruntime(declared):
    assert_same_outcome(lambda ort: get_signature(load_session(ort, build_identity_model(declared))))


@pytest.mark.parametrize("declared", [["k", "j"], [None, None], None])
@pytest.mark.parametrize("size", ["n", 4])
def test_get_outputs_merges_declared_and_inferred_shapes(declared, size):
    proto = model([node("Neg", "x", "y")], {"x": ("f4", [size, 2])}, "y")
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, declared))
    assert_same_outcome(lambda ort: get_signature(load_session(ort, proto)))


def test_get_outputs_infers_undeclared_type_after_data_dependent_size():
    nodes = [node("NonZero", "x", "indices"), node("Cast", "indices", "y", to=TensorProto.DOUBLE)]
    assert_same_outcome(lambda ort: [load_session(ort, model(nodes, {"x": X}, "y")).get_outputs()[0].type])


@pytest.mark.parametrize(("ir_version", "opset"), [(3, 7), (10, 21)])
def test_overridable_initializers_match_onnxruntime(ir_version, opset):
    proto = model(NODES, {"x": X, "w": W}, "y z", {"w": W}, opset)
    proto.ir_version = ir_version
    assert_same_outcome(lambda ort: get_signature(load_session(ort, proto)))


@pytest.mark.parametrize("is_filled", [False, True])
def test_metadata_matches_onnxruntime(tmp_path, is_filled):
    proto = model(NODES, {"x": X}, "y", {"w": W})
    if is_filled:
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 7
        proto.doc_string, proto.graph.doc_string = "a model", "its graph"
        helper.set_model_props(proto, {"characters": "a\nß\n字", "empty": ""})
    onnx.save(proto, tmp_path / "m.onnx")
    fields = [name for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"]
    for path in tmp_path / "m.onnx", str(tmp_path / "m.onnx"):
        assert_same_outcome(
            lambda ort, path=path: [getattr(ort.InferenceSession(path).get_modelmeta(), name) for name in fields]
        )


def test_map_sequence_and_optional_values_match_onnxruntime():
    nodes = [
        node("DictVectorizer", "x", "row", domain="ai.onnx.ml", string_vocabulary=["a", "b"]),
        node("ZipMap", "row", "y", domain="ai.onnx.ml", classlabels_int64s=[5, 7]),
    ]
    scalar = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    proto = model(nodes, {}, "", domains={"ai.onnx.ml": 1})
    proto.graph.input.append(helper.make_value_info("x", helper.make_map_type_proto(TensorProto.STRING, scalar)))
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, scalar))
    proto.graph.output.append(helper.make_value_info("y", maps))
    assert_same_outcome(
        lambda ort: (get_signature(session := load_session(ort, proto)), session.run(None, {"x": {"b": 2.5}}))
    )
    sequence = build_identity_model(
        helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    )
    assert_same_outcome(lambda ort: load_session(ort, sequence).run(None, {"x": [X, W]}))
    assert_same_outcome(
        lambda ort: load_session(ort, build_identity_model(helper.make_optional_type_proto(FLOAT_TENSOR_TYPE))).run(
            None, {"x": None}
        )
    )


CPU = "CPUExecutionProvider"


@pytest.mark.parametrize(
    "settings",
    [
        {"providers": [CPU]},
        {"providers": []},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": (CPU,), "provider_options": [{}], "disabled_optimizers": ["NchwcTransformer"]},
    ],
)
def test_get_providers_and_options_match_onnxruntime(settings):
    assert_same_outcome(
        lambda ort: ((session := load_session(ort, **settings)).get_providers(), session.get_provider_options())
    )


def test_unavailable_provider_warns_and_falls_back_to_cpu():
    def run_scenario(ort):
        with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
            return load_session(ort, providers=["CUDAExecutionProvider", CPU]).get_providers(), ort.get_device()

    assert_same_outcome(run_scenario)


def test_option_defaults_and_enum_values_match_onnxruntime():
    def list_defaults(ort, kind):
        real, options = getattr(onnxruntime, kind)(), getattr(ort, kind)()
        names = [name for name in dir(real) if name[0] != "_" and not callable(getattr(real, name))]
        return [(name, getattr(getattr(options, name), "value", getattr(options, name))) for name in names]

    assert_same_outcome(lambda ort: [list_defaults(ort, kind) for kind in ("SessionOptions", "RunOptions")])
    enums = [name for name, item in vars(onnxruntime).items() if hasattr(item, "__members__")]
    assert_same_outcome(
        lambda ort: [{name: int(x) for name, x in getattr(ort, kind).__members__.items()} for kind in enums]
    )
    assert_same_outcome(lambda ort: setattr(ort.SessionOptions(), "intra_op_threads", 1), "AttributeError")
    assert_same_outcome(lambda ort: setattr(ort.SessionOptions(), "intra_op_num_threads", "2"), "TypeError")
    assert_same_outcome(lambda ort: ort.SessionOptions().get_session_config_entry("absent"), "RuntimeError")


@pytest.mark.parametrize(("by", "key"), [("name", "batch"), ("denotation", "data_batch"), ("name", "absent")])
def test_free_dimension_override_fixes_input_size(by, key):
    def run_scenario(ort):
        getattr(options := ort.SessionOptions(), f"add_free_dimension_override_by_{by}")(key, 3)
        session = load_session(ort, options=options)
        return get_signature(session), session.run(None, {"x": X}), capture_outcome(session.run, None, {"x": X[:1]})

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize("method", ["initializer", "external", "files", "directory"])
def test_session_options_supply_initialisers(rng, tmp_path, method):
    x, w, other = normal(rng, 3, 300)
    proto = model([node("Mul", "x w", "y")], {"x": x}, "y", {"w": w})
    if method != "initializer":
        onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")

    def run_scenario(ort):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(other)
        if method == "initializer":
            options.add_initializer("w", value)
        elif method == "external":
            options.add_external_initializers(["w"], [value])
        elif method == "files":
            options.add_external_initializers_from_files_in_memory(["w.bin"], [other.view("u1")], [other.nbytes])
        else:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        (y,) = load_session(ort, proto, options).run(None, {"x": x})
        assert np.array_equal(y, x * (w if method == "directory" else other))
        return y

    assert_same_outcome(run_scenario)


def test_saved_optimized_model_runs_on_both_engines(tmp_path):
    options = kernelrt.onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    expected = to_builtin(load_session(kernelrt.onnxruntime, options=options).run(None, {"x": X}))
    for ort in kernelrt.onnxruntime, onnxruntime:
        assert to_builtin(ort.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": X})) == expected


def describe_value(value):
    getters = "shape data_type element_type device_name is_tensor has_value tensor_size_in_bytes numpy"
    return [getattr(value, getter)() for getter in getters.split()]


def test_ort_value_methods_match_onnxruntime():
    def run_scenario(ort):
        value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
        value.update_inplace(2 * X)
        shared = value.data_ptr() == x.ctypes.data, np.shares_memory(np.from_dlpack(value), x)
        session = load_session(ort)
        results = session.run_with_ort_values(["z", "y"], {"x": value})
        created = ort.OrtValue.ortvalue_from_shape_and_type([2, 0], TensorProto.INT32), ort.OrtValue.from_dlpack(x)
        bfloat_value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, "u2"), TensorProto.BFLOAT16)
        return (
            x,
            shared,
            [*map(describe_value, (*results, *created))],
            session.run(None, {"x": value}),
            bfloat_value.data_type(),
        )

    assert_same_outcome(run_scenario)
    assert_same_outcome(lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), "RuntimeError")
    assert_same_outcome(lambda ort: ort.OrtValue.ortvalue_from_numpy(X.copy()).update_inplace(W), "RuntimeError")


@pytest.mark.parametrize("method", ["array", "value", "address"])
def test_io_binding_reads_and_writes_in_place(method):
    def run_scenario(ort):
        session, x, y = load_session(ort), X.copy(), np.zeros_like(X)
        binding = session.io_binding()
        binding.bind_output("z")
        if method == "address":
            binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
            binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
        elif method == "value":
            binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(x))
            binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
        else:
            binding.bind_cpu_input("x", x)
            binding.bind_output("y")
        session.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()
        x *= -10
        session.run_with_iobinding(binding)
        return first, y, [*map(describe_value, binding.get_outputs())]

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize("fault", ["no input", "no output", "unknown input", "unknown output", "small output"])
def test_invalid_io_binding_raises_runtime_error(fault):
    def run_scenario(ort):
        binding, y = (
            (session := load_session(ort)).io_binding(),
            np.zeros_like(X[:1] if fault == "small output" else X),
        )
        if fault != "no input":
            binding.bind_cpu_input("other" if fault == "unknown input" else "x", X)
        if fault != "no output":
            value = ort.OrtValue.ortvalue_from_numpy(y)
            binding.bind_ortvalue_output("inner" if fault == "unknown output" else "y", value)
        session.run_with_iobinding(binding)

    assert_same_outcome(run_scenario, "RuntimeError")


@pytest.mark.parametrize(("names", "x"), [(None, X), (["z"], X.tolist()), (None, X[0]), (["inner"], X)])
def test_run_async_calls_back_with_the_outputs_or_a_message(names, x):
    def run_scenario(ort):
        options, results_queue = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        session = load_session(ort, options=options)
        session.run_async(names, {"x": x}, lambda *result: results_queue.put(result), "mine")
        outputs, user_data, message = results_queue.get(timeout=60)
        return outputs, user_data, bool(message)

    assert_same_outcome(run_scenario)


def test_terminate_stops_current_and_later_runs():
    body = model(
        [node("Identity", "condition", "next_condition"), node("Neg", "v", "next")], {}, "next_condition next"
    ).graph
    body_inputs = (
        ("iteration", TensorProto.INT64, []),
        ("condition", TensorProto.BOOL, []),
        ("v", TensorProto.FLOAT, [2]),
    )
    body.input.extend(helper.make_tensor_value_info(*declaration) for declaration in body_inputs)
    proto = model([node("Loop", "trip_count _ x", "y", body=body)], {"trip_count": ("i8", [1]), "x": W}, "y")

    def run_scenario(ort):
        session, options = load_session(ort, proto), ort.RunOptions()
        options.log_severity_level = 4
        short, endless = ({"trip_count": ints(count), "x": W} for count in (3, 1 << 40))
        before = session.run(None, short, options)
        threading.Timer(0.05, setattr, (options, "terminate", True)).start()
        stopped = [capture_outcome(session.run, None, feeds, options) for feeds in (endless, short)]
        assert stopped == ["Fail", "Fail"]
        options.terminate = False
        return before, session.run(None, short, options)

    assert_same_outcome(run_scenario)


def test_every_public_name_and_member_exists():
    def list_public_names(owner):
        return {name for name in dir(owner) if not name.startswith("_") and not inspect.ismodule(getattr(owner, name))}

    names = list_public_names(onnxruntime) - {"import_capi_exception"}
    assert names <= set(dir(kernelrt.onnxruntime))
    for name in "InferenceSession", "IOBinding", "OrtValue", "OrtDevice", "OrtMemoryInfo", "SessionOptions":
        assert list_public_names(getattr(onnxruntime, name)) <= set(dir(getattr(kernelrt.onnxruntime, name)))
    for name, item in vars(onnxruntime.capi.onnxruntime_pybind11_state).items():
        if inspect.isclass(item) and issubclass(item, Exception):
            assert issubclass(getattr(kernelrt.onnxruntime.capi.onnxruntime_pybind11_state, name), kernelrt.Error)


def test_private_session_attributes_match_onnxruntime():
    def run_scenario(ort):
        session = load_session(ort)
        metadata = [str(arg) for arg in (*session._inputs_meta, *session._outputs_meta)], session._model_meta.graph_name
        return session._providers, session._provider_options, session._model_path, session._model_bytes, metadata

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize("name", ["cpu", "cuda", "cann", "dml", "webgpu", "gpu", "npu"])
def test_ort_device_fields_match_onnxruntime(name):
    def run_scenario(ort):
        device = ort.OrtDevice.make(name, 1)
        return device.device_id(), device.device_type(), device.device_vendor_id(), device.device_mem_type()

    assert_same_outcome(run_scenario)


def test_memory_infos_and_shared_allocator_match_onnxruntime():
    def describe(info):
        enums = info.allocator_type, info.mem_type, info.device_mem_type
        return info.name, info.device_id, info.device_vendor_id, [*map(int, enums)]

    def run_scenario(ort):
        arena, default = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
        infos = [ort.OrtMemoryInfo(name, arena, 0, default) for name in ("Cpu", "Cuda", "CudaPinned")]
        gpu, memory_type = ort.OrtMemoryInfoDeviceType.GPU, ort.OrtDeviceMemoryType.HOST_ACCESSIBLE
        infos.append(ort.OrtMemoryInfo.create_v2("custom", gpu, 7, 2, memory_type, 0, arena))
        ort.create_and_register_allocator(infos[0], config := ort.OrtArenaCfg({"max_mem": 1 << 30}))
        session = load_session(ort)
        infos += session.get_input_memory_infos() + session.get_output_memory_infos()
        value = ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32, memory_info=infos[0])
        return [*map(describe, infos)], config.max_mem, config.arena_extend_strategy, value.shape()

    assert_same_outcome(run_scenario)


def test_add_provider_for_devices_selects_cpu_provider():
    def run_scenario(ort):
        options = ort.SessionOptions()
        options.add_provider_for_devices([device for device in ort.get_ep_devices() if device.ep_name == CPU], {})
        return options.has_providers(), load_session(ort, options=options).run(None, {"x": X})

    assert_same_outcome(run_scenario)


def test_cancelled_load_raises():
    def run_scenario(ort):
        (options := ort.SessionOptions()).set_load_cancellation_flag(True)
        load_session(ort, options=options)

    assert_same_outcome(run_scenario, "ModelLoadCanceled")


def test_run_with_ortvaluevector_fills_fetches():
    def run_scenario(ort):
        feeds, fetches = ort.capi._pybind_state.OrtValueVector(), ort.capi._pybind_state.OrtValueVector()
        feeds.push_back(ort.OrtValue.ortvalue_from_numpy(X)._get_c_value())
        devices = [ort.OrtDevice.make("cpu", 0)._get_c_device()]
        load_session(ort).run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, devices)
        return fetches[0].numpy()

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize("name", ["unknown", "w", "unused"])
def test_none_feed_is_omitted(name):
    proto = model(NODES, {"x": X, "w": W, "unused": ("i8", ["n", 2])}, "y", {"w": W})
    feeds = {"x": X, "unused": np.ones((1, 2), np.int64)} | {name: None}
    assert_same_outcome(lambda ort: [(session := load_session(ort, proto)).run(None, feeds), session.run(None, feeds)])


@pytest.mark.parametrize("element_type", [TensorProto.FLOAT, TensorProto.STRING])
def test_none_feed_for_used_input_fails(element_type):
    assert_same_outcome(
        lambda ort: load_session(ort, build_identity_model(helper.make_tensor_type_proto(element_type, []))).run(
            None, {"x": None}
        ),
        "Fail",
    )


@pytest.mark.parametrize(
    ("operator", "scalar"),
    [
        (node("Identity", "s", "y"), np.float32(2)),
        (node("Mul", "x s", "y"), np.float32(2)),
        (node("Gather", "x s", "y"), np.int64(2)),
        (node("Clip", "x s", "y"), np.float32(2)),
        (node("Range", "zero s one", "y"), np.int64(3)),
        (node("CumSum", "x s", "y"), np.int64(1)),
        (node("Trilu", "x s", "y"), np.int64(1)),
        (node("Pad", "x pads s", "y"), np.float32(2)),
        (node("QuantizeLinear", "x s", "y"), np.float32(2)),
    ],
)
def test_scalar_input_accepts_one_element_vector(operator, scalar):
    constants = {"zero": np.int64(0), "one": np.int64(1), "pads": ints(1, 0, 0, 1)}
    proto = model([operator], {"x": X, "s": scalar}, "y", constants)

    def run_scenario(ort):
        session = load_session(ort, proto)
        return [session.run(None, {"x": X, "s": np.full(shape, scalar)}) for shape in [(), (1,), (1,), ()]]

    assert_same_outcome(run_scenario)


def test_concat_ignores_other_sizes_of_empty_parts():
    proto = model([node("Concat", "a b", "y", axis=1)], {name: ("f4", [None] * 3) for name in "ab"}, "y")
    shapes = [(3, 2, 4), (1, 0, 4), (3, 0, 4), (1, 0, 5), (3, 1, 4)]
    arrays = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in shapes]

    def run_scenario(ort):
        session = load_session(ort, proto)
        pairs = [pair for array in arrays for pair in [(array, arrays[0]), (arrays[0], array)]] + [arrays[1:3]]
        return [session.run(None, {"a": a, "b": b}) for a, b in pairs]

    assert_same_outcome(run_scenario)


def test_add_initializer_replaces_weight_in_branch():
    branches = {
        "then_branch": graph([node("Add", "x w", "sum")], {}, "sum", {"w": W}),
        "else_branch": graph([node("Neg", "x", "negated")], {}, "negated"),
    }
    proto = model([node("If", "flag", "y", **branches)], {"x": X, "flag": np.bool_(True)}, "y")

    def run_scenario(ort):
        (options := ort.SessionOptions()).add_initializer("w", value := ort.OrtValue.ortvalue_from_numpy(-W))
        (y,) = load_session(ort, proto, options).run(None, {"x": X, "flag": np.array(True)})
        assert np.array_equal(y, X + value.numpy())
        return y

    assert_same_outcome(run_scenario)


def test_dlpack_capsule_shares_writable_memory():
    def run_scenario(ort):
        value = ort.OrtValue.from_dlpack((x := X.copy()).__dlpack__())
        value.update_inplace(2 * X)
        return x, describe_value(value), load_session(ort).run(None, {"x": value})

    assert_same_outcome(run_scenario)


@pytest.mark.parametrize("element_type", [TensorProto.INT4, TensorProto.UINT4])
def test_packed_4_bit_values_and_bindings_match_onnxruntime(element_type):
    nodes = [node("Cast", "x", "y", to=TensorProto.FLOAT), node("Cast", "y", "z", to=element_type)]
    proto = model(nodes, {"x": (helper.tensor_dtype_to_np_dtype(element_type), ["n"])}, "y z")

    def run_scenario(ort):
        session, data = load_session(ort, proto), np.array([0x21, 0xF3, 0x05, 0, 0], np.uint8)
        value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(data, element_type)
        results = [session.run(["y"], {"x": value}), value.shape(), value.data_type(), value.tensor_size_in_bytes()]
        data[0] = 0x76
        y, z = session.run_with_ort_values(None, {"x": value})
        results += [y.numpy(), ctypes.string_at(z.data_ptr(), z.tensor_size_in_bytes())]
        binding, output = session.io_binding(), np.zeros(2, np.uint8)
        binding.bind_input("x", "cpu", 0, element_type, [4], data.ctypes.data)
        binding.bind_output("z", "cpu", 0, element_type, [4], output.ctypes.data)
        session.run_with_iobinding(binding)
        return results, output, ort.OrtValue.ortvalue_from_shape_and_type([3, 3], element_type).tensor_size_in_bytes()

    assert_same_outcome(run_scenario)
