// Host side of a kernel launch: errors, the device, clusters and programmatic dependent launch.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace tilewright {

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  throw std::runtime_error(std::string("tilewright: ") + what + ": " + cudaGetErrorString(status));
}

// Makes a device current for one scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "reading the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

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
  };

  Kernel(Function function, Shape shape, int device)
      : function_(reinterpret_cast<const void*>(function)), shape_(shape), device_(device) {
    if (shape.blocks > INT32_MAX) throw std::length_error("tilewright: the grid is too large");
    const DeviceGuard guard(device);
    if (shape.shared_bytes > 0) allow_all_shared_memory();
    if (shape.cluster > kPortableCluster) {
      check(cudaFuncSetAttribute(function_, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allowing a large cluster");
    }
  }

  void launch(const Params& params, uintptr_t stream) const {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1] = cluster_attribute();
    cudaLaunchConfig_t config = configure(attributes, is_clustered() ? 2 : 1);
    config.stream = reinterpret_cast<cudaStream_t>(stream);

    const DeviceGuard guard(device_);
    void* arguments[] = {const_cast<Params*>(&params)};
    check(cudaLaunchKernelExC(&config, function_, arguments), "launching a kernel");
  }

  // How many clusters, or lone blocks, the device can run at once.
  int resident_clusters() const {
    const DeviceGuard guard(device_);
    int count = 0, processors = 1;
    if (is_clustered()) {
      cudaLaunchAttribute cluster = cluster_attribute();
      const cudaLaunchConfig_t config = configure(&cluster, 1);
      check(cudaOccupancyMaxActiveClusters(&count, function_, &config), "counting clusters");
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

  cudaLaunchAttribute cluster_attribute() const {
    cudaLaunchAttribute attribute = {};
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(shape_.cluster), unsigned(shape_.layers), 1};
    return attribute;
  }

  cudaLaunchConfig_t configure(cudaLaunchAttribute* attributes, int count) const {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(shape_.blocks, shape_.layers);
    config.blockDim = dim3(shape_.threads);
    config.dynamicSmemBytes = shape_.shared_bytes;
    config.attrs = attributes;
    config.numAttrs = count;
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
  Shape shape_;
  int device_;
};

}  // namespace tilewright
