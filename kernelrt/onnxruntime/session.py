"""ONNX Runtime's InferenceSession, implemented over a `kernelrt.Session`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from numpy.typing import DTypeLike

from kernelrt.errors import Error, InputError
from kernelrt.onnxruntime import errors
from kernelrt.onnxruntime.devices import (
    OrtDevice,
    OrtEpAssignedNode,
    OrtEpAssignedSubgraph,
    OrtEpDevice,
    OrtMemoryInfo,
    create_cpu_memory_info,
)
from kernelrt.onnxruntime.environment import PROVIDER, ProviderOptions, Providers, check_providers
from kernelrt.onnxruntime.feeds import convert_feeds
from kernelrt.onnxruntime.io_binding import IOBinding
from kernelrt.onnxruntime.options import RunOptions, SessionOptions
from kernelrt.onnxruntime.ort_value import OrtValue, OrtValueVector, copy_tensors
from kernelrt.onnxruntime.packed import pack_result
from kernelrt.onnxruntime.profiling import Profiler
from kernelrt.onnxruntime.session_loader import load_session
from kernelrt.onnxruntime.signature import (
    ModelMetadata,
    NodeArg,
    create_node_arg,
    get_model_metadata,
    list_output_args,
    list_overridable_initializers,
)
from kernelrt.runtime.execution.runner import Feeds

type OutputNames = Sequence[str] | None
"""The names of the outputs to return. None or an empty list selects all outputs."""


class InferenceSession:
    """A model that is ready to run on kernelrt's current device, from any number of threads at once."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **hints: Any,
    ) -> None:
        """Load the model `path_or_bytes` with `sess_options`.

        `providers` and `provider_options` are only validated, and raise ValueError if malformed. `hints`, such as
        `disabled_optimizers`, tune ONNX Runtime's internals and are ignored. A model that cannot be loaded raises
        NoSuchFile, InvalidProtobuf, InvalidGraph or NotImplemented.
        """
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"path_or_bytes must be a path or bytes, got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            kind = type(sess_options)
            raise TypeError(f"sess_options must come from kernelrt, but is a {kind.__module__}.{kind.__name__}")
        check_providers(providers, provider_options)
        model = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # These attributes are private in ONNX Runtime, but packages such as optimum and insightface read them.
        self._model_path = model if isinstance(model, str) else None
        self._model_bytes = model if isinstance(model, bytes) else None
        self._providers = [PROVIDER]
        self._provider_options: dict[str, dict[str, str]] = {PROVIDER: {}}
        self._sess_options = sess_options or SessionOptions()
        self.kernelrt_session = load_session(model, self._sess_options)
        """The `kernelrt.Session` that runs the model."""
        self._output_names = [spec.name for spec in self.kernelrt_session.outputs]
        self._profiler: Profiler | None = None
        if self._sess_options.enable_profiling:
            self._profiler = Profiler(self.kernelrt_session, self._sess_options.profile_file_prefix)

    # ---- Running

    def run(self, output_names: OutputNames, input_feed: Feeds, run_options: RunOptions | None = None) -> list[Any]:
        """Run the model on `input_feed`, and return the outputs `output_names` in that order (all if None or empty).

        Raise ValueError if a required input is missing, InvalidArgument for an invalid feed or output name, and Fail if
        `run_options.terminate` is set.
        """
        try:
            if run_options is None:
                results = self.kernelrt_session.run(input_feed)
            else:
                fetch, timeout = self._apply_run_options(output_names, run_options)
                results = self.kernelrt_session.run(input_feed, fetch, None, timeout)
        except (Error, TimeoutError) as error:
            return self.run(output_names, self._convert_feeds_or_raise(input_feed, error), run_options)
        # An explicit loop is the fastest way to build a short list, and it is this wrapper's only overhead.
        outputs = []
        try:
            for name in output_names or self._output_names:
                outputs.append(results[name])
        except KeyError:
            self._check_output_names(output_names)
            raise
        return outputs

    def run_with_ort_values(
        self,
        output_names: OutputNames,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Run the model like `run`, with OrtValues as the feeds `input_dict_ort_values` and as the outputs."""
        feeds = {name: value.content for name, value in input_dict_ort_values.items()}
        names = output_names or self._output_names
        results = self.run(names, feeds, run_options)
        pairs = zip(names, map(pack_result, results), strict=True)
        return [OrtValue(result, self._output_types[name]) for name, result in pairs]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: OrtValueVector,
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Run the model like `run_with_ort_values`, on the `feeds` named `feed_names`.

        The outputs `fetch_names` overwrite the values in `fetches`, or are appended if it is empty. `fetch_devices` is
        ignored.
        """
        results = self.run_with_ort_values(fetch_names, dict(zip(feed_names, feeds, strict=True)), run_options)
        if fetches:
            copy_tensors(results, fetches)
        else:
            fetches.extend(results)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: DTypeLike | int,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Return a tensor of zeros. The parameters are those of `OrtValue.ortvalue_from_shape_and_type`."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def run_async(
        self,
        output_names: OutputNames,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Start a run with the arguments of `run`, and return without waiting for it.

        `callback` receives the outputs, `user_data`, and an error message, which is empty on success. Raise ValueError
        if a required input is missing.
        """

        def invoke_callback(future: Future[dict[str, Any]]) -> None:
            if error := future.exception():
                return callback([], user_data, str(_translate_run_error(error)))
            return callback([future.result()[name] for name in output_names or self._output_names], user_data, "")

        self._check_required_inputs(input_feed)
        try:
            self._check_output_names(output_names)
            fetch, timeout = self._apply_run_options(output_names, run_options)
            future = self.kernelrt_session.submit(
                convert_feeds(self.kernelrt_session.graph, input_feed), fetch, timeout
            )
        except (Error, TimeoutError) as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(invoke_callback)

    def io_binding(self) -> IOBinding:
        """Return a new, empty IOBinding for this session."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run the model on the inputs of `iobinding`, and store the outputs in it.

        Raise ValueError if `iobinding` belongs to another session, and RuntimeError for any other failure.
        """
        if iobinding.session is not self:
            raise ValueError("iobinding belongs to another session; create it with this session's io_binding()")
        if not (names := list(iobinding.results)):
            raise RuntimeError("iobinding has no bound output; call bind_output before the run")
        try:
            self._check_output_names(names)
            fetch, timeout = self._apply_run_options(names, run_options)
            destinations = iobinding.get_array_destinations()
            results = self.kernelrt_session.run(iobinding.feeds, fetch, destinations or None, timeout)
        except (Error, TimeoutError) as error:
            raise RuntimeError(str(_translate_run_error(error))) from error
        iobinding.store_results(results)

    def _apply_run_options(self, names: OutputNames, options: RunOptions | None) -> tuple[OutputNames, float | None]:
        """Return the `fetch` and `timeout` arguments of `Session.run`. Raise TimeoutError if `terminate` is set."""
        if options is None:
            return None, None
        if options.timeout.terminate:
            raise TimeoutError
        if names and options.only_execute_path_to_fetches:
            self._check_output_names(names)
            return names, options.timeout
        return None, options.timeout

    def _check_output_names(self, names: OutputNames) -> None:
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list, such as [{names!r}]")
        for name in names or ():
            if name not in self._output_types:
                known = ", ".join(map(repr, self._output_names))
                raise errors.InvalidArgument(f"the model has no output {name!r}; its outputs are {known}") from None

    def _check_required_inputs(self, feeds: Feeds) -> None:
        required = [arg.name for arg in self._inputs_meta if not arg.type.startswith("optional")]
        if missing := [name for name in required if name not in feeds]:
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).") from None

    def _convert_feeds_or_raise(self, feeds: Feeds, error: Exception) -> Feeds:
        """Return converted `feeds` for a retry, if ONNX Runtime accepts a feed that a Session rejects.

        Otherwise, raise `error` as the corresponding ONNX Runtime exception.
        """
        if isinstance(error, InputError) and isinstance(feeds, Mapping):
            self._check_required_inputs(feeds)
            converted = convert_feeds(self.kernelrt_session.graph, feeds)
            if len(converted) < len(feeds) or any(converted[name] is not feed for name, feed in feeds.items()):
                return converted
        raise _translate_run_error(error) from None

    # ---- Model metadata

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that have no initialiser."""
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs, in the model's order."""
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have an initialiser, and so need not be fed."""
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's header fields and custom metadata."""
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        """Return the options that the session was created with."""
        return self._sess_options

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return an OrtMemoryInfo for each input. All describe CPU memory."""
        return [create_cpu_memory_info() for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return an OrtMemoryInfo for each output. All describe CPU memory."""
        return [create_cpu_memory_info() for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """Return an OrtEpDevice for each input. All describe the CPU provider."""
        return [OrtEpDevice() for _ in self._inputs_meta]

    @functools.cached_property
    def _overridable_initializers(self) -> list[NodeArg]:
        return [*map(create_node_arg, list_overridable_initializers(self.kernelrt_session.graph))]

    @functools.cached_property
    def _model_meta(self) -> ModelMetadata:
        return get_model_metadata(self.kernelrt_session.graph)

    @functools.cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return [*map(create_node_arg, self.kernelrt_session.inputs)]

    @functools.cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return list_output_args(self.kernelrt_session)

    @functools.cached_property
    def _output_types(self) -> dict[str, str]:
        return {arg.name: arg.type for arg in self._outputs_meta}

    # ---- Execution providers

    def get_providers(self) -> list[str]:
        """Return a list of the CPU provider, which is the only one."""
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return each provider's options, which are empty."""
        return self._provider_options

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """Return one subgraph, which assigns all of the model's nodes to the CPU provider."""
        nodes = (OrtEpAssignedNode(node.name, node.domain, node.op_type) for node in self.kernelrt_session.graph.nodes)
        return [OrtEpAssignedSubgraph(PROVIDER, tuple(nodes))]

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Warn of any unavailable entry of `providers`. Raise ValueError if it or `provider_options` is malformed."""
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """Do nothing, since there is no other provider to fall back to."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Do nothing, since the provider has no options."""

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """Return an empty list, since the provider has no tunable operators."""
        return []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        """Ignore `results`, since no operator is tunable. Raise Fail if there are any and `error_on_invalid` is set."""
        if results and error_on_invalid:
            raise errors.Fail(f"{PROVIDER} has no tunable operators")

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Do nothing, since the provider captures no graphs."""

    # ---- Profiling

    def end_profiling(self) -> str:
        """Write the profile and return its path, which is empty if the session is not profiling."""
        path, self._profiler = self._profiler.write_profile() if self._profiler else "", None
        return path

    def get_profiling_start_time_ns(self) -> int:
        """Return when profiling started, in nanoseconds since the epoch, or 0 if the session is not profiling."""
        return self._profiler.start_time_ns if self._profiler else 0


def _translate_run_error(error: BaseException) -> BaseException:
    if isinstance(error, TimeoutError):
        return errors.Fail("the run was stopped, because its options' terminate flag is set")
    return errors.translate_error(error) if isinstance(error, Error) else error
