#include <climits>
#include <stdexcept>

#include "cuda/fits.h"
#include "cuda/runtime.h"

namespace monofast::cuda {
namespace {

constexpr int kSharedWithoutOptIn = 48 * 1024;

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "start");
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "start");
#endif
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

// Built for the same architectures as the other kernels, so it loads if and only if they do.
__global__ void canary_kernel() {}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or a later call would report it again
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) {
  static auto* const get_context = driver_function<int(void**)>("cuCtxGetCurrent");
  static auto* const set_context = driver_function<int(void*)>("cuCtxSetCurrent");
  int current = 0;
  check(cudaGetDevice(&current), "read the current device");
  get_context(&previous_);
  if (previous_ && current == device) return;
  check(cudaSetDevice(device), "select the device");
  restore_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (restore_) restore_(previous_);
}

// The runtime caches these attributes, so asking on every call is cheap.
DeviceLimits device_limits(int device) {
  return {attribute(cudaDevAttrMultiProcessorCount, device),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          attribute(cudaDevAttrReservedSharedMemoryPerBlock, device)};
}

std::string unusable(int device) {
  try {
    const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
    const std::string capability = std::to_string(major) + "." + std::to_string(minor);
    if (major < 8) return "they need compute capability 8.0, and this card has " + capability;
    DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(canary_kernel)),
          ("load them (build with TORCH_CUDA_ARCH_LIST=" + capability + ")").c_str());
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

void prepare_launch(int device, const void* kernel, const Grid& grid) {
  if (grid.blocks > INT_MAX) throw std::length_error("too many blocks for one CUDA launch");
  if (grid.shared_bytes <= kSharedWithoutOptIn) return;
  // Always the maximum, so that one thread cannot lower the limit under another's launch.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
        "raise a kernel's shared-memory limit");
}

}  // namespace monofast::cuda
