# For include() from a checkout. The package itself stands where the wheel takes it from.
include("${CMAKE_CURRENT_LIST_DIR}/../tools/mosaic_tools/cmake/MosaicOptConfig.cmake")
