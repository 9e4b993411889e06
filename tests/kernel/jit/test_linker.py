"""The linker handles what LLVM emits for every target, whichever of them this machine can run."""

import ctypes

import llvmlite.binding as llvm
import pytest

from kernelrt.kernel.jit import compiler
from kernelrt.kernel.jit.linker import link_object
from kernelrt.kernel.target import TARGETS, get_host_target
from kernelrt.plan.code import Code

# The table needs a constant section, the switch a jump table, and frem a function of the C library.
SOURCE = """
@table = internal constant [4 x double] [double 1.5, double 2.5, double 4.5, double 8.5]
define double @entry(i32 %index, double %x) {
  %pointer = getelementptr [4 x double], ptr @table, i32 0, i32 %index
  %divisor = load double, ptr %pointer
  switch i32 %index, label %d [i32 0, label %a  i32 1, label %b  i32 2, label %c  i32 3, label %e]
a:
  %ra = frem double %x, %divisor
  ret double %ra
b:
  %rb = fadd double %divisor, 0.125
  ret double %rb
c:
  %rc = fmul double %x, %divisor
  ret double %rc
e:
  %re = fsub double %x, %divisor
  ret double %re
d:
  ret double 0.0
}
"""


def link_source(target):
    return link_object(compiler._get_target_machine(target).emit_object(llvm.parse_assembly(SOURCE)), "entry")


def test_linked_code_reads_constants_and_calls_library_function():
    code = Code(link_source(get_host_target()), [], {})
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int32, ctypes.c_double)(code.address)
    assert [function(index, 10.0) for index in range(4)] == [10 % 1.5, 2.625, 45.0, 1.5]


@pytest.mark.parametrize("name", TARGETS)
def test_link_object_lists_imports_for_each_target(name):
    assert list(link_source(TARGETS[name]).imports) == ["fmod"]
