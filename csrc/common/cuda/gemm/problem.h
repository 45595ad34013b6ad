// A GEMM as the kernels see it, and what the extension asks of a kernel.
//
// Kernels live in shared libraries apart from the extension, each behind a `MakeLauncher`.
#pragma once

#include <cstdint>

namespace tilewright::gemm {

// In the order of `TYPES` in cuda/kernels.py.
enum class Type { kF64, kF32, kBf16, kF16, kE4m3, kE5m2, kI8, kU8, kI32 };

// In the order of `ACTIVATIONS` in calls.py.
enum class Activation { kNone, kRelu, kGelu, kSilu };

// In the order of `SPLIT_K_MODES` in config.py.
enum class SplitMode { kSerial, kParallel, kStreamK };

constexpr int bytes_of(Type type) {
  constexpr int kBytes[] = {8, 4, 2, 2, 1, 1, 1, 1, 4};
  return kBytes[static_cast<int>(type)];
}

// Strides count values. `data` is null if there is no such argument.
struct Matrix {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
  Type type;

  // Whether each row is contiguous, and starts on a multiple of `bytes`.
  bool has_rows_aligned_to(int bytes) const {
    const int64_t starts = (batch_stride | row_stride) * bytes_of(type);
    return column_stride == 1 && (starts | reinterpret_cast<intptr_t>(data)) % bytes == 0;
  }
};

struct Vector {
  const void* data;
  int64_t stride;
  Type type;
};

// out = activation(alpha * row_scale * column_scale * (a @ b^T) + beta * c + either bias)
struct Problem {
  int batches, m, n, k;
  Matrix a, b;  // [m, k] and [n, k]
  Matrix c, out;
  Vector row_scale, column_scale, row_bias, column_bias;
  double alpha, beta;
  Activation activation;
  bool writes_pairs;  // two neighbours in a row of `out` take one access

  // With a parallel split, part s of batch i is written as batch `s * batches + i`.
  int splits;
  SplitMode split_mode;

  // For a kernel that takes its tile at run time.
  int tile_m, tile_n, cluster_m, cluster_n;
};

// One kernel, ready for problems that differ only in their addresses, alpha and beta.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual int64_t scratch_bytes() const { return 0; }
  virtual void launch(const Problem& problem, void* scratch, uintptr_t stream) const = 0;
};

using MakeLauncher = Launcher* (*)(const Problem& problem, int device);

}  // namespace tilewright::gemm

// Exports a `MakeLauncher` called `name`, for the `Launcher` class that follows it.
#define TILEWRIGHT_GEMM(name, ...)                                                    \
  extern "C" __attribute__((visibility("default"))) tilewright::gemm::Launcher* name( \
      const tilewright::gemm::Problem& problem, int device) {                         \
    using namespace tilewright::gemm;                                                 \
    return new __VA_ARGS__(problem, device);                                          \
  }
