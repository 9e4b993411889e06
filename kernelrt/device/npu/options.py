"""NpuOptions, the user's settings for a program on the NPU."""

from typing import Any, Literal, get_args

import attrs

from kernelrt.errors import InputError
from kernelrt.graph.model.name_patterns import to_name_tuple

type Precision = Literal["allow_fp32_to_fp16", "force_fp16", "allow_mix_precision", "must_keep_origin_dtype"]
type OnOverflow = Literal["raise", "saturate"]


def _create_choice_validator(choices: Any) -> Any:
    def validate_choice(_: object, field: attrs.Attribute[str], value: str) -> None:
        if value not in (names := get_args(choices.__value__)):
            raise InputError(f"{field.name} is {value!r}, but must be one of {', '.join(names)}")

    return validate_choice


@attrs.frozen(kw_only=True)
class NpuOptions:
    """Settings of a program on the NPU. Pass it as `options` to `kernelrt.load` or `gen_task`.

    Raises InputError for an unknown `precision` or `on_overflow`.
    """

    precision: Precision = attrs.field(default="allow_fp32_to_fp16", validator=_create_choice_validator(Precision))
    """Where float32 becomes float16: into and out of the cube, everywhere, by a list of operators, or nowhere."""
    keep_fp32: tuple[str, ...] = attrs.field(default=(), converter=to_name_tuple)
    """Nodes that stay in float32 whatever the precision. A product among them runs on the vector unit."""
    on_overflow: OnOverflow = attrs.field(default="raise", validator=_create_choice_validator(OnOverflow))
    """Whether a value that float16 cannot hold is a DeviceError, or saturates silently as on the chip."""
    task_by_task: bool = False
    """Run one task at a time on one stream, so that a fault shows at the task that causes it."""
