// One sound kernel, and one for each fault that ptxas_test.py looks for.

__global__ void sound(float* x) { *x = 1; }

// The bounds leave each thread 32 registers.
template <int kCount>
__global__ void __launch_bounds__(1024, 2) spilling(volatile float* x) {
  float held[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] = held[i];
}
template __global__ void spilling<64>(volatile float*);

// Reads the accumulator while a wgmma is in flight.
__global__ void serialised(float* x, unsigned long long descriptor) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "l"(descriptor));
    x[i] = d[0];
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  x[2] = d[0] + d[1] + d[2] + d[3];
}

// With no launch bounds, ptxas cannot tell how many registers the kernel starts with.
__global__ void unbounded() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
