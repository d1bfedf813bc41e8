// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

!acc = memref<128x512xf32, #mosaic_gpu.tmem>
!a = memref<128x16xf16, #gpu.address_space<workgroup>>
!b = memref<16x512xf16, #gpu.address_space<workgroup>>
func.func @legal_split_n(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x128xf8E4M3FN, #gpu.address_space<workgroup>>
!b = memref<128x64xf8E5M2, #gpu.address_space<workgroup>>
!x0 = memref<128x4xf8E8M0FNU, #mosaic_gpu.tmem>
!x1 = memref<128x4xf8E8M0FNU, #mosaic_gpu.tmem>
func.func @legal_scaled(%acc: !acc, %a: !a, %b: !b, %p: i1, %x0: !x0, %x1: !x1) {
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %x0, %x1) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0>}> : (!acc, !a, !b, i1, !x0, !x1) -> ()
  return
}

// -----

// The dialect's verifier refuses this too, and the rule's error stands in for its one.
!acc = memref<48x64xf32, #mosaic_gpu.tmem>
!a = memref<48x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
func.func @m(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-error @below {{needs M to be 64 or 128, but M is 48}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

!acc = memref<128x16xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x8xf16, #gpu.address_space<workgroup>>
func.func @collective_n(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  // expected-error @below {{collective tcgen05_mma needs N to be a multiple of 32 up to 256, but N is 16}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  return
}

// -----

// K is the cause, so the rows that no swizzle divides get no error of their own.
!acc = vector<64x64xf32>
!a = memref<64x24xf16, #gpu.address_space<workgroup>>
!b = memref<24x64xf16, #gpu.address_space<workgroup>>
func.func @k(%acc: !acc, %a: !a, %b: !b) -> !acc {
  // expected-error @below {{needs K to be a multiple of 16, but K is 24}}
  %r = "mosaic_gpu.wgmma"(%acc, %a, %b) : (!acc, !a, !b) -> !acc
  return %r : !acc
}

// -----

!acc = vector<64x64xf16>
!a = memref<64x64xbf16, #gpu.address_space<workgroup>>
!b = memref<64x64xbf16, #gpu.address_space<workgroup>>
func.func @types(%acc: !acc, %a: !a, %b: !b) -> !acc {
  // expected-error @below {{accumulates bf16 operands in f32, but the accumulator is f16}}
  %r = "mosaic_gpu.wgmma"(%acc, %a, %b) : (!acc, !a, !b) -> !acc
  return %r : !acc
}

// -----

!acc = vector<64x64xi32>
!a = memref<64x64xi8, #gpu.address_space<workgroup>>
!b = memref<64x64xi8, #gpu.address_space<workgroup>>
func.func @order(%acc: !acc, %a: !a, %b: !b) -> !acc {
  // expected-error @below {{the RHS is contiguous along N}}
  %r = "mosaic_gpu.wgmma"(%acc, %a, %b) : (!acc, !a, !b) -> !acc
  return %r : !acc
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x128xf8E4M3FN, #gpu.address_space<workgroup>>
!b = memref<128x64xf8E4M3FN, #gpu.address_space<workgroup>>
!x0 = memref<128x8xf8E8M0FNU, #mosaic_gpu.tmem>
!x1 = memref<128x8xf8E8M0FNU, #mosaic_gpu.tmem>
func.func @scale_block(%acc: !acc, %a: !a, %b: !b, %p: i1, %x0: !x0, %x1: !x1) {
  // expected-error @below {{one f8E8M0FNU scale for 32 elements}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %x0, %x1) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0>}> : (!acc, !a, !b, i1, !x0, !x1) -> ()
  return
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<128x64xf16, #gpu.address_space<workgroup>>
!x0 = memref<128x128xi2, #mosaic_gpu.tmem>
func.func @metadata(%acc: !acc, %a: !a, %b: !b, %p: i1, %x0: !x0) {
  // expected-error @below {{needs 128x64 i2 metadata, but it is 128x128 i2}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p, %x0) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !x0) -> ()
  return
}

// -----

!acc = memref<128x64xf32, #mosaic_gpu.tmem>
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
!half = memref<64x32xf16, #gpu.address_space<workgroup>>
func.func @two_cta_groups(%acc: !acc, %a: !a, %b: !b, %half: !half, %p: i1) {
  // expected-note @below {{tcgen05_mma is not collective}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !b, i1) -> ()
  // expected-error @below {{a kernel needs one cta_group}}
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %half, %p) <{collective = true, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}> : (!acc, !a, !half, i1) -> ()
  return
}
