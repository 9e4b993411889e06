"""Code shared by the commands. A complete command looks like this:

@click.command(epilog=format_examples("kernelrt count model.onnx --dim batch=4"))
@add_model_options
@json_option
def command(model_args: ModelArguments, as_json: bool) -> None:
    "Count the elements of each output."
    counts = {name: array.size for name, array in model_args.load_session().run(model_args.feeds).items()}
    print_json(counts) if as_json else print_table(["output", ">elements"], counts.items())
"""

from kernelrt.cli.shared.error_handling import EXIT_FAULT_FOUND
from kernelrt.cli.shared.model_arguments import ModelArguments
from kernelrt.cli.shared.options import add_model_options, format_examples, json_option
from kernelrt.cli.shared.output import join_truncated, print_json, print_note, print_table, print_text, show_progress

__all__ = [
    "EXIT_FAULT_FOUND",
    "ModelArguments",
    "add_model_options",
    "format_examples",
    "join_truncated",
    "json_option",
    "print_json",
    "print_note",
    "print_table",
    "print_text",
    "show_progress",
]
