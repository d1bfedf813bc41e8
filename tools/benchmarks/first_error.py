"""A process with unmodified JAX, up to its first error: a production matmul with 96 rows a tile."""

import functools
import sys
from unittest import mock

import jax
from jax.experimental.pallas.ops.gpu import blackwell_matmul_mgpu


def main() -> None:
    config = blackwell_matmul_mgpu.TuningConfig(96, 128, 64, 6, collective=False)
    matmul = jax.jit(functools.partial(blackwell_matmul_mgpu.matmul_kernel, config=config))
    operand = jax.ShapeDtypeStruct((3072, 3072), "float16")
    jax.devices()  # Any program starts its backend.
    gpu = mock.Mock(core_count=148)
    try:
        with mock.patch("jax.extend.backend.get_default_device", return_value=gpu):
            matmul.trace(operand, operand).lower(lowering_platforms=("cuda",))
    except ValueError as error:
        print(error)
    else:
        sys.exit("JAX took the kernel")


if __name__ == "__main__":
    main()
