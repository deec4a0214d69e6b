// The CUDA runtime and driver: devices, errors, memory, and the launch of compiled kernels.
// "Device" memory is host memory, counted against a size of its own in each process.
#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <unordered_map>
#include <vector>

#include "device.h"

using namespace simulated;

namespace {

struct Allocation {
  size_t bytes;
  cudaMemoryType type;
  int device;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Allocation> allocations;
  std::map<int, long> used_bytes;
};

Memory& memory = *new Memory;
std::atomic<unsigned> devices_with_context{0};
thread_local int device_of_thread = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string not_supported;
thread_local cudaStream_t configured_stream;

auto& kernel_names() {
  static auto& names = *new std::unordered_map<const void*, const char*>;
  return names;
}

std::vector<int> read_visible_devices() {
  std::vector<int> visible;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream numbers(listed ? listed : "0,1,2,3,4,5,6,7");
  for (int number; numbers >> number && 0 <= number && number < machine_gpus(); numbers.ignore())
    visible.push_back(number);
  if (setting("SIMULATED_MIG", 0) && visible.size() > 1) visible.resize(1);  // CUDA then sees one instance
  return visible;
}

// As in CUDA, the variable is read once, at the first call.
const std::vector<int>& visible_devices() {
  static const auto& visible = *new std::vector(read_visible_devices());
  start_device();
  return visible;
}

cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
  RETURN_IF_FAILED(lasting_error());
  devices_with_context |= 1 << device_of_thread;
  if (type == cudaMemoryTypeDevice && !reserve(device_of_thread, bytes)) return fail(cudaErrorMemoryAllocation);
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard lock(memory.mutex);
  memory.allocations[static_cast<char*>(*address)] = {bytes, type, device_of_thread};
  return cudaSuccess;
}

Allocation allocation_at(const void* address) {
  auto at = static_cast<const char*>(address);
  std::lock_guard lock(memory.mutex);
  auto found = memory.allocations.upper_bound(at);
  if (found != memory.allocations.begin() && (--found, at < found->first + found->second.bytes)) return found->second;
  return {0, cudaMemoryTypeUnregistered, -2};
}

// Operators do not come this way (see operators.cpp), so only torch.cuda._sleep's kernel is known.
cudaError_t launch_compiled(const void* function, void** arguments, cudaStream_t stream) {
  auto found = kernel_names().find(function);
  std::string name = found == kernel_names().end() ? "that has no name" : found->second;
  if (name.find("spin_kernel") == std::string::npos) {
    std::unique_ptr<char, void (*)(void*)> plain(abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), free);
    return unsupported("the kernel " + (plain ? std::string(plain.get()) : name).substr(0, 200));
  }
  std::chrono::nanoseconds length(*static_cast<int64_t*>(arguments[0]) / 2);  // cycles, at 2 GHz
  return launch(stream, [length]() -> Kernel {
    return [length, end = std::chrono::steady_clock::time_point()]() mutable {
      auto now = std::chrono::steady_clock::now();
      if (end == decltype(end)()) end = now + length;
      return now >= end;
    };
  });
}

}  // namespace

int simulated::current_device() { return device_of_thread; }
int simulated::physical_device(int device) { return visible_devices().at(device); }
int simulated::machine_gpus() { return setting("SIMULATED_GPUS", 4); }
size_t simulated::total_bytes() { return setting("SIMULATED_GPU_MB", 4096) << 20; }

std::string simulated::uuid_of(int physical) {
  return "0" + std::to_string(physical + 1) + "000000-0000-0000-0000-000000000000";
}

bool simulated::reserve(int device, long bytes) {
  std::lock_guard lock(memory.mutex);
  if (memory.used_bytes[device] + bytes > static_cast<long>(total_bytes())) return false;
  memory.used_bytes[device] += bytes;
  return true;
}

cudaError_t simulated::fail(cudaError_t error) {
  if (error) last_error = error;
  return error;
}

cudaError_t simulated::unsupported(const std::string& what) {
  not_supported = "the simulated GPU does not support " + what;
  fprintf(stderr, "%s\n", not_supported.c_str());
  return fail(cudaErrorNotSupported);
}

// --- Errors

EXPORT cudaError_t cudaPeekAtLastError() { return lasting_error() ? lasting_error() : last_error; }

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorNotSupported: return not_supported.c_str();
    default: return "a call that the simulated GPU lacks, or was given bad arguments";
  }
}

// --- Devices

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_devices().size();
  if (lasting_error() == cudaErrorInitializationError) return fail(lasting_error());
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return visible_devices().empty() ? fail(cudaErrorNoDevice) : cudaSuccess;
}

EXPORT cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= static_cast<int>(visible_devices().size())) return fail(cudaErrorInvalidDevice);
  device_of_thread = device;
  devices_with_context |= 1 << device;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Simulated GPU");
  p.uuid.bytes[0] = physical_device(device) + 1;
  p.major = 9, p.totalGlobalMem = total_bytes(), p.sharedMemPerBlock = 48 << 10, p.warpSize = 32;
  p.multiProcessorCount = 132, p.maxThreadsPerBlock = 1024, p.maxThreadsPerMultiProcessor = 2048;
  for (int axis : {0, 1, 2}) p.maxThreadsDim[axis] = 1024, p.maxGridSize[axis] = 65535;
  return cudaSuccess;
}

EXPORT cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1, cudaSuccess; }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return *least = 0, *greatest = -3, cudaSuccess;
}

// --- The driver, whose results are plain numbers here: 0 is success, 3 "not initialized", 801 "not supported"

EXPORT int cuInit(unsigned) { return visible_devices(), 0; }
EXPORT int cuDeviceGetCount(int* count) { return has_started() ? (*count = visible_devices().size(), 0) : 3; }
EXPORT int cuCtxGetCurrent(void** context) { return *context = &memory, 0; }
EXPORT int cuLogsRegisterCallback(void*, void*, void** handle) { return *handle = &memory, 0; }  // nothing is logged
EXPORT int cuLogsUnregisterCallback(void*) { return 0; }

EXPORT int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
  return *active = devices_with_context >> device & 1, 0;
}

// torch looks up every function that it may call at once, so one that is missing must fail only when it is called.
EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* found) {
  static std::vector<std::string> missing;
  static const auto refusals = []<size_t... n>(std::index_sequence<n...>) {
    return std::array{+[] { return int(unsupported(missing[n])); }...};
  }(std::make_index_sequence<128>());
  if (!(*function = dlsym(RTLD_DEFAULT, name))) {
    std::lock_guard lock(memory.mutex);
    size_t number = std::find(missing.begin(), missing.end(), name) - missing.begin();
    if (number == missing.size()) missing.push_back(name);
    *function = reinterpret_cast<void*>(refusals.at(number));
  }
  if (found) *found = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// No module can be loaded, so Triton's kernels cannot run. Tests of its launchers pass 1, for a kernel that is empty.
EXPORT int cuLaunchKernel(uintptr_t function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          cudaStream_t stream, void**, void**) {
  return function == 1 ? launch_once(stream, [] {}) : unsupported("kernels launched through the driver");
}

// --- Memory

EXPORT cudaError_t cudaMalloc(void** address, size_t bytes) { return allocate(address, bytes, cudaMemoryTypeDevice); }

EXPORT cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, cudaMemoryTypeHost);
}

EXPORT cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  RETURN_IF_FAILED(cudaDeviceSynchronize());  // so it waits behind a collective that is stuck
  Allocation freed = allocation_at(address);
  if (freed.type == cudaMemoryTypeDevice) reserve(freed.device, -static_cast<long>(freed.bytes));
  std::lock_guard lock(memory.mutex);
  memory.allocations.erase(static_cast<char*>(address));
  munmap(address, freed.bytes + 1);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

EXPORT cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total) {
  RETURN_IF_FAILED(lasting_error());
  std::lock_guard lock(memory.mutex);
  *total = total_bytes();
  *free_bytes = *total - memory.used_bytes[device_of_thread];
  return cudaSuccess;
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Allocation found = allocation_at(address);
  *attributes = {found.type, found.device};
  return cudaSuccess;
}

// Only a copy between device and pinned memory returns at once. One from pageable memory is staged first.
EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  RETURN_IF_FAILED(lasting_error());
  if (allocation_at(from).type == cudaMemoryTypeUnregistered) {
    std::string staged(static_cast<const char*>(from), bytes);
    return launch_once(stream, [to, staged = std::move(staged)] { memcpy(to, staged.data(), staged.size()); });
  }
  RETURN_IF_FAILED(launch_once(stream, [=] { memmove(to, from, bytes); }));
  return allocation_at(to).type == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  RETURN_IF_FAILED(cudaMemcpyAsync(to, from, bytes, kind, nullptr));
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return launch_once(stream, [=] { memset(to, value, bytes); });
}

// --- What nvcc's code calls, to register and launch kernels

EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

EXPORT void __cudaRegisterFatBinaryEnd(void**) {}
EXPORT void __cudaUnregisterFatBinary(void**) {}
EXPORT void __cudaRegisterVar() {}
EXPORT void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return configured_stream = stream, 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = configured_stream, cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return *kernel = function, cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch_compiled(function, arguments, stream);
}

EXPORT cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch_compiled(function, arguments, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return launch_compiled(function, arguments, config->stream);
}
