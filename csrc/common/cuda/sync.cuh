// Ordering between kernels, and between the blocks of a cluster.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace tilewright {

// Lets the next kernel in the stream start, once every block has called this or ended.
__device__ __forceinline__ void release_successor() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once the kernels ahead in the stream have ended and their writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where something in this block's shared memory lies in that of the cluster's `block`.
__device__ __forceinline__ uint32_t address_in(int block, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}
__device__ __forceinline__ uint32_t address_in(int block, const void* pointer) {
  return address_in(block, shared_address(pointer));
}

// `threads` of the block meet at one of its 16 barriers. Those that only reach it go straight on.
__device__ __forceinline__ void reach_meeting(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ __forceinline__ void await_meeting(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Every thread of the cluster meets here, and sees what the others wrote to their shared memory. A
// plain arrival would also wait for the thread's writes to global memory.
__device__ __forceinline__ void cluster_sync() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// Lets the copy engine see this thread's `Barrier::init`, sooner than `fence_async_proxy` would.
__device__ __forceinline__ void fence_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The two halves of a meeting that orders only `Barrier::init`, and so needs no memory fence.
__device__ __forceinline__ void cluster_announce_barriers() {
  fence_barriers();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_await_barriers() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A shared-memory barrier whose phase ends when its arrivals, and the bytes they expect, are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives on the copy in the cluster's `block`. It publishes no writes.
  __device__ void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this))
                 : "memory");
  }

  // One arrival for a whole warp, after all that its lanes did before.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of a phase; phases count from 0.
  __device__ void wait(int phase) {
    uint32_t done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          "selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(phase & 1)
          : "memory");
    } while (!done);
  }

 private:
  uint64_t state_;
};

// Reads `block`'s copy of a shared-memory address.
__device__ __forceinline__ float4 read_from(int block, uint32_t address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address_in(block, address)));
  return value;
}

// Writes to `block`'s copy of `target`, and counts the bytes on its copy of `barrier`.
__device__ __forceinline__ void send(int block, float4* target, float4 value, Barrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in(block, target)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address_in(block, &barrier))
      : "memory");
}

__device__ __forceinline__ void send(int block, void* target, uint2 value, Barrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(
          address_in(block, target)),
      "r"(value.x), "r"(value.y), "r"(address_in(block, &barrier))
      : "memory");
}

}  // namespace tilewright
