"""Compiles routines to machine code in this process, using LLVM and the disk cache."""

import collections
import functools
import hashlib
import inspect
import weakref
from pathlib import Path
from typing import Any

import attrs
import llvmlite.binding as llvm

from kernelrt import disk_cache
from kernelrt.diagnostics import COUNTERS, DebugLevel, is_debug_enabled, print_debug_section
from kernelrt.kernel.jit.linker import link_object
from kernelrt.kernel.language import Builder
from kernelrt.kernel.routine import Routine
from kernelrt.kernel.target import Target
from kernelrt.locks import compile_lock, hold_across_fork
from kernelrt.plan.code import Code

ENTRY = "entry"

MAX_RETAINED_ROUTINES = 256
"""Unused code is unmapped, but this many recent routines are retained for a model that is loaded repeatedly."""

# A compile takes llvmlite's lock inside compile_lock, so fork() must acquire them in that order too.
hold_across_fork(llvm.ffi.lib._lock._lock)
hold_across_fork(compile_lock)


@attrs.define(eq=False)
class LoadedRoutine(Code):
    """Machine code, with the routine that it was compiled from."""

    routine: Routine


_loaded: weakref.WeakValueDictionary[Routine, LoadedRoutine] = weakref.WeakValueDictionary()
_recently_loaded: collections.deque[LoadedRoutine] = collections.deque(maxlen=MAX_RETAINED_ROUTINES)


def load_routine(routine: Routine, directory: Path) -> LoadedRoutine:
    """Return the machine code of `routine`: already loaded, read from the cache in `directory`, or newly compiled."""
    with compile_lock:
        if (code := _loaded.get(routine)) is not None:
            return code
        callees = [load_routine(callee, directory) for callee in routine.callees]
        source_digest = _compute_source_digest(inspect.getfile(type(routine)))
        key = hashlib.sha256(f"{source_digest}{_describe_fields(routine)}".encode()).hexdigest()
        image = None if is_debug_enabled(DebugLevel.IR) else disk_cache.read_entry(directory, key)
        COUNTERS.kernels_compiled += 1
        COUNTERS.cache_hits += image is not None
        if image is None:
            image = compile_object(routine)
            disk_cache.write_entry(directory, key, image)
        _loaded[routine] = code = LoadedRoutine(link_object(image, ENTRY), callees, routine.imports, routine)
        _recently_loaded.append(code)
        return code


def generate_llvm_ir(routine: Routine) -> str:
    k = Builder(routine.target)
    routine.emit(k)
    return k.finish(ENTRY)


def compile_object(routine: Routine) -> bytes:
    """Return object code for the target of `routine`, which may differ from the host."""
    text, name = generate_llvm_ir(routine), type(routine).__name__
    if is_debug_enabled(DebugLevel.IR):
        print_debug_section(f"LLVM IR of {name}", text)
    with compile_lock:
        target_machine = _get_target_machine(routine.target)
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
        module.verify()
        # Kernels are already optimised by hand, so LLVM's full pipeline would only double the compile time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(target_machine, llvm.create_pipeline_tuning_options(speed_level=0)))
        if is_debug_enabled(DebugLevel.ASSEMBLY):
            print_debug_section(f"assembly of {name}", target_machine.emit_assembly(module.clone()))
        return bytes(target_machine.emit_object(module))


@functools.cache
def _get_target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    llvm_target = llvm.Target.from_triple(target.triple)
    return llvm_target.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _describe_fields(item: Any) -> str:
    """Return text that contains every field of `item`, including those that its repr omits."""
    if isinstance(item, tuple):
        return f"({','.join(map(_describe_fields, item))})"
    if attrs.has(type(item)):
        return type(item).__qualname__ + _describe_fields(attrs.astuple(item, recurse=False))
    return repr(item)


@functools.cache
def _compute_source_digest(file: str) -> str:
    """Hash kernelrt's source together with `file`, which defines a routine and may belong to a plug-in."""
    versions = f"{llvm.llvm_version_info}{disk_cache.compute_library_digest()}"
    return hashlib.sha256(versions.encode() + Path(file).read_bytes()).hexdigest()
