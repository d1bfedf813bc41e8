// RUN: not mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics 2>&1 > /dev/null \
// RUN:   | FileCheck %s --implicit-check-not=error:

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<32x64xf16, #gpu.address_space<workgroup>>
func.func @every_way_to_point_at_a_line(%acc: vector<64x64xf32>, %a: !a, %b: !b) {
  // expected-error @+1 {{disagree on K}}
  %0 = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  %1 = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>  // expected-error {{on K}}
  %2 = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  // expected-error-re @above {{the LHS is {{[0-9]+}}x64}}
  return
}

// -----

!a = memref<64x64xf16, #gpu.address_space<workgroup>>
!b = memref<32x64xf16, #gpu.address_space<workgroup>>
func.func @unexpected(%acc: vector<64x64xf32>, %a: !a, %b: !b) {
  // CHECK: verify-diagnostics.mlir:[[@LINE+1]]:8: error: unexpected error: the operands
  %r = mosaic_gpu.wgmma accumulator(%acc : vector<64x64xf32>) a(%a : !a) b(%b : !b) -> vector<64x64xf32>
  return
}

// -----

func.func @missing() {
  // CHECK: verify-diagnostics.mlir:[[@LINE+1]]: error: expected warning "anything" was not
  // expected-warning @below {{anything}}
  return
}
