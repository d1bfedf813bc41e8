// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<128x64xf16, #gpu.address_space<workgroup>>
!meta = memref<128x64xi2, #mosaic_gpu.tmem>
func.func @legal_sparse(%acc: !acc, %a: !a, %b: !b, %p: i1, %meta: !meta) {
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %meta) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !meta) -> ()
  return
}

// -----

!acc = memref<128x128xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @legal_collective(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @legal_wgmma(%acc: vector<64x64xf32>, %a0: !a, %b0: !b) {
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 32]>, #mosaic_gpu.swizzle<64 : i32>]}> : (!a) -> !a
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 32]>, #mosaic_gpu.swizzle<64 : i32>]}> : (!b) -> !b
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  return
}

// -----

!d = memref<64x32xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @legal_store(%x: vector<64x32xf32>, %d: !d, %barrier: !barrier, %peer: i32) {
  %cast = "mosaic_gpu.layout_cast"(%x) <{new_layout = #mosaic_gpu.TiledLayout<[[64, 8], [16, 8], [8, 8], [2]], warp_dims = [-7], lane_dims = [-3, -2], vector_dim = -1>}> : (vector<64x32xf32>) -> vector<64x32xf32>
  %tiled = "mosaic_gpu.with_transforms"(%d) <{transforms = [#mosaic_gpu.tile<[8, 32]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!d) -> !d
  "mosaic_gpu.async_store_smem"(%cast, %tiled, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<64x32xf32>, !d, !barrier, i32) -> ()
  return
}

// -----

// JAX removes dead code before it lowers.
!d = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @fault_in_dead_code(%x: vector<30xf32>, %d: !d, %barrier: !barrier, %peer: i32) {
  %false = arith.constant false
  scf.if %false {
    "mosaic_gpu.async_store_smem"(%x, %d, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !d, !barrier, i32) -> ()
  }
  return
}

// -----

!acc = memref<64x64xf32, #mosaic_gpu.tmem>
!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<128x64xf16, #gpu.address_space<workgroup>>
!meta = memref<64x64xi2, #mosaic_gpu.tmem>
func.func @sparse_m64(%acc: !acc, %a: !a, %b: !b, %p: i1, %meta: !meta) {
  // expected-error @below {{needs M=128, but the accumulator is 64x64 [sparse-mma-m]}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %meta) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !meta) -> ()
  return
}

// -----

// The C++ verifier rejects the metadata's shape too, but one cause gives one error.
!acc = memref<64x64xf32, #mosaic_gpu.tmem>
!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<128x64xf16, #gpu.address_space<workgroup>>
!meta = memref<128x64xi2, #mosaic_gpu.tmem>
func.func @sparse_m64_with_a_whole_tile(%acc: !acc, %a: !a, %b: !b, %p: i1, %meta: !meta) {
  // expected-error @below {{[sparse-mma-m]}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %meta) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !meta) -> ()
  return
}

// -----

!acc = memref<64x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @m_mismatch(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-note @below {{give the accumulator 128 rows, or the LHS 64 rows}}
  // expected-error @below {{disagree on M: the accumulator is 64x64, but the LHS is 128x64 [mma-shape-mismatch]}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @collective_n_mismatch(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-error @below {{on N: the accumulator is 128x64, but the RHS is 64x64 and must hold half of N}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
!meta = memref<128x64xi2, #mosaic_gpu.tmem>
func.func @sparse_k_mismatch(%acc: !acc, %a: !a, %b: !b, %p: i1, %meta: !meta) {
  // expected-error @below {{on K: the LHS is 128x64 and, being sparse, stores half of K, but the RHS is 64x64}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %meta) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !meta) -> ()
  return
}

// -----

// Every violation is reported in one run, in custom and in generic form.
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
!short = memref<32x64xf16, #gpu.address_space<workgroup>>
func.func @several(%acc: vector<64x64xf32>, %acc32: vector<32x64xf32>, %a: !a, %b: !b, %short: !short,
                   %ra: vector<64x32xf16>, %rb: vector<64x64xf16>) {
  // expected-error @below {{the operands of wgmma disagree on M}}
  %0 = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>)  // (unbalanced
         a(%a : !a) b(%b : !b) {note = "mosaic_gpu.mma accumulator(}"} -> vector<64x64xf32>
  // expected-error @below {{needs M to be a multiple of 64, but M is 32 [mma-m]}}
  %1 = "mosaic_gpu.wgmma"(%acc32, %short, %b) : (vector<32x64xf32>, !short, !b) -> vector<32x64xf32>
  // expected-error @below {{the operands of mma disagree on K}}
  %2 = mosaic_gpu.mma accumulator(%0 : vector<64x64xf32>) a(%ra : vector<64x32xf16>) b(%rb : vector<64x64xf16>) -> vector<64x64xf32>
  return
}

// -----

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @no_swizzle(%acc: vector<64x64xf32>, %a0: !a, %b0: !b) {
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!a) -> !a
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!b) -> !b
  // expected-error @below {{the LHS has 8x8 tiles and no swizzle [mma-operand-swizzle]}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  return
}

// -----

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @tiles_unlike_the_swizzle(%acc: vector<64x64xf32>, %a0: !a, %b0: !b) {
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!a) -> !a
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[64, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!b) -> !b
  // expected-error @below {{the RHS has 64x64 tiles and the 128-byte swizzle, where JAX needs 8x64 tiles}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  return
}

// -----

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @unequal_swizzles(%acc: vector<64x64xf32>, %a0: !a, %b0: !b) {
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 16]>, #mosaic_gpu.swizzle<32 : i32>]}> : (!a) -> !a
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!b) -> !b
  // expected-error @below {{each operand, but the LHS has the 32-byte swizzle, which does not match the RHS's 128-byte one}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  return
}

// -----

!acc = memref<128x8xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x8xf16, #gpu.address_space<workgroup>>
func.func @narrow_rows(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-error @below {{the RHS has rows of 16 bytes, which no swizzle divides}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

// A multiple of 128 bytes is not enough.
!d = memref<32xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @store_size(%x: vector<32xf32>, %d: !d, %barrier: !barrier, %peer: i32) {
  // expected-error @below {{a multiple of 512 bytes, but the 32 f32 value has 128 [async-store-size]}}
  "mosaic_gpu.async_store_smem"(%x, %d, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<32xf32>, !d, !barrier, i32) -> ()
  return
}

// -----

!d = memref<128xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @replicated_store(%x: vector<128xf32>, %d: !d, %barrier: !barrier, %peer: i32) {
  %cast = "mosaic_gpu.layout_cast"(%x) <{new_layout = #mosaic_gpu.TiledLayout<[[1]], warp_dims = [#mosaic_gpu.Replicated<times = 4>], lane_dims = [#mosaic_gpu.Replicated<times = 32>], vector_dim = -1>}> : (vector<128xf32>) -> vector<128xf32>
  // expected-error @below {{the layout repeats it in 128}}
  "mosaic_gpu.async_store_smem"(%cast, %d, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<128xf32>, !d, !barrier, i32) -> ()
  return
}

// -----

!d = memref<64x64xi8, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @narrow_registers(%x: vector<64x64xi8>, %d: !d, %barrier: !barrier, %peer: i32) {
  %cast = "mosaic_gpu.layout_cast"(%x) <{new_layout = #mosaic_gpu.TiledLayout<[[64, 8], [16, 8], [8, 8], [2]], warp_dims = [-7], lane_dims = [-3, -2], vector_dim = -1>}> : (vector<64x64xi8>) -> vector<64x64xi8>
  // expected-error @below {{32- or 64-bit registers, but the layout has 16-bit ones}}
  "mosaic_gpu.async_store_smem"(%cast, %d, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<64x64xi8>, !d, !barrier, i32) -> ()
  return
}

// -----

!d = memref<64x32xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @unswizzled_destination(%x: vector<64x32xf32>, %d: !d, %barrier: !barrier, %peer: i32) {
  %cast = "mosaic_gpu.layout_cast"(%x) <{new_layout = #mosaic_gpu.TiledLayout<[[64, 8], [16, 8], [8, 8], [2]], warp_dims = [-7], lane_dims = [-3, -2], vector_dim = -1>}> : (vector<64x32xf32>) -> vector<64x32xf32>
  %tiled = "mosaic_gpu.with_transforms"(%d) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!d) -> !d
  // expected-error @below {{a tiled and swizzled destination, but it has 8x8 tiles and no swizzle}}
  "mosaic_gpu.async_store_smem"(%cast, %tiled, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<64x32xf32>, !d, !barrier, i32) -> ()
  return
}

// -----

// PTX ISA, target notes of tcgen05.mma. One error stands for the whole kernel.
!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
module attributes {mosaic_gpu.arch_major = 9 : i32, mosaic_gpu.arch_minor = 0 : i32} {
  func.func @tcgen05_on_hopper(%acc: !acc, %a: !a, %b: !b, %p: i1) {
    // expected-error @below {{uses tcgen05 instructions, which sm_90a does not have [op-not-on-target]}}
    "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
    "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
    return
  }
}

// -----

!acc = memref<128x64xf32, #gpu.address_space<workgroup>>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @only_the_dialect_knows(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-error-re @below {{must be in TMEM{{.*}} [invalid-op]}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}
