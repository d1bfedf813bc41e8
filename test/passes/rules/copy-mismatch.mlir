// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

!smem = memref<64x64xf16, #gpu.address_space<workgroup>>
!gmem = memref<4x64x64xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @indexed_dimension(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i, %i, %i) <{collective = [], oob_fill_mode = 2 : i32, slice_lengths = array<i64: -1, 64, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 3, 0, 0>}> : (!gmem, !smem, !barrier, i32, i32, i32) -> ()
  return
}

// -----

!smem = memref<64x64xf16, #gpu.address_space<workgroup>>
!gmem = memref<64x64xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @short_source(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  // expected-error @+1 {{a TMA copy needs a source of 64x64 to fill its destination, but the source is 32x64 [copy-mismatch]}}
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i, %i) <{collective = [], oob_fill_mode = 2 : i32, slice_lengths = array<i64: 32, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>}> : (!gmem, !smem, !barrier, i32, i32) -> ()
  return
}

// -----

!smem = memref<64x64xf16, #gpu.address_space<workgroup>>
!gmem = memref<64x64xf16>
func.func @short_destination(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{needs a source of 32x64 to fill its destination, but the source is 64x64}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i, %i) <{slice_lengths = array<i64: 32, 64>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!smem, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<64x64xf32, #gpu.address_space<workgroup>>
!gmem = memref<64x64xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @conversion(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  // expected-error @+1 {{a TMA copy cannot convert f16 to f32}}
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i, %i) <{collective = [], oob_fill_mode = 2 : i32, slice_lengths = array<i64: 64, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>}> : (!gmem, !smem, !barrier, i32, i32) -> ()
  return
}

// -----

// The source spans the buffers of both blocks.
!smem = memref<64x64xf16, #gpu.address_space<workgroup>>
!gmem = memref<128x64xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @partitioned(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c128 = arith.constant 128 : index
  gpu.launch clusters(%cx, %cy, %cz) in (%nx = %c2, %ny = %c1, %nz = %c1)
      blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %c128, %sy = %c1, %sz = %c1) {
    "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i, %i) <{collective = [0 : i32], leader_tracked = #mosaic_gpu.copy_partitioned<axis = 0>, oob_fill_mode = 2 : i32, slice_lengths = array<i64: 128, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>}> : (!gmem, !smem, !barrier, i32, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

!smem = memref<64x64xf16, #gpu.address_space<workgroup>>
!gmem = memref<128x64xf16>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @partitioned_short_source(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c128 = arith.constant 128 : index
  gpu.launch clusters(%cx, %cy, %cz) in (%nx = %c2, %ny = %c1, %nz = %c1)
      blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %c128, %sy = %c1, %sz = %c1) {
    // expected-error @+1 {{needs a source of 128x64 to fill its destination, but the source is 64x64}}
    "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i, %i) <{collective = [0 : i32], leader_tracked = #mosaic_gpu.copy_partitioned<axis = 0>, oob_fill_mode = 2 : i32, slice_lengths = array<i64: 64, 64>, operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>}> : (!gmem, !smem, !barrier, i32, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

!source = vector<64x32xf32>
!destination = memref<64x64xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @remote_shape(%source: !source, %destination: !destination, %barrier: !barrier, %peer: i32) {
  // expected-error @+1 {{async_store_smem needs a source of 64x64 to fill its destination, but the source is 64x32}}
  "mosaic_gpu.async_store_smem"(%source, %destination, %barrier, %peer) <{cluster_dim = 0 : i32}> : (!source, !destination, !barrier, i32) -> ()
  return
}

// -----

!source = vector<64x32xf32>
!destination = memref<64x32xi32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @remote_conversion(%source: !source, %destination: !destination, %barrier: !barrier, %peer: i32) {
  // expected-error @+1 {{async_store_smem cannot convert f32 to i32}}
  "mosaic_gpu.async_store_smem"(%source, %destination, %barrier, %peer) <{cluster_dim = 0 : i32}> : (!source, !destination, !barrier, i32) -> ()
  return
}

// -----

!source = memref<128x64xf16, #gpu.address_space<workgroup>>
!destination = memref<128x64xf16, #mosaic_gpu.tmem>
func.func @to_tmem(%source: !source, %destination: !destination) {
  "mosaic_gpu.async_store_smem_to_tmem"(%source, %destination) : (!source, !destination) -> ()
  return
}

// -----

!source = memref<128x128xf16, #gpu.address_space<workgroup>>
!destination = memref<128x64xf16, #mosaic_gpu.tmem>
func.func @tmem_shape(%source: !source, %destination: !destination) {
  // expected-error @+1 {{a copy to TMEM needs a source of 128x64 to fill its destination, but the source is 128x128}}
  "mosaic_gpu.async_store_smem_to_tmem"(%source, %destination) : (!source, !destination) -> ()
  return
}

// -----

!source = memref<128x64xf16, #gpu.address_space<workgroup>>
!destination = memref<128x64xbf16, #mosaic_gpu.tmem>
func.func @tmem_conversion(%source: !source, %destination: !destination) {
  // expected-error @+1 {{a copy to TMEM cannot convert f16 to bf16}}
  "mosaic_gpu.async_store_smem_to_tmem"(%source, %destination) : (!source, !destination) -> ()
  return
}
