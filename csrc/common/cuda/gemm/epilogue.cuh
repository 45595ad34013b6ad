// From a thread's accumulators to its part of the output. Every kernel ends here, so all round
// alike.
//
// Types, strides and options are read at run time, once for a whole patch of values. One compiled
// kernel thus serves every output and epilogue.
#pragma once

#include <climits>

#include "csrc/common/cuda/gemm/bytes.cuh"

namespace tilewright::gemm {

// The places of a thread's values: `kRows` rows, each with `kPairs` pairs of neighbours.
template <int kRowCount, int kRowStep, int kPairs, int kPairStep>
struct Patch {
  static constexpr int kRows = kRowCount, kColumns = 2 * kPairs;

  int batch, first_row, first_column;
  int end_column = INT_MAX;  // of its tile, if the patch may reach past that

  __device__ int row(int i) const { return first_row + i * kRowStep; }
  __device__ int column(int j) const { return first_column + offset(j); }
  __device__ static constexpr int offset(int j) { return j / 2 * kPairStep + j % 2; }
};

template <class T, int kRows, int kColumns, class Visit>
__device__ __forceinline__ void for_each(T (&values)[kRows][kColumns], Visit visit) {
  unrolled<kRows>([&](int i) { unrolled<kColumns>([&](int j) { visit(values[i][j], i, j); }); });
}

// Calls `visit` with `data` as a pointer to `type`, which is one that a `Value` is made from or
// rounded to. Bytes count only if `kBytes`.
template <class Value, bool kBytes = false, class Visit>
__device__ __forceinline__ void with_type(const void* data, Type type, Visit visit) {
  void* address = const_cast<void*>(data);
  if constexpr (kBytes && !std::is_same_v<Value, double>) {
    if (type == Type::kI8) return visit(static_cast<int8_t*>(address));
    if (type == Type::kU8) return visit(static_cast<uint8_t*>(address));
  }
  if constexpr (kBytes && std::is_same_v<Value, float>) {
    if (type == Type::kE4m3) return visit(static_cast<e4m3*>(address));
    if (type == Type::kE5m2) return visit(static_cast<e5m2*>(address));
  }
  if constexpr (std::is_same_v<Value, float>) {
    if (type == Type::kBf16) return visit(static_cast<bf16*>(address));
    if (type == Type::kF16) return visit(static_cast<fp16*>(address));
  }
  if constexpr (std::is_same_v<Value, double>) {
    if (type == Type::kF32) return visit(static_cast<float*>(address));
  }
  visit(static_cast<Value*>(address));
}

// The compiler may not fuse these, or two kernels might round differently. Integers wrap.
__device__ __forceinline__ float times(float x, float y) { return __fmul_rn(x, y); }
__device__ __forceinline__ double times(double x, double y) { return __dmul_rn(x, y); }
__device__ __forceinline__ int times(int x, int y) { return uint32_t(x) * uint32_t(y); }
__device__ __forceinline__ float plus(float x, float y) { return __fadd_rn(x, y); }
__device__ __forceinline__ double plus(double x, double y) { return __dadd_rn(x, y); }
__device__ __forceinline__ int plus(int x, int y) { return uint32_t(x) + uint32_t(y); }

__device__ __forceinline__ float gelu(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
__device__ __forceinline__ float silu(float x) {
  float gate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(gate) : "f"(1.0f + exp2_fast(x * -1.44269504f)));
  return x * gate;
}
__device__ __noinline__ inline double gelu(double x) { return x * normcdf(x); }
__device__ __noinline__ inline double silu(double x) { return x / (1.0 + exp(-x)); }

// Calls `visit` with an activation, as a function.
template <class Value, class Visit>
__device__ __forceinline__ void with_activation(Activation activation, Visit visit) {
  if (activation == Activation::kNone) return visit([](Value x) { return x; });
  if (activation == Activation::kRelu) return visit([](Value x) { return x < 0 ? 0 : x; });
  if (activation == Activation::kSilu) return visit([](Value x) { return silu(x); });
  visit([](Value x) { return gelu(x); });
}

// The epilogue of one patch, in `Value`s. Places past the output's edge read its last row or
// column, and are not written. It knows 8-bit results only if `kBytes`.
template <class Value, class Places, bool kBytes = false>
class Epilogue {
  static constexpr int kRows = Places::kRows, kColumns = Places::kColumns;

 public:
  Value values[kRows][kColumns];

  template <class Acc>
  __device__ __forceinline__ Epilogue(const Problem& p, Places places,
                                      const Acc (&acc)[kRows][kColumns])
      : p_(p), places_(places), end_(min(p.n, places.end_column)) {
    for_each(values, [&](Value& value, int i, int j) { value = Value(acc[i][j]); });
    scale();
    if (p.c.data) add_c();
    add_bias();
    if constexpr (!std::is_integral_v<Value>) activate();
  }

  __device__ __forceinline__ void write() const {
    if constexpr (kBytes) {
      if (__builtin_expect(is_byte(p_.out.type), false)) return write_bytes();
    }
    with_type<Value>(p_.out.data, p_.out.type, [&](auto* out) { write_rows(out, values); });
  }

 private:
  __device__ int row(int i) const { return min(places_.row(i), p_.m - 1); }
  __device__ int column(int j) const { return min(places_.column(j), end_ - 1); }
  __device__ int64_t row_start(const Matrix& matrix, int i) const {
    return places_.batch * matrix.batch_stride + row(i) * matrix.row_stride;
  }

  // Each leaves `target` as it is if there is no such vector.
  __device__ __forceinline__ void read_rows(Value (&target)[kRows], const Vector& vector) const {
    if (!vector.data) return;
    with_type<Value>(vector.data, vector.type, [&](const auto* data) {
      unrolled<kRows>([&](int i) { target[i] = Value(data[row(i) * vector.stride]); });
    });
  }
  __device__ __forceinline__ void read_columns(Value (&target)[kColumns],
                                               const Vector& vector) const {
    if (!vector.data) return;
    with_type<Value>(vector.data, vector.type, [&](const auto* data) {
      if (vector.stride == 1 && places_.column(kColumns - 1) < p_.n) {
        data += places_.first_column;
        unrolled<kColumns>([&](int j) { target[j] = Value(data[Places::offset(j)]); });
      } else if (vector.stride == 0) {
        unrolled<kColumns>([&](int j) { target[j] = Value(*data); });
      } else {
        unrolled<kColumns>([&](int j) { target[j] = Value(data[column(j) * vector.stride]); });
      }
    });
  }

  // The scales meet each other first, so that the transposed problem gives the same bits.
  __device__ __forceinline__ void scale() {
    if (!std::is_integral_v<Value> && (p_.row_scale.data || p_.column_scale.data)) {
      Value rows[kRows], columns[kColumns];
      unrolled<kRows>([&](int i) { rows[i] = 1; });
      unrolled<kColumns>([&](int j) { columns[j] = 1; });
      read_rows(rows, p_.row_scale);
      read_columns(columns, p_.column_scale);
      for_each(values, [&](Value& x, int i, int j) { x = times(x, times(rows[i], columns[j])); });
    }
    const Value alpha = Value(p_.alpha);
    if (alpha != 1) for_each(values, [&](Value& x, int, int) { x = times(x, alpha); });
  }

  __device__ __forceinline__ void add_c() {
    const Value beta = Value(p_.beta);
    with_type<Value>(p_.c.data, p_.c.type, [&](const auto* c) {
      for_each(values, [&](Value& x, int i, int j) {
        x = plus(x, times(beta, Value(c[row_start(p_.c, i) + column(j) * p_.c.column_stride])));
      });
    });
  }

  __device__ __forceinline__ void add_bias() {
    if (p_.column_bias.data) {
      Value columns[kColumns];
      read_columns(columns, p_.column_bias);
      for_each(values, [&](Value& x, int, int j) { x = plus(x, columns[j]); });
    } else if (p_.row_bias.data) {
      Value rows[kRows];
      read_rows(rows, p_.row_bias);
      for_each(values, [&](Value& x, int i, int) { x = plus(x, rows[i]); });
    }
  }

  __device__ __forceinline__ void activate() {
    with_activation<Value>(p_.activation, [&](auto function) {
      for_each(values, [&](Value& x, int, int) { x = function(x); });
    });
  }

  __device__ __forceinline__ void write_bytes() const {
    int bytes[kRows][kColumns];
    with_byte_rounding(p_.out.type, [&](auto round) {
      for_each(bytes, [&](int& byte, int i, int j) { byte = round(values[i][j]); });
    });
    write_rows(static_cast<uint8_t*>(p_.out.data), bytes);
  }

  template <class Out, class T>
  __device__ __forceinline__ void write_rows(Out* out, const T (&rows)[kRows][kColumns]) const {
    unrolled<kRows>([&](int i) {
      if (places_.row(i) < p_.m) write_row(out + row_start(p_.out, i), rows[i]);
    });
  }

  template <class Out, class T>
  __device__ __forceinline__ void write_row(Out* out, const T (&row)[kColumns]) const {
    struct alignas(2 * sizeof(Out)) Pair {
      Out low, high;
    };
    if (p_.writes_pairs) {
      unrolled<kColumns / 2>([&](int pair) {
        const int first = places_.column(2 * pair);
        const Pair two = {Out(row[2 * pair]), Out(row[2 * pair + 1])};
        if (first < end_) *reinterpret_cast<Pair*>(out + first) = two;
      });
    } else {
      unrolled<kColumns>([&](int j) {
        if (places_.column(j) < end_) out[places_.column(j) * p_.out.column_stride] = Out(row[j]);
      });
    }
  }

  const Problem& p_;
  const Places places_;
  const int end_;  // of the columns
};

// The type in which sums are added to each other.
template <class Acc>
using Widened = std::conditional_t<sizeof(Acc) == 2, float, Acc>;

// Runs the epilogue on a patch of sums. `write` gets the `Epilogue`, and stores its values.
template <class P, class Places, class Acc, class Write>
__device__ __forceinline__ void finish(const P& p, Places places,
                                       const Acc (&acc)[Places::kRows][Places::kColumns],
                                       Write write) {
  if constexpr (std::is_integral_v<Acc>) {
    if (p.out.type == Type::kI32) return Epilogue<int, Places>(p, places, acc).write();
  }
  using Value = std::conditional_t<std::is_same_v<Acc, double>, double, float>;
  constexpr bool kBytes = P::kHasByteResults && std::is_same_v<Value, float>;
  write(Epilogue<Value, Places, kBytes>(p, places, acc));
}

template <class P, class Places, class Acc>
__device__ __forceinline__ void finish(const P& p, Places places,
                                       const Acc (&acc)[Places::kRows][Places::kColumns]) {
  finish(p, places, acc, [](const auto& epilogue) { epilogue.write(); });
}

// Asks the L1 for what the epilogue will read of the vectors, for one row and one column.
__device__ __forceinline__ void prefetch_vectors(const Problem& p, int row, int column) {
  const auto prefetch = [](const Vector& vector, int index) {
    if (!vector.data) return;
    with_type<float>(vector.data, vector.type, [&](const auto* data) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(data + index * vector.stride));
    });
  };
  row = min(row, p.m - 1), column = min(column, p.n - 1);
  prefetch(p.row_scale, row), prefetch(p.row_bias, row);
  prefetch(p.column_scale, column), prefetch(p.column_bias, column);
}

}  // namespace tilewright::gemm
