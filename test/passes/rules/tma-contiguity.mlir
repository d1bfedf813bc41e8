// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<8x128xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @rows(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = []}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [8, 128] [1, 1] : !smem to !view
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 8, 128>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<1x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @part_of_one_row(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = []}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [1, 64] [1, 1] : !smem to !view
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 1, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<16x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @columns(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = []}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [16, 64] [1, 1] : !smem to !view
  // expected-error @+1 {{this one, 16x64 in memory, has a stride of 128 elements where 64 is needed [tma-contiguity]}}
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 16, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<8x128xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @rows_of_tiles(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [8, 128] [1, 1] : !smem to !view
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 8, 128>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<8x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @part_of_one_row_of_tiles(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [8, 64] [1, 1] : !smem to !view
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 8, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<16x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @column_of_tiles(%smem: !smem, %gmem: !gmem, %i: i32) {
  %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!smem) -> !smem
  %view = memref.subview %pinned[0, 0] [16, 64] [1, 1] : !smem to !view
  // expected-error @+1 {{this one, 2x1x8x64 in memory, has a stride of 1024 elements where 512 is needed}}
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 16, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

// Layout inference may choose 8x64 tiles.
!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<8x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
func.func @tiles_left_to_inference(%smem: !smem, %gmem: !gmem, %i: i32) {
  %view = memref.subview %smem[0, 0] [8, 64] [1, 1] : !smem to !view
  "mosaic_gpu.async_store"(%view, %gmem, %i, %i) <{slice_lengths = array<i64: 8, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!view, !gmem, i32, i32) -> ()
  return
}

// -----

// Each of the two blocks fetches one tile.
!smem = memref<16x128xf16, #gpu.address_space<workgroup>>
!view = memref<16x64xf16, strided<[128, 1]>, #gpu.address_space<workgroup>>
!gmem = memref<64x128xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @multicast(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c128 = arith.constant 128 : index
  gpu.launch clusters(%cx, %cy, %cz) in (%nx = %c2, %ny = %c1, %nz = %c1)
      blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %c128, %sy = %c1, %sz = %c1) {
    %pinned = "mosaic_gpu.with_transforms"(%smem) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!smem) -> !smem
    %view = memref.subview %pinned[0, 0] [16, 64] [1, 1] : !smem to !view
    "mosaic_gpu.async_load"(%gmem, %view, %barrier, %i, %i) <{collective = [0 : i32], oob_fill_mode = 2 : i32, slice_lengths = array<i64: 16, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>}> : (!gmem, !view, !barrier, i32, i32) -> ()
    gpu.terminator
  }
  return
}
