// RUN: mosaic-opt %s --mosaic-pad-transfers --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: @legal
// CHECK-NOT: vector_store
// CHECK: async_store_smem
!inbox = memref<64x32xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @legal(%x: vector<64x32xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 8192 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<64x32xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

// Nothing says that JAX inserts barriers, so the rewrite does.
// CHECK-LABEL: @padded
// CHECK: arith.constant 2560 : i32
// CHECK: bar.sync
// CHECK-NEXT: mosaic_gpu.vector_store
// CHECK: bar.sync
// CHECK: %[[STAGED:.*]] = "mosaic_gpu.with_transforms"{{.*}}swizzle<128 : i32>
// CHECK: "mosaic_gpu.vector_load"(%[[STAGED]])
// CHECK: offset = 0 : i32}> {mosaic_opt.padded_view} : () -> memref<128xf32
// CHECK-NEXT: %[[ALIAS:.*]] = "mosaic_gpu.with_transforms"{{.*}}swizzle<128 : i32>
// CHECK-NEXT: "mosaic_gpu.async_store_smem"(%{{.*}}, %[[ALIAS]],
!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @padded(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 2048 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-remark @below {{padded the transfer from 120 to 512 bytes; cost: 512 SMEM bytes, 0 TMEM columns}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

// A second transfer shares the staging memory and the padding.
!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @twice(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 2048 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-remark @below {{cost: 512 SMEM bytes}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    // expected-remark @below {{padded the transfer from 120 to 512 bytes; cost: 0 SMEM bytes}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

// CHECK-LABEL: @neighbour_in_the_padding
// CHECK-NOT: padded_view
// CHECK: arith.constant 120 : i32
// CHECK: mbarrier.arrive.expect_tx
// CHECK: st.async
// CHECK-NOT: async_store_smem
!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @neighbour_in_the_padding(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 2048 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    %neighbour = "mosaic_gpu.slice_smem"() <{offset = 128 : i32, alias_id = 2}> : () -> !inbox
    // expected-remark @below {{stored exactly the 120 bytes}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @padding_past_the_end(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 128 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-remark @below {{stored exactly the 120 bytes}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

// CHECK-LABEL: @staging_for_each_warpgroup
// CHECK: {mosaic_opt.scratch = 512 : i32} : () -> memref<2x128xf32
// CHECK: gpu.thread_id
!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @staging_for_each_warpgroup(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 256 : index
  %smem = arith.constant 2048 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-remark @below {{cost: 1024 SMEM bytes}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

!inbox = memref<30xi32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @signedness_unknown(%x: vector<30xi32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 2048 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-remark @below {{max compares unsigned, as in JAX, since the op has no mosaic_opt.signed}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32, atomic_type = 2 : i32}> : (vector<30xi32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}

// -----

!inbox = memref<30xf32, #gpu.address_space<workgroup>>
!barrier = memref<!mosaic_gpu.barrier, #gpu.address_space<workgroup>>
func.func @smem_is_full(%x: vector<30xf32>, %barrier: !barrier, %peer: i32) {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 232448 : i32
  gpu.launch clusters(%cx, %cy, %cz) in (%cs = %c2, %ct = %c1, %cu = %c1) blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1) dynamic_shared_memory_size %smem {
    %inbox = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !inbox
    // expected-error @below {{the kernel would need 232960 bytes of SMEM, 512 more than the 232448 of sm_100a}}
    "mosaic_gpu.async_store_smem"(%x, %inbox, %barrier, %peer) <{cluster_dim = 0 : i32}> : (vector<30xf32>, !inbox, !barrier, i32) -> ()
    gpu.terminator
  }
  return
}
