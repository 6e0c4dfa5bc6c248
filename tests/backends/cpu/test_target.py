import dataclasses
import platform

import llvmlite.binding as llvm
import pytest

from opweld.backends.cpu import jit
from opweld.backends.cpu.host import host_target

DOUBLING = """define <16 x float> @double(<16 x float> %x) "min-legal-vector-width"="512" {
  %y = fadd <16 x float> %x, %x
  ret <16 x float> %y
}"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_a_feature_that_a_virtual_machine_masks_is_not_used():
    def assembly(*absent):
        target = dataclasses.replace(
            host_target(), name="skylake-avx512", features=frozenset(), absent=frozenset(absent)
        )
        return jit.target_machine(target).emit_assembly(llvm.parse_assembly(DOUBLING))

    assert "zmm" in assembly() and "zmm" not in assembly("avx512f")


def test_the_host_lists_what_it_lacks():
    lacking = {name for name, present in llvm.get_host_cpu_features().items() if not present}
    assert lacking <= host_target().absent
