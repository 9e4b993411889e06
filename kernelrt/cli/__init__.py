"""The command-line interface.

Each module in this package defines the command of the same name as `command`; `shared` holds their common code.
`--help` imports every command, so module-level imports are limited to click, `shared`, `kernelrt.formatting` and the
lazily loaded `kernelrt.debug`.
"""

import importlib
import pkgutil
import sys
from typing import Any

import click

from kernelrt.cli.shared import format_examples
from kernelrt.cli.shared.error_handling import handle_errors


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        command.name, command.short_help = cmd_name, command.get_short_help_str(limit=sys.maxsize)  # not truncated
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with handle_errors():
            return super().invoke(ctx)


@click.group(
    "kernelrt",
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=format_examples(
        "kernelrt check model.onnx --device npu",
        "kernelrt run model.onnx --inputs x.npz --out y.npz",
        "kernelrt bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --dim sequence_length=128",
    ),
)
@click.version_option(package_name="kernelrt")
def main() -> None:
    """Check, inspect, run and time ONNX models, and find the node that goes wrong.

    The exit status is 0 on success, 1 if the command found a fault in the model, and 2 if the command failed.
    """
