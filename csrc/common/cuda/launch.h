// Host side of a kernel launch: clusters and programmatic dependent launch.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "csrc/common/cuda/driver.h"

namespace tilewright {

// A kernel that takes one `Params` by value, with its launch shape on one device.
//
// It may start while the kernel ahead of it still runs, so it must call `wait_for_predecessor`
// before it touches anything that kernel might use.
template <class Params>
class Kernel {
 public:
  using Function = void (*)(Params);

  struct Shape {
    int64_t blocks;
    int threads;
    int shared_bytes = 0;
    int cluster = 1;
    int layers = 1;  // the extent along y of the grid, and of each cluster
    // Whether clusters go to the least busy group of SMs, even if their blocks must then share SMs.
    // Otherwise a kernel that starts beside another can crowd onto half of the groups.
    bool balances = false;
  };

  Kernel(Function function, Shape shape, int device)
      : function_(reinterpret_cast<const void*>(function)), shape_(shape), device_(device) {
    if (shape.blocks > INT32_MAX) throw std::length_error("tilewright: the grid is too large");
    const DeviceGuard guard(device);
    check(cudaGetKernel(&kernel_, function_), "finding a kernel");
    if (shape.shared_bytes > 0) allow_all_shared_memory();
    if (shape.cluster > kPortableCluster) {
      check(cudaFuncSetAttribute(function_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allowing a large cluster");
    }
  }

  // Through the driver, which is a tenth faster than through the runtime.
  void launch(const Params& params, uintptr_t stream) const {
    static const auto launch_kernel = TILEWRIGHT_DRIVER(cuLaunchKernelEx);
    CUlaunchAttribute attributes[3] = {{}, cluster_attribute(), {}};
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[2].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE;
    attributes[2].value.clusterSchedulingPolicyPreference =
        CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING;
    CUlaunchConfig config = configure(attributes, is_clustered() ? 2 + shape_.balances : 1);
    config.hStream = reinterpret_cast<CUstream>(stream);

    const DeviceGuard guard(device_);
    void* arguments[] = {const_cast<Params*>(&params)};
    check(launch_kernel(&config, reinterpret_cast<CUfunction>(kernel_), arguments, nullptr),
          "launching a kernel");
  }

  // How many clusters, or lone blocks, the device can run at once.
  int resident_clusters() const {
    const DeviceGuard guard(device_);
    int count = 0, processors = 1;
    if (is_clustered()) {
      CUlaunchAttribute cluster = cluster_attribute();
      const CUlaunchConfig config = configure(&cluster, 1);
      CUfunction loaded;
      check(cudaGetFuncBySymbol(&loaded, function_), "loading a kernel");
      check(TILEWRIGHT_DRIVER(cuOccupancyMaxActiveClusters)(&count, loaded, &config),
            "counting clusters");
    } else {
      check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, function_, shape_.threads,
                                                          shape_.shared_bytes),
            "counting blocks");
      check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device_),
            "counting processors");
    }
    if (!count) throw std::length_error("tilewright: the kernel does not fit on this GPU");
    return count * processors;
  }

 private:
  static constexpr int kPortableCluster = 8;

  bool is_clustered() const { return shape_.cluster * shape_.layers > 1; }

  CUlaunchAttribute cluster_attribute() const {
    CUlaunchAttribute attribute = {};
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {unsigned(shape_.cluster), unsigned(shape_.layers), 1};
    return attribute;
  }

  CUlaunchConfig configure(CUlaunchAttribute* attributes, int count) const {
    CUlaunchConfig config = {};
    config.gridDimX = shape_.blocks, config.gridDimY = shape_.layers, config.gridDimZ = 1;
    config.blockDimX = shape_.threads, config.blockDimY = config.blockDimZ = 1;
    config.sharedMemBytes = shape_.shared_bytes;
    config.attrs = attributes, config.numAttrs = count;
    return config;
  }

  // The limit belongs to the function, which launches of other shapes share.
  void allow_all_shared_memory() const {
    int most = 0;
    cudaFuncAttributes attributes;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_),
          "reading the shared-memory limit");
    check(cudaFuncGetAttributes(&attributes, function_), "loading a kernel");
    check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               most - static_cast<int>(attributes.sharedSizeBytes)),
          "raising the shared-memory limit");
  }

  const void* function_;
  cudaKernel_t kernel_;
  Shape shape_;
  int device_;
};

}  // namespace tilewright
