// A GEMM whose b is the records of ops/gemm/int4/layout.py.
#pragma once

#include <memory>
#include <utility>

#include "csrc/common/cuda/gemm/launcher.h"
#include "csrc/common/cuda/host/launch.h"

namespace tilewright::gemm::w4 {

// A record has one step of K for one slab of columns: their codes, scales, and zeros if any.
constexpr int kStepK = 128, kSlabColumns = 64;
constexpr int kCodeBytes = kStepK * kSlabColumns / 2;

struct Layout {
  int groups;  // in a step: 1, 2 or 4
  bool has_zeros;

  constexpr int zeros_at() const { return kCodeBytes + 2 * groups * kSlabColumns; }
  constexpr int record_bytes() const { return zeros_at() + has_zeros * groups * kSlabColumns; }
};

struct Problem : gemm::Problem {
  static constexpr bool kHasByteResults = false;

  Layout layout;
  bool is_persistent;
  int blocks_per_sm;  // of a kernel that is not

  // out^T = b^T a^T
  Problem transposed() const {
    Problem t = *this;
    std::swap(t.m, t.n), std::swap(t.a, t.b), std::swap(t.tile_m, t.tile_n);
    std::swap(t.out.row_stride, t.out.column_stride), std::swap(t.row_bias, t.column_bias);
    return t;
  }
};

using Launcher = std::unique_ptr<LauncherOf<Problem>>;

Launcher bf16_launcher(const Problem& p);
Launcher fp16_launcher(const Problem& p);

// Copies a into rows that TMA can read, with its columns in the weights' order.
struct Gather {
  Matrix from, to;
  const int* order;  // or null
  int m, k;
};

Kernel<Gather> gather_kernel(const Gather& gather);

}  // namespace tilewright::gemm::w4
