"""The documented limits. Each is well above real use, and docs/limits.md says what happens when it is exceeded."""

from kernelrt.errors import UnsupportedError

MAX_AXES = 32
"""The maximum rank of a tensor, including an operator's views of its inputs. NumPy's iterators support no more."""

MAX_ELEMENTS = 1 << 48
"""The maximum element count of a tensor, stored or not. It keeps a kernel's 64-bit offsets far from overflow."""

MAX_SUBGRAPH_DEPTH = 30
"""The maximum nesting depth of subgraphs. Protobuf itself parses only one more level."""

MAX_INLINE_DEPTH = 100
"""The maximum depth to which functions and branches are inlined into each other."""

MAX_EXPANDED_NODES = 1_000_000
"""The maximum node count after a model's function calls are expanded."""

MAX_SEGMENTS = 2000
"""The maximum number of segments in one run of a graph.

Each segment carries the sizes that all earlier ones computed. Detection models have a few tens of segments.
"""

MAX_FOLDED_ELEMENTS = 1 << 24
"""A constant with more elements than this, and far more than its source weights, is computed per run, not at load."""

MAX_OBSERVED_ELEMENTS = 1024
"""The maximum number of a tensor's elements that become symbols. Shapes, axes and split sizes have far fewer."""

MAX_SIZE_COMPLEXITY = 128
"""The maximum complexity of a symbolic size. Above it, symbolic analysis costs more than compiling for each value."""

MAX_UPSAMPLING = 1 << 16
"""The maximum product of a ConvTranspose's strides. Lowering handles each phase separately. Vocoders reach 1,024."""

MAX_VARIANTS = 32
"""The maximum number of cached variants of a segment, and of feed and fetch combinations. The oldest is evicted."""

MAX_THREADS = 1024

MAX_KERNEL_CACHE_BYTES = 256 << 20
"""The maximum size of the kernel cache on disk, which holds about 50,000 kernels."""


def check_axes(axis_count: int, description: str) -> None:
    """Raise UnsupportedError if `axis_count` exceeds MAX_AXES. `description` names the tensor in the message."""
    if axis_count > MAX_AXES:
        raise UnsupportedError(f"{description} has {axis_count} axes, and kernelrt takes at most {MAX_AXES}")
