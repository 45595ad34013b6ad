// Named barriers, cluster barriers, mbarriers and fences.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace tilewright {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Where something in this block's shared memory lies in that of the cluster's `block`.
__device__ __forceinline__ uint32_t mapa(int block, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}
__device__ __forceinline__ uint32_t mapa(int block, const void* pointer) {
  return mapa(block, shared_address(pointer));
}

// For `threads` of the block, at one of its 16 named barriers. Those that arrive go straight on.
__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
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

// Lets TMA see this thread's `Mbarrier::init`, sooner than `fence_async_proxy` would.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The two halves of a cluster barrier that orders only `Mbarrier::init`, and so needs no memory
// fence.
__device__ __forceinline__ void cluster_arrive_after_init() {
  fence_barrier_init();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// A shared-memory barrier whose phase ends when its arrivals, and the bytes they expect, are in.
class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For so many threads.
  __device__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(count)
                 : "memory");
  }

  // Arrives on the copy in the cluster's `block`. It publishes no writes.
  __device__ void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(block, this))
                 : "memory");
  }

  // The same, and publishes what this thread has written or seen in this block's shared memory.
  __device__ void publish_in(int block) {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    arrive_in(block);
  }

  // One arrival for a whole warp, after all that its lanes did before.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  // The same, on a barrier that counts every lane.
  __device__ void arrive_for_lanes() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(32);
  }

  // Arrives once all that this thread has started by `cp_async` has landed.
  __device__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  template <int kCount = 1>
  __device__ void arrive_and_expect_tx(uint32_t bytes) {
    if constexpr (kCount > 1) arrive(kCount - 1);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  __device__ void expect_tx(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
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

  // The same, and then it sees what other blocks sent by `st_async`.
  __device__ void wait_for_peers(int phase) {
    asm volatile(
        "{ .reg .pred p; again:"
        "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%0], %1;"
        "@!p bra again; fence.acquire.sync_restrict::shared::cluster.cluster; }" ::"r"(
            shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Lets the tensor cores and TMA see this thread's writes to shared memory. A barrier must follow.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace tilewright
