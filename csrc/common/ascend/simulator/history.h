// Who last wrote, and who has since read, each byte of a memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>

#include "csrc/common/ascend/grid.h"

namespace tilewright::ascend::simulator {

constexpr int kCores = 1 + kVectorCores, kPipes = 8;

// A vector clock: for each pipe of a block's cores, how many of its instructions are surely done.
struct Clock : std::array<uint64_t, kCores * kPipes> {
  void join(const Clock& other) { std::ranges::transform(*this, other, begin(), std::ranges::max); }
};

// One instruction: the `tick`-th of a pipe, which is counted across the block's cores.
struct Access {
  int block, pipe;
  uint64_t tick;

  bool operator==(const Access&) const = default;
};

struct Hazard {
  enum Kind { kNeverWritten, kReadAfterWrite, kWriteAfterRead, kWriteAfterWrite } kind;
  Access earlier;
};

class History {
 public:
  explicit History(bool starts_defined) : starts_defined_(starts_defined) {}

  // Records an access by an instruction that starts when all in `done` has ended.
  std::optional<Hazard> record(uintptr_t begin, uintptr_t end, bool writes, Access now,
                               const Clock& done) {
    const auto unordered = [&](const Access& earlier) {
      return earlier != now && (earlier.block != now.block || earlier.tick > done[earlier.pipe]);
    };
    std::optional<Hazard> hazard;
    for (auto span = split(begin), last = split(end); span != last; ++span) {
      auto& [writer, readers] = span->second;
      if (writer && unordered(*writer)) {
        hazard = {writes ? Hazard::kWriteAfterWrite : Hazard::kReadAfterWrite, *writer};
      }
      if (writes) {
        for (const auto& [_, reader] : readers) {
          if (unordered(reader)) hazard = {Hazard::kWriteAfterRead, reader};
        }
        span->second = {now, {}};
      } else {
        if (!writer && !starts_defined_) hazard = {Hazard::kNeverWritten, now};
        readers[{now.block, now.pipe}] = now;
      }
    }
    return hazard;
  }

 private:
  struct Span {
    std::optional<Access> writer;
    std::map<std::pair<int, int>, Access> readers;  // the latest of each block's pipes
  };
  using Spans = std::map<uintptr_t, Span>;  // each reaches to the start of the next

  Spans::iterator split(uintptr_t at) {
    const auto next = spans_.upper_bound(at);
    return spans_.try_emplace(next, at, std::prev(next)->second);
  }

  bool starts_defined_;
  Spans spans_{{0, {}}};
};

}  // namespace tilewright::ascend::simulator
