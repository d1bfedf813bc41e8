"""The Hopper kernels that ship inside JAX, unmodified, on both kinds of Blackwell."""

import dataclasses

import pytest

from support.case import BLACKWELL, HOPPER
from support.kernels import shipped

pytestmark = pytest.mark.slow

FOR_HOPPER = [name for name, case in shipped.TINY.items() if case.arch == HOPPER]


@pytest.mark.parametrize("name", FOR_HOPPER)
@pytest.mark.parametrize(("arch", "mma"), [(BLACKWELL, "tcgen05_mma, with"), ("sm_120", "by mma")])
def test_it_equals_its_reference(name, arch, mma):
    case = dataclasses.replace(shipped.TINY[name], arch=arch)
    diagnostics = case.assert_simulates_right(legalize=True)
    ports = [d.message for d in diagnostics if d.rule == "op-not-on-target"]
    assert ports
    assert all(mma in remark for remark in ports)
    assert {d.severity for d in diagnostics} == {"remark"}
