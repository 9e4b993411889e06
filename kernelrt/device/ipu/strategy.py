"""IpuStrategy, which configures sharding, replication, batching and training."""

import numbers
from collections.abc import Mapping
from typing import Any

import attrs

from kernelrt.device.ipu.runtime import IpuRuntime
from kernelrt.errors import InputError
from kernelrt.graph.model.name_patterns import to_name_tuple
from kernelrt.training import Loss, Optimizer
from kernelrt.training.optimizers import validate_non_negative


def _validate_count(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{field.name} must be a positive integer, not {value!r}")


def _validate_flag(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value not in (True, False):
        raise InputError(f"{field.name} must be True or False, not {value!r}")


@attrs.frozen(kw_only=True)
class IpuStrategy:
    """Configures how an IpuBackend distributes a model over chips and batches.

    Raises InputError for an invalid field or combination of fields.
    """

    replicas: int = attrs.field(default=1, validator=_validate_count)
    """Copies of the model, each on its own chips and with its own micro-batches."""
    num_ipus: int = attrs.field(
        default=attrs.Factory(lambda self: self.replicas, takes_self=True), validator=_validate_count
    )
    """The chip count of all replicas together. A replica with several chips is sharded over them."""
    micro_batch_size: int | None = attrs.field(default=None, validator=attrs.validators.optional(_validate_count))
    """The rows of a micro-batch. By default the model's fixed batch size, or else the feeds are split equally."""
    batches_per_step: int = attrs.field(default=1, validator=_validate_count)
    """How many batches one `run` takes. In training, each is one update."""
    sharding: Mapping[str, int] | None = None
    """Maps node names or `*` patterns to chip indices within a replica. None selects automatic sharding.

    A node that matches no key goes to the last chip that it depends on.
    """
    pipelining: bool = attrs.field(default=False, validator=_validate_flag)
    """Whether the shards work on different micro-batches at the same time."""
    enable_fp16: bool = attrs.field(default=False, validator=_validate_flag)
    device: str = "ipu"
    """The kind of chip."""
    seed: int | None = None
    """Makes the results of random operators reproducible."""

    optimizer: Optimizer | None = None
    """If set, `run` trains. `loss` and `trainable` are then as for `kernelrt.Trainer`."""
    loss: str | Loss = "loss"
    trainable: tuple[str, ...] | None = attrs.field(default=None, converter=attrs.converters.optional(to_name_tuple))
    gradient_accumulation: int = attrs.field(default=1, validator=_validate_count)
    """The micro-batches of each replica that make one update."""
    loss_scaling: float = 1.0
    """The factor on gradients in the backward pass, which keeps them from underflowing float16."""

    def __attrs_post_init__(self) -> None:
        self._check_training()
        self._check_chips()
        self._check_sharding()
        self._check_pipelining()

    @property
    def shard_count(self) -> int:
        """The number of chips in one replica."""
        return self.num_ipus // self.replicas

    @property
    def micro_batch_count(self) -> int:
        """The number of micro-batches in one `run`."""
        return self.batches_per_step * self.replicas * self.gradient_accumulation

    def _check_training(self) -> None:
        if not validate_non_negative("loss_scaling", self.loss_scaling):
            raise InputError(f"loss_scaling must be positive, not {self.loss_scaling!r}")
        if self.optimizer is None:
            fields = attrs.fields_dict(IpuStrategy)
            for name in "loss", "trainable", "gradient_accumulation", "loss_scaling":
                if getattr(self, name) != fields[name].default:
                    raise InputError(f"{name}={getattr(self, name)!r} needs an optimizer, but optimizer is None")
        elif not isinstance(self.optimizer, Optimizer):
            raise InputError(f"optimizer must be kernelrt's SGD or AdamW, not {type(self.optimizer).__name__}")

    def _check_chips(self) -> None:
        if self.num_ipus > IpuRuntime.count:
            raise InputError(f"num_ipus is {self.num_ipus}, but there are {IpuRuntime.count} chips of a kind")
        if self.num_ipus % self.replicas:
            raise InputError(f"num_ipus must be a multiple of replicas={self.replicas}, not {self.num_ipus}")

    def _check_sharding(self) -> None:
        if self.sharding is None:
            return
        if not isinstance(self.sharding, Mapping):
            raise InputError(f"sharding must map node names to chip indices or be None, not {self.sharding!r}")
        if self.shard_count == 1:
            raise InputError(f"sharding needs num_ipus > replicas, but both are {self.replicas}")
        for name, chip in self.sharding.items():
            if not isinstance(chip, numbers.Integral) or not 0 <= int(chip) < self.shard_count:
                raise InputError(
                    f"sharding puts {name!r} on chip {chip!r}, but a replica has chips 0 to {self.shard_count - 1}"
                )

    def _check_pipelining(self) -> None:
        if not self.pipelining:
            return
        if (stage_count := self.shard_count) == 1:
            raise InputError(f"pipelining needs num_ipus > replicas, but both are {self.replicas}")
        if self.optimizer is None and self.batches_per_step < stage_count:
            raise InputError(
                f"pipelining over {stage_count} stages needs at least {stage_count} micro-batches in a step "
                f"to fill them, but batches_per_step is {self.batches_per_step}"
            )
        if self.optimizer is not None and self.gradient_accumulation < 2 * stage_count - 1:
            raise InputError(
                f"pipelining over {stage_count} stages needs at least {2 * stage_count - 1} micro-batches in an "
                "update to fill them forwards and backwards, "
                f"but gradient_accumulation is {self.gradient_accumulation}"
            )
