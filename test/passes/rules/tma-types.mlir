// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

!smem = memref<128xi8, #gpu.address_space<workgroup>>
!gmem = memref<128xi8>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @integers(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i) <{collective = [], oob_fill_mode = 2 : i32, slice_lengths = array<i64: 128>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0>}> : (!gmem, !smem, !barrier, i32) -> ()
  return
}

// -----

!smem = memref<128xf8E4M3FNUZ, #gpu.address_space<workgroup>>
!gmem = memref<128xf8E4M3FNUZ>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @unknown_float(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  // expected-error @+1 {{a TMA copy cannot move f8E4M3FNUZ elements [tma-types]}}
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i) <{collective = [], oob_fill_mode = 2 : i32, slice_lengths = array<i64: 128>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0>}> : (!gmem, !smem, !barrier, i32) -> ()
  return
}

// -----

// A contiguous store needs no tensor map, and so moves any type.
!smem = memref<128xf64, #gpu.address_space<workgroup>>
!gmem = memref<128xf64>
func.func @bulk_store(%smem: !smem, %gmem: !gmem, %i: i32) {
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{slice_lengths = array<i64: 128>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<128xf64, #gpu.address_space<workgroup>>
!gmem = memref<128xf64>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @bulk_load(%smem: !smem, %gmem: !gmem, %barrier: !barrier, %i: i32) {
  "mosaic_gpu.async_load"(%gmem, %smem, %barrier, %i) <{collective = [], oob_fill_mode = 1 : i32, slice_lengths = array<i64: 128>, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0>}> : (!gmem, !smem, !barrier, i32) -> ()
  return
}

// -----

!smem = memref<8x16xf64, #gpu.address_space<workgroup>>
!gmem = memref<8x32xf64>
func.func @strided_store(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{cannot move f64 elements [tma-types]}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i, %i) <{slice_lengths = array<i64: 8, 16>, operandSegmentSizes = array<i32: 1, 1, 2, 0, 0>}> : (!smem, !gmem, i32, i32) -> ()
  return
}

// -----

!smem = memref<64xf32, #gpu.address_space<workgroup>>
!gmem = memref<64xf32>
func.func @float_sum(%smem: !smem, %gmem: !gmem, %i: i32) {
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 0 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xi16, #gpu.address_space<workgroup>>
!gmem = memref<64xi16>
func.func @narrow_sum(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{add reduction needs f16, bf16, f32, or 32- or 64-bit integers, but the elements are i16}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 0 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xbf16, #gpu.address_space<workgroup>>
!gmem = memref<64xbf16>
func.func @half_maximum(%smem: !smem, %gmem: !gmem, %i: i32) {
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 2 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xf32, #gpu.address_space<workgroup>>
!gmem = memref<64xf32>
func.func @float_maximum(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{max reduction needs f16 or bf16, but the elements are f32}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 2 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xi32, #gpu.address_space<workgroup>>
!gmem = memref<64xi32>
func.func @signed_maximum(%smem: !smem, %gmem: !gmem, %i: i32) {
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 11 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xi32, #gpu.address_space<workgroup>>
!gmem = memref<64xi32>
func.func @maximum_without_a_sign(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{max reduction must say whether the i32 elements are signed}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 2 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xi64, #gpu.address_space<workgroup>>
!gmem = memref<64xi64>
func.func @wide_increment(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{inc reduction needs 32-bit integers, but the elements are i64}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 3 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}

// -----

!smem = memref<64xf32, #gpu.address_space<workgroup>>
!gmem = memref<64xf32>
func.func @bitwise_floats(%smem: !smem, %gmem: !gmem, %i: i32) {
  // expected-error @+1 {{xor reduction needs 32- or 64-bit integers, but the elements are f32}}
  "mosaic_gpu.async_store"(%smem, %gmem, %i) <{reduction_op = 7 : i32, slice_lengths = array<i64: 64>, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0>}> : (!smem, !gmem, i32) -> ()
  return
}
