"""The limits on buffers, copies and barriers. Those that depend on the GPU are in `targets`."""

from mosaic_passes.hardware.mma_limits import METADATA_COPY_COLUMNS, SCALE_ROWS, SCALES_PER_COLUMN
from mosaic_passes.hardware.targets import TMEM_LANES

# Pallas starts every scoped SMEM buffer at a multiple of this.
SMEM_ALIGNMENT = 1024

TMEM_CELL_BITS = 32
TMEM_ROW_COUNTS = (TMEM_LANES // 2, TMEM_LANES)
TMEM_HALF_COLUMN_STEP = 16
TMEM_MAX_PACKING = 8

# A tensor map's strides and its box's rows, and the size of a bulk copy.
TMA_ALIGNMENT_BYTES = 16
# Where the box of a tensor map lands.
TMA_SMEM_ALIGNMENT = 128
TMA_MAX_BOX = 256
TMA_MAX_RANK = 5

# What one cp.async may move.
CP_ASYNC_BYTES = (4, 8, 16)

# The narrowest row that tcgen05.cp copies.
TMEM_COPY_ROW_BYTES = 16
# One tcgen05.cp copies a tile of this shape, in TMEM's terms.
METADATA_TILE = (TMEM_LANES, METADATA_COPY_COLUMNS)
SCALE_TYPES = ("f8E8M0FNU", "f8E4M3FN", "f8E5M3FNU")
SCALE_TILE = (SCALE_ROWS, SCALES_PER_COLUMN)
# A tile of scales in SMEM, and its form for the B of a collective MMA with 64 rows per block.
SCALE_SMEM_TILE = (32, 16)
PAIRED_SCALE_SMEM_TILE = (64, 16)
MAX_SCALE_ROWS = 256

# JAX keeps the phases of a group's barriers in the bits of one register.
MAX_BARRIERS_PER_GROUP = 32
# PTX ISA, "Contents of the mbarrier object".
MAX_ARRIVALS = 2**20 - 1

ASYNC_ATOMIC_BITS = 32

# An MMA that breaks one of these rules has operands that cannot be copied in either.
MMA_RULES = ("mma-types", "mma-m", "mma-n", "mma-k", "mma-operand-swizzle", "sparse-mma-m")
