// RUN: mosaic-opt %s --mosaic-legalize --verify-diagnostics -o %t.once
// RUN: FileCheck %s < %t.once

// A second run has nothing to say and nothing to change.
// RUN: mosaic-opt %t.once --mosaic-legalize -o %t.twice 2> %t.remarks
// RUN: diff %t.once %t.twice
// RUN: FileCheck %s --check-prefix=SILENT --allow-empty < %t.remarks
// SILENT-NOT: remark

// CHECK-LABEL: @padded_and_reswizzled
// CHECK: swizzle<32 : i32>{{.*}}memref<128x64xf16
// CHECK: tcgen05_mma{{.*}}(memref<128x64xf32, #mosaic_gpu.tmem>, memref<128x64xf16,
!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<128x64xf16, #gpu.address_space<workgroup>>
!acc = memref<64x64xf32, #mosaic_gpu.tmem>
!meta = memref<128x64xi2, #mosaic_gpu.tmem>
!tmem = memref<128x40xi32, #mosaic_gpu.tmem>
!cell = memref<i32, #gpu.address_space<workgroup>>
func.func @padded_and_reswizzled(%p: i1, %x: vector<64x64xf16>) {
  %c1 = arith.constant 1 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 27652 : i32
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %a = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !a
    %b = "mosaic_gpu.slice_smem"() <{offset = 8192 : i32, alias_id = 2}> : () -> !b
    %cell = "mosaic_gpu.slice_smem"() <{offset = 27648 : i32}> : () -> !cell
    %tmem = "mosaic_gpu.tmem_alloc"(%cell) : (!cell) -> !tmem
    %acc = "mosaic_gpu.slice_tmem"(%tmem) <{offset = 0 : i32, alias_id = 1}> : (!tmem) -> !acc
    %meta = "mosaic_gpu.slice_tmem"(%tmem) <{offset = 32 : i32, alias_id = 2}> : (!tmem) -> !meta
    %unswizzled = "mosaic_gpu.with_transforms"(%a) <{transforms = [#mosaic_gpu.tile<[8, 8]>]}> : (!a) -> !a
    "mosaic_gpu.vector_store"(%x, %unswizzled) : (vector<64x64xf16>, !a) -> ()
    // expected-remark @below {{from M=64 to M=128}}
    // expected-remark @below {{to the 32-byte swizzle}}
    "mosaic_gpu.tcgen05_mma"(%acc, %unswizzled, %b, %p, %meta) <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}> : (!acc, !a, !b, i1, !meta) -> ()
    gpu.terminator
  }
  return
}
