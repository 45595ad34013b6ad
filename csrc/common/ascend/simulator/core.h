// Watches one core for the faults that PTO's simulator lets through.
//
// The simulator runs each instruction to its end before the next, so it needs no flags. Here flags,
// barriers and signals carry vector clocks. Two accesses to a byte, one of them a write, that no
// chain of these orders are a fault, whatever order they happened to run in.
#pragma once

#include <deque>
#include <format>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "csrc/common/ascend/simulator/history.h"

namespace tilewright::ascend::simulator {

// What the cores of a launch share. A fault stops nothing: the first is reported at the end.
struct Launch {
  History global_memory{true};
  std::string fault;
};

class Core {
 public:
  // Core 0 is the cube. `await` lets the other cores run until a condition holds, or never will.
  using Await = std::function<bool(std::function<bool()>)>;

  Core(Launch& launch, int block, int index, Core* cores, Await await)
      : launch_(launch), block_(block), index_(index), cores_(cores), await_(std::move(await)) {}

  static Core& current() { return *current_; }
  void make_current() { current_ = this; }

  void require(bool condition, std::string_view fault) {
    if (!condition) report(fault);
  }

  void barrier(int pipe) { done_[pipe] = through(pipe); }

  void set(int from, int to, int event) {
    require(0 <= event && event < kEvents, "an event id is out of range");
    require(flags_.emplace(std::array{from, to, event}, through(from)).second,
            "a flag is set twice with no wait between");
  }

  void wait(int from, int to, int event) {
    const auto flag = flags_.extract({from, to, event});
    if (!flag) return report("a wait has no set, and would hang");
    done_[to].join(flag.mapped());
  }

  void send(int pipe, int flag) {
    for_each_peer([&](int peer) {
      auto& queue = cores_[peer].signals_[{index_, flag}];
      queue.push_back(through(pipe));
      require(queue.size() <= kMaxPendingSignals, "a signal's counter overflows");
    });
  }

  // The scalar unit waits, and with it every later instruction.
  void receive(int flag) {
    for_each_peer([&](int peer) {
      auto& queue = signals_[{peer, flag}];
      if (!await_([&] { return !queue.empty(); })) return report("the cores deadlock");
      for (Clock& clock : done_) clock.join(queue.front());
      queue.pop_front();
    });
  }

  template <class Written, class... Read>
  void compute(int pipe, Written& written, Read&... read) {
    ++issued_[pipe];
    (touch_tile(pipe, read, false), ...);
    touch_tile(pipe, written, true);
  }

  template <class Tile, class Global>
  void load(int pipe, Tile& tile, Global& source) {
    ++issued_[pipe];
    touch_global(pipe, source, false);
    touch_tile(pipe, tile, true);
  }

  template <class Global, class Tile>
  void store(int pipe, Global& destination, Tile& tile) {
    ++issued_[pipe];
    touch_tile(pipe, tile, false);
    touch_global(pipe, destination, true);
  }

  void check_leftovers() {
    require(flags_.empty(), "a flag is left set");
    for (const auto& [_, queue] : signals_) require(queue.empty(), "a signal is never received");
  }

 private:
  static constexpr int kEvents = 8;
  static constexpr size_t kMaxPendingSignals = 15;

  int own(int pipe) const { return index_ * kPipes + pipe; }

  // What is done once all that a pipe has been given so far is.
  Clock through(int pipe) const {
    Clock clock = done_[pipe];
    clock[own(pipe)] = issued_[pipe];
    return clock;
  }

  void for_each_peer(auto visit) {
    for (int other = 0; other < kCores; ++other) {
      if ((other == 0) != (index_ == 0)) visit(other);
    }
  }

  static uintptr_t start(auto& data) { return reinterpret_cast<uintptr_t>(data.data()); }
  static size_t bytes(auto& tile) { return tile.Numel * sizeof(*tile.data()); }

  void touch_tile(int pipe, auto& tile, bool writes) {
    touch(local_memory_, pipe, start(tile), bytes(tile), writes);
  }

  template <class Global>
  void touch_global(int pipe, Global& matrix, bool writes) {
    const int outer = Global::layout == pto::Layout::DN ? 4 : 3, inner = 7 - outer;
    const size_t size = sizeof(*matrix.data());
    size_t lines = matrix.GetShape(outer), length = matrix.GetShape(inner) * size;
    const size_t stride = matrix.GetStride(outer) * size;
    if (stride == length) length *= std::exchange(lines, 1);
    for (size_t line = 0; line < lines; ++line) {
      touch(launch_.global_memory, pipe, start(matrix) + line * stride, length, writes);
    }
  }

  void touch(History& memory, int pipe, uintptr_t at, size_t size, bool writes) {
    const Access now{block_, own(pipe), issued_[pipe]};
    const auto hazard = memory.record(at, at + size, writes, now, done_[pipe]);
    if (!hazard) return;
    const auto what = &memory == &local_memory_ ? "a tile" : "global memory";
    if (hazard->kind == Hazard::kNeverWritten) {
      return report(std::format("{} reads {} that was never written", kPipeNames[pipe], what));
    }
    const Access& earlier = hazard->earlier;
    report(std::format("{} {} {} that {} of {} may still be {}", kPipeNames[pipe],
                       writes ? "overwrites" : "reads", what, kPipeNames[earlier.pipe % kPipes],
                       name(earlier.block, earlier.pipe / kPipes),
                       hazard->kind == Hazard::kWriteAfterRead ? "reading" : "writing"));
  }

  static std::string name(int block, int core) {
    return core ? std::format("vector {} of block {}", core - 1, block)
                : std::format("the cube of block {}", block);
  }

  void report(std::string_view fault) {
    if (launch_.fault.empty())
      launch_.fault = std::format("on {}, {}", name(block_, index_), fault);
  }

  static constexpr const char* kPipeNames[] = {"S", "V", "MTE1", "MTE2", "MTE3", "M", "ALL", "FIX"};
  static inline thread_local Core* current_ = nullptr;

  Launch& launch_;
  int block_, index_;
  Core* cores_;
  Await await_;
  History local_memory_{false};
  std::array<uint64_t, kPipes> issued_{};
  std::array<Clock, kPipes> done_{};  // before the next instruction of each pipe starts
  std::map<std::array<int, 3>, Clock> flags_;
  std::map<std::pair<int, int>, std::deque<Clock>> signals_;  // by sender and flag
};

}  // namespace tilewright::ascend::simulator
