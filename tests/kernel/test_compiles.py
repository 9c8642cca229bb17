"""Every variant compiles for Ampere and Hopper, which needs no GPU, and fits in shared memory."""

import itertools
import json
import os
import subprocess
import sys

import pytest
import torch

from harken.ops.attention import kernel

pytestmark = pytest.mark.kernel

PROGRAMS = ("forward", "backward_queries", "backward_keys")
TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
FIXED = {
    **dict.fromkeys(("query_seeds", "key_seeds"), "*i32"),
    **dict.fromkeys(("log_sums", "row_sums", "grad_table"), "*fp32"),
    **dict.fromkeys(("scale", "gain"), "fp32"),
    "spans": "*i64",
}


def shared_memory(architecture, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from harken.ops.attention.kernel import programs

    for name, width, relative in itertools.product(PROGRAMS, kernel.WIDTHS, (False, True)):
        program, constants = getattr(programs, name), kernel.settings(dtype, width, relative)
        options = {key: constants.pop(key) for key in ("num_warps", "num_stages")}
        pointers = program.arg_names.index("heads")
        signature = {
            key: "constexpr"
            if key in constants
            else FIXED.get(key, f"*{TYPES[dtype]}" if index < pointers else "i32")
            for index, key in enumerate(program.arg_names)
        }
        source = triton.compiler.ASTSource(program, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        yield f"{name} {width} {relative}", compiled.metadata.shared


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", range(len(kernel.DTYPES)), ids=[TYPES[t] for t in kernel.DTYPES])
def test_every_variant_compiles_and_fits(architecture, dtype):
    # In a process of its own, since Triton chooses its interpreter when programs are defined.
    output = subprocess.check_output(
        [sys.executable, __file__, str(architecture), str(dtype)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    sizes = json.loads(output)
    assert len(sizes) == len(PROGRAMS) * len(kernel.WIDTHS) * 2
    limit = {80: 99, 90: 227}[architecture] * 1024
    assert {variant: size for variant, size in sizes.items() if not 0 < size <= limit} == {}


if __name__ == "__main__":
    print(json.dumps(dict(shared_memory(int(sys.argv[1]), kernel.DTYPES[int(sys.argv[2])]))))
