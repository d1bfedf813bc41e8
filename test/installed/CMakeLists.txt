cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES NONE)

find_package(MosaicOpt REQUIRED)
mosaic_add_kernel(product product.mlir LEGALIZE EMIT cubin MAX_SPILL_BYTES 0)
