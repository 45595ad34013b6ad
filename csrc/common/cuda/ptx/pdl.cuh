// Programmatic dependent launch (PDL): a kernel starts while the one ahead of it still runs.
#pragma once

namespace tilewright {

// Lets the next kernel in the stream start, once every block has called this or ended.
__device__ __forceinline__ void pdl_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once the kernels ahead in the stream have ended and their writes are visible.
__device__ __forceinline__ void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace tilewright
