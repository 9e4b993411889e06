import itertools

import click

import kernelrt
from kernelrt.cli.shared import format_examples, json_option, print_json, print_table
from kernelrt.formatting import format_byte_count


@click.command(epilog=format_examples("kernelrt devices", "kernelrt devices --json"))
@json_option
def command(as_json: bool) -> None:
    """List the devices, their memory, and which are simulated."""
    from kernelrt.cli.shared.device_options import get_option_types

    manager, devices = kernelrt.runtime.KernelRuntimeManager.instance(), kernelrt.devices()
    options = {
        kind: list(get_option_types(manager.get_runtime_type(kind).options_type)) for kind in {d.kind for d in devices}
    }
    if as_json:
        fields = "name", "kind", "number", "memory", "simulated"
        print_json([{key: getattr(d, key) for key in fields} | {"options": options[d.kind]} for d in devices])
        return
    rows = []
    for (kind, memory, simulated), group in itertools.groupby(devices, lambda d: (d.kind, d.memory, d.simulated)):
        first, *others = group
        name = first.name + (f"-{others[-1].number}" if others else "")
        rows.append((name, format_byte_count(memory), "simulated" if simulated else "real", ", ".join(options[kind])))
    print_table(["device", ">memory", "kind", "options"], rows)
