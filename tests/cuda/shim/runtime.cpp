// A pretend CUDA runtime with two devices. Host tensors belong to device -1, and device 0 is the
// current one, so a launch that forgets to select its device fails.
#include <map>
#include <string_view>

#include "cuda_runtime.h"

extern "C" {
// Tests read and set these through ctypes. The limits are an H100's, on few multiprocessors so
// that small inputs give each block several tiles.
int shim_capability = 9;
int shim_multiprocessors = 2;
int shim_shared_kilobytes = 228;
int shim_current_device = 0;
int64_t shim_launches = 0;
uintptr_t shim_last_stream = 0;
}

namespace {

constexpr int kHostDevice = -1, kReserved = 1024;
std::map<const void*, size_t> raised_limits;

int get_context(void** context) {
  *context = reinterpret_cast<void*>(intptr_t{shim_current_device} + 2);
  return 0;
}

int set_context(void* context) {
  shim_current_device = static_cast<int>(reinterpret_cast<intptr_t>(context) - 2);
  return 0;
}

int shared_per_block() { return shim_shared_kilobytes * 1024 - kReserved; }

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaGetDevice(int* device) {
  *device = shim_current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  shim_current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device != kHostDevice) return cudaErrorInvalidDevice;
  const int values[] = {shim_capability,      0,
                        shim_multiprocessors, shim_shared_kilobytes * 1024,
                        shared_per_block(),   kReserved};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

cudaError_t cudaFuncSetAttribute(const void* kernel, int, int value) {
  if (shim_current_device != kHostDevice) return cudaErrorInvalidDevice;
  if (value > shared_per_block()) return cudaErrorInvalidValue;
  raised_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int) {
  const std::string_view wanted = name;
  *function = wanted == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(get_context)
              : wanted == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_context)
                                            : nullptr;
  return cudaSuccess;
}

cudaError_t shim::launch(const void* kernel, dim3 grid, dim3 block, size_t shared,
                         cudaStream_t stream, const std::function<void()>& body) {
  if (shim_current_device != kHostDevice) return cudaErrorInvalidDevice;
  const size_t limit = raised_limits.count(kernel) ? raised_limits[kernel] : 48 * 1024;
  if (grid.x == 0 || shared > limit) return cudaErrorInvalidValue;
  ++shim_launches;
  shim_last_stream = reinterpret_cast<uintptr_t>(stream);
  run_grid(grid.x, block.x, shared, body);
  return cudaSuccess;
}
