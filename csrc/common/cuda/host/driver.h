// Errors, the current device, and the driver's own functions. Those are reached through the
// runtime, so that an extension loads on a machine with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace tilewright {

// The device, or its MIG slice, cannot hold a launch of this shape. A smaller one may do. This and
// the next are thrown while a signature is prepared, so before anything is written.
struct DoesNotFit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Something that the user can mend is missing. The message says how.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline Unavailable old_driver() {
  const auto release = [](int version) {
    return "CUDA " + std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  };
  int driver = 0;  // which it stays if there is none
  cudaDriverGetVersion(&driver);
  return Unavailable(
      "its kernels need a driver for " + release(CUDART_VERSION) + ", and this machine has " +
      (driver ? "one for " + release(driver) : "none") +
      "; update the NVIDIA driver, or install tilewright from source and run "
      "`python -m tilewright build` with CUDA_HOME set to a toolkit that the driver supports");
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  if (status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver) {
    throw old_driver();
  }
  throw std::runtime_error(std::string("tilewright: ") + what + ": " + cudaGetErrorString(status));
}

// The driver and the runtime give their errors the same numbers.
inline void check(CUresult status, const char* what) {
  check(static_cast<cudaError_t>(status), what);
}

template <class Function>
Function* find_in_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  return reinterpret_cast<Function*>(function);
}

#define TILEWRIGHT_DRIVER(name) find_in_driver<decltype(name)>(#name)

// Makes a device current for one scope. That gives a new thread the context that the driver needs.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    thread_local bool has_context = false;
    check(cudaGetDevice(&previous_), "reading the current device");
    if (previous_ != device_ || !has_context) check(cudaSetDevice(device_), "selecting the device");
    has_context = true;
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

}  // namespace tilewright
