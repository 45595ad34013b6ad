// Runs a launch on the simulator, block after block.
//
// PTO gives each thread its own on-chip memories, so each core of a block is a thread. They take
// turns, each running until it has to wait: every run is the same, and a core gets as far ahead of
// the others as its signals allow.
#pragma once

#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "csrc/common/ascend/simulator/core.h"

namespace tilewright::ascend::simulator {

class Turns {
 public:
  void begin(int core) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return running_ == core; });
  }

  // False if a whole round has gone by in which no core could go on.
  bool await(int core, const std::function<bool()>& ready) {
    for (stalls_ = 0; !ready(); ++stalls_) {
      if (stalls_ > kCores) return false;
      pass();
      begin(core);
    }
    stalls_ = 0;
    return true;
  }

  void end(int core) {
    ended_[core] = true;
    stalls_ = 0;
    if (!std::ranges::all_of(ended_, std::identity())) pass();
  }

 private:
  void pass() {
    const std::lock_guard lock(mutex_);
    do running_ = (running_ + 1) % kCores;
    while (ended_[running_]);
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  int running_ = 0, stalls_ = 0;
  std::array<bool, kCores> ended_{};
};

void run_block(Launch& launch, int block, auto on_cube, auto on_vector) {
  Turns turns;
  std::vector<Core> cores;
  cores.reserve(kCores);
  for (int core = 0; core < kCores; ++core) {
    const auto await = [&turns, core](auto ready) { return turns.await(core, ready); };
    cores.emplace_back(launch, block, core, cores.data(), await);
  }
  std::vector<std::thread> threads;
  for (int core = 0; core < kCores; ++core) {
    threads.emplace_back([&, core] {
      turns.begin(core);
      cores[core].make_current();
      core == 0 ? on_cube(block) : on_vector(block, core - 1);
      turns.end(core);
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (Core& core : cores) core.check_leftovers();
}

// Throws the first fault that the launch shows.
void run(std::string_view kernel, int blocks, auto on_cube, auto on_vector) {
  Launch launch;
  for (int block = 0; block < blocks; ++block) run_block(launch, block, on_cube, on_vector);
  if (!launch.fault.empty()) throw std::runtime_error(std::format("{}: {}", kernel, launch.fault));
}

}  // namespace tilewright::ascend::simulator
