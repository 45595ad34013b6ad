// launch.h on a stand-in for the CUDA runtime, whose device holds clusters of up to 4 blocks.
#include <pybind11/pybind11.h>

#include <string_view>

#include "csrc/common/cuda/host/binding.h"
#include "csrc/common/cuda/host/launch.h"

namespace {

// A driver has two ways to say no: a count of 0, and an error.
CUresult count_clusters(int* count, CUfunction, const CUlaunchConfig* config) {
  const auto cluster = config->attrs[0].value.clusterDim;
  const int blocks = cluster.x * cluster.y;
  if (blocks > 8) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  *count = 4 / blocks;
  return CUDA_SUCCESS;
}

void prepare(int cluster, int layers) {
  tilewright::Kernel<int>([](int) {}, {cluster, 128, 0, cluster, layers});
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  if (std::string_view(name) != "cuOccupancyMaxActiveClusters") return cudaErrorSymbolNotFound;
  *function = reinterpret_cast<void*>(count_clusters);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int*) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int*, cudaDeviceAttr, int) { return cudaSuccess; }
cudaError_t cudaGetKernel(cudaKernel_t*, const void*) { return cudaSuccess; }
cudaError_t cudaGetFuncBySymbol(cudaFunction_t*, const void*) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int*, const void*, int, size_t) {
  return cudaSuccess;
}

PYBIND11_MODULE(small_device, module) {
  tilewright::translate_refusals();
  module.def("prepare", &prepare);
}
