// RUN: mosaic-opt %s --mosaic-verify --split-input-file --verify-diagnostics

func.func @one_arrival(%barriers: !llvm.ptr<3>) {
  "mosaic_gpu.initialize_barrier"(%barriers) <{arrival_count = 1 : i64, num_barriers = 1 : i32, orders_tensor_core = false}> : (!llvm.ptr<3>) -> ()
  return
}

// -----

// In a file, the loader meets this fault before the rule can.
func.func @no_arrival(%barriers: !llvm.ptr<3>) {
  // expected-error @+1 {{attribute 'arrival_count' failed to satisfy constraint}}
  "mosaic_gpu.initialize_barrier"(%barriers) <{arrival_count = 0 : i64, num_barriers = 1 : i32, orders_tensor_core = false}> : (!llvm.ptr<3>) -> ()
  return
}

// -----

// The limit of 32 is that of JAX's Python objects. The op itself lowers with any number.
func.func @many_barriers(%barriers: !llvm.ptr<3>) {
  "mosaic_gpu.initialize_barrier"(%barriers) <{arrival_count = 1 : i64, num_barriers = 33 : i32, orders_tensor_core = false}> : (!llvm.ptr<3>) -> ()
  return
}
