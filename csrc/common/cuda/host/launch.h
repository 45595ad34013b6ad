// Host side of a kernel launch: clusters and programmatic dependent launch.
#pragma once

#include <cstdint>
#include <string>

#include "csrc/common/cuda/host/driver.h"

namespace tilewright {

// A kernel that takes one `Params` by value, with its launch shape on one device. That device must
// be current whenever this is used: binding.h sees to it.
//
// It may start while the kernel ahead of it still runs, so it must call `pdl_wait` before it
// touches anything that kernel might use.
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

  // Throws `DoesNotFit` if the device, or its MIG slice, cannot hold even one of its clusters.
  Kernel(Function function, Shape shape)
      : Kernel(reinterpret_cast<const void*>(function), nullptr, shape) {}

  // One from a cubin. The runtime takes its handle in place of a function.
  Kernel(cudaKernel_t kernel, Shape shape) : Kernel(kernel, kernel, shape) {}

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

    void* arguments[] = {const_cast<Params*>(&params)};
    check(launch_kernel(&config, reinterpret_cast<CUfunction>(kernel_), arguments, nullptr),
          "launching a kernel");
  }

  // How many clusters, or lone blocks, the device can run at once. Throws `DoesNotFit` for none.
  int resident_clusters() const {
    if (const int count = is_clustered() ? count_clusters() : count_blocks()) return count;
    const std::string blocks =
        is_clustered() ? "a cluster of " + std::to_string(cluster_blocks()) + " blocks" : "a block";
    throw DoesNotFit("cuda:" + std::to_string(device_) + " cannot hold " + blocks + " with " +
                     std::to_string(shape_.shared_bytes) + " bytes of shared memory");
  }

 private:
  static constexpr int kPortableCluster = 8;

  Kernel(const void* function, cudaKernel_t kernel, Shape shape)
      : function_(function), kernel_(kernel), shape_(shape) {
    check(cudaGetDevice(&device_), "reading the current device");
    if (shape.blocks > INT32_MAX) throw DoesNotFit("it needs more blocks than a grid holds");
    if (!kernel) check(cudaGetKernel(&kernel_, function_), "finding a kernel");
    if (shape.shared_bytes > 0) allow_all_shared_memory();
    if (cluster_blocks() > kPortableCluster) {
      check(cudaFuncSetAttribute(function_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allowing a large cluster");
    }
    if (is_clustered()) resident_clusters();
  }

  int cluster_blocks() const { return shape_.cluster * shape_.layers; }
  bool is_clustered() const { return cluster_blocks() > 1; }

  int count_clusters() const {
    static const auto count_active = TILEWRIGHT_DRIVER(cuOccupancyMaxActiveClusters);
    CUlaunchAttribute cluster = cluster_attribute();
    CUlaunchConfig config = configure(&cluster, 1);
    config.gridDimX = shape_.cluster;  // the count is the same for any grid that is not empty
    auto loaded = reinterpret_cast<CUfunction>(kernel_);
    if (function_ != kernel_) check(cudaGetFuncBySymbol(&loaded, function_), "loading a kernel");
    int count = 0;
    const CUresult status = count_active(&count, loaded, &config);
    if (status == CUDA_ERROR_INVALID_CLUSTER_SIZE) return 0;
    check(status, "counting clusters");
    return count;
  }

  int count_blocks() const {
    int count = 0, num_sms = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, function_, shape_.threads,
                                                        shape_.shared_bytes),
          "counting blocks");
    check(cudaDeviceGetAttribute(&num_sms, cudaDevAttrMultiProcessorCount, device_),
          "counting SMs");
    return count * num_sms;
  }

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
