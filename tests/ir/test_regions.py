"""How a region prints, and what its verifier refuses."""

from dataclasses import replace

import pytest

from tests.programs.regions import BF16, F32, ROWS, product
from torch_mma_backend.ir.printing import format_region
from torch_mma_backend.ir.program import Builder, Op
from torch_mma_backend.ir.verify import MalformedIR, verify_region

LINEAR = product(ROWS, 64, 32, epilogue=("bias",))


def test_a_region_reads_as_its_arithmetic():
    assert format_region(LINEAR).splitlines() == [
        "region m=s0: bf16 @ bf16, summed in f32",
        "  in  in0: bf16[s0, 32], in1: bf16[64, 32], in2: bf16[64]",
        "  out out0: bf16[s0, 64]",
        "  section n=64",
        "    acc0 += in0[m*32 + k] @ in1[k + n*32] over k=32",
        "    out0[m*64 + n] = bf16(add(acc0, f32(in2[n])))",
    ]
    assert len(format_region(product(4096, 14336, 4096, epilogue=("bias", "gelu")))) < 1000


@pytest.mark.parametrize(
    ("position", "op", "cause"),
    [
        (3, Op("plus", F32, (0, 2)), "no such operator"),
        (3, Op("add", F32, (0,)), "1 arguments"),
        (3, Op("add", F32, (0, 1)), "of one type"),
        (3, Op("add", F32, (0, 4)), "not before it"),
        (3, Op("and", F32, (0, 2)), "integers or booleans"),
        (3, Op("lt", F32, (0, 2)), "can't give"),
        (3, Op("add", F32, (0, 2), literal="1"), "wrong fields"),
        (3, Op("statistic", F32, index=0), "not computed"),
        (0, Op("product", F32, index=1), "no product fills"),
        (4, Op("cast", F32, (3,)), "out0 holds bfloat16"),
        (1, Op("load", BF16, memory=LINEAR.products[0].lhs[0].memory), "can't vary along k"),
    ],
)
def test_the_verifier(position, op, cause):
    (section,) = verify_region(LINEAR).sections
    epilogue = (*section.epilogue[:position], op, *section.epilogue[position + 1 :])
    with pytest.raises(MalformedIR, match=cause):
        verify_region(replace(LINEAR, sections=(replace(section, epilogue=epilogue),)))


def test_equal_constants_keep_their_own_signs():
    builder = Builder()
    values = [builder.constant(number, BF16) for number in (0.0, -0.0, 0, 1.001)]
    assert [builder.ops[number].literal for number in values] == ["0.0", "-0.0", "0.0", "1.0"]
