// RUN: mosaic-opt %s --mosaic-reswizzle --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @legal
// CHECK-COUNT-2: tile<[8, 32]>, #mosaic_gpu.swizzle<64 : i32>
!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @legal(%acc: vector<64x64xf32>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 32]>, #mosaic_gpu.swizzle<64 : i32>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 32]>, #mosaic_gpu.swizzle<64 : i32>]}> : (!tile) -> !tile
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

// Every slice with the same alias id moves.
// CHECK-LABEL: @narrowest
// CHECK-COUNT-3: tile<[8, 16]>, #mosaic_gpu.swizzle<32 : i32>
!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @narrowest(%acc: vector<64x64xf32>, %x: vector<64x64xf16>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %again = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %other_view = "mosaic_gpu.with_transforms"(%again) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  "mosaic_gpu.vector_store"(%x, %other_view) : (vector<64x64xf16>, !tile) -> ()
  // expected-remark @below {{to the 32-byte swizzle; cost: 0 SMEM bytes, 0 TMEM columns}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

// CHECK-LABEL: @partner_decides
// CHECK-COUNT-2: tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>
!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @partner_decides(%acc: vector<64x64xf32>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 64]>, #mosaic_gpu.swizzle<128 : i32>]}> : (!tile) -> !tile
  // expected-remark @below {{moved the 64x64 f16 SMEM buffer to the 128-byte swizzle;}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

// CHECK-LABEL: @transposed_view
// CHECK: tile<[16, 8]>, #mosaic_gpu.swizzle<32 : i32>
!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
!flipped = memref<64x64xf16, strided<[1, 64]>, #gpu.address_space<workgroup>>
func.func @transposed_view(%acc: vector<64x64xf32>) {
  %a = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %t = memref.transpose %b0 (i, j) -> (j, i) : !tile to !flipped
  %b = "mosaic_gpu.with_transforms"(%t) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!flipped) -> !flipped
  // expected-remark @below {{32-byte swizzle}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !flipped) -> vector<64x64xf32>
  return
}

// -----

// CHECK-LABEL: @int8_in_registers
// CHECK: tile<[8, 64]>, #mosaic_gpu.swizzle<64 : i32>
!tile = memref<64x64xi8, #gpu.address_space<workgroup>>
func.func @int8_in_registers(%acc: vector<64x64xi32>, %a: vector<64x64xi8>) {
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 16]>]}> : (!tile) -> !tile
  // expected-remark @below {{64-byte swizzle}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xi32>) a(%a : vector<64x64xi8>) b(%b : !tile) -> vector<64x64xi32>
  return
}

// -----

// CHECK-LABEL: @memory_reused_by_a_later_scope
// CHECK-COUNT-2: swizzle<32 : i32>
!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @memory_reused_by_a_later_scope(%acc: vector<64x64xf32>, %x: vector<64x64xf16>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  "mosaic_gpu.vector_store"(%x, %a) : (vector<64x64xf16>, !tile) -> ()
  // expected-remark @below {{32-byte swizzle}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  %later = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 3}> : () -> !tile
  "mosaic_gpu.vector_store"(%x, %later) : (vector<64x64xf16>, !tile) -> ()
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @written_through_another_member(%acc: vector<64x64xf32>, %x: vector<64x64xf16>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %member = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 3}> : () -> !tile
  "mosaic_gpu.vector_store"(%x, %member) : (vector<64x64xf16>, !tile) -> ()
  // expected-error @below {{shares its memory with the 64x64 f16 SMEM buffer, and data may pass}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @read_through_another_member(%acc: vector<64x64xf32>, %x: vector<64x64xf16>, %out: memref<64x64xf16>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  "mosaic_gpu.vector_store"(%x, %a) : (vector<64x64xf16>, !tile) -> ()
  // expected-error @below {{data may pass from one to the other}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  %member = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 3}> : () -> !tile
  %y = "mosaic_gpu.vector_load"(%member) : (!tile) -> vector<64x64xf16>
  "mosaic_gpu.vector_store"(%y, %out) : (vector<64x64xf16>, memref<64x64xf16>) -> ()
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @misaligned(%acc: vector<64x64xf32>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 128 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  // expected-error @below {{starts at byte 128, and the 32-byte swizzle needs a multiple of 256}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
!strip = memref<64x8xf16, strided<[64, 1], offset: 8>, #gpu.address_space<workgroup>>
func.func @sixteen_byte_slice(%acc: vector<64x64xf32>, %x: vector<64x8xf16>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %strip = memref.subview %a[0, 8] [64, 8] [1, 1] : !tile to !strip
  "mosaic_gpu.vector_store"(%x, %strip) : (vector<64x8xf16>, !strip) -> ()
  // expected-error @below {{a 64x8 view of the 64x64 f16 SMEM buffer is not known to consist of whole 8x16 tiles}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @copy_from_the_middle_of_a_tile(%acc: vector<64x64xf32>, %gmem: memref<64x128xf16>, %barrier: !barrier) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %c0 = arith.constant 0 : i32
  %c8 = arith.constant 8 : i32
  "mosaic_gpu.async_load"(%gmem, %a, %barrier, %c0, %c8) <{collective = [], operandSegmentSizes = array<i32: 1, 1, 1, 2, 0, 0>, slice_lengths = array<i64: 64, 64>}> : (memref<64x128xf16>, !tile, !barrier, i32, i32) -> ()
  // expected-error @below {{is not known to move whole 8x16 tiles of GMEM}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @custom_primitive(%acc: vector<64x64xf32>) {
  %a0 = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b0 = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !tile
  %b = "mosaic_gpu.with_transforms"(%b0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  "mosaic_gpu.custom_primitive"(%a) <{in_layouts = [], in_transforms = [[#mosaic_gpu.tile<[8, 8]>]], out_layouts = []}> ({
  ^bb0(%raw: !tile):
    "mosaic_gpu.return"() : () -> ()
  }) : (!tile) -> ()
  // expected-error @below {{is an operand of mosaic_gpu.custom_primitive, which may rely on its layout}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
!narrow = memref<64x8xf16, #gpu.address_space<workgroup>>
func.func @narrow_rows(%acc: vector<64x8xf32>) {
  %a = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  %b = "mosaic_gpu.slice_smem"() <{offset = 16384 : i32, alias_id = 2}> : () -> !narrow
  // expected-error @below {{its rows of 16 bytes are no multiple of 32}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x8xf32>) a(%a : !tile) b(%b : !narrow) -> vector<64x8xf32>
  return
}

// -----

!tile = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @callers_buffer(%acc: vector<64x64xf32>, %a0: !tile) {
  %a = "mosaic_gpu.with_transforms"(%a0) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!tile) -> !tile
  %b = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !tile
  // expected-error @below {{the kernel does not allocate the 64x64 f16 SMEM buffer itself}}
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !tile) b(%b : !tile) -> vector<64x64xf32>
  return
}
