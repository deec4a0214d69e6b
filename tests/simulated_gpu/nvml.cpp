// NVML, as far as torch and the health check ask it. It ignores CUDA_VISIBLE_DEVICES, and counts whole GPUs.
// Functions that are missing here are "not found" to nvidia-ml-py, as with a driver that lacks them.
#include <cstring>

#include "device.h"

using namespace simulated;

namespace {

enum Result { success = 0, invalid_argument = 2, not_supported = 3, not_found = 6 };

// A GPU's number from 1, since a handle is never null. That of its MIG instance has this bit too.
using Handle = intptr_t;
constexpr Handle instance_bit = 1 << 8;

// A MIG instance has no counters of its own.
template <class T>
Result answer(Handle gpu, T* result, T value) {
  return gpu & instance_bit ? not_supported : (*result = value, success);
}

}  // namespace

EXPORT Result nvmlInit() { return success; }
EXPORT Result nvmlInit_v2() { return success; }
EXPORT Result nvmlInitWithFlags(unsigned) { return success; }
EXPORT Result nvmlShutdown() { return success; }
EXPORT const char* nvmlErrorString(Result) { return "an error of the simulated NVML"; }
EXPORT Result nvmlDeviceGetCount_v2(unsigned* count) { return *count = machine_gpus(), success; }

EXPORT Result nvmlDeviceGetHandleByIndex_v2(int index, Handle* gpu) {
  return index < machine_gpus() ? (*gpu = index + 1, success) : invalid_argument;
}

EXPORT Result nvmlDeviceGetHandleByUUID(const char* uuid, Handle* gpu) {
  bool mig = setting("SIMULATED_MIG", 0);  // CUDA's UUID is then the instance's
  for (int number = 0; number < machine_gpus(); number++)
    if (uuid == (mig ? "MIG-" : "GPU-") + uuid_of(number)) return *gpu = (number + 1) | mig * instance_bit, success;
  return not_found;
}

// torch's allocator asks these two for its message when memory runs out, and looks the next three up beforehand.
EXPORT Result nvmlDeviceGetHandleByPciBusId_v2(const char*, Handle* gpu) { return *gpu = 1, success; }
EXPORT Result nvmlDeviceGetComputeRunningProcesses(Handle, unsigned* count, void*) { return *count = 0, success; }
EXPORT Result nvmlDeviceGetNvLinkRemoteDeviceType() { return not_supported; }
EXPORT Result nvmlDeviceGetNvLinkRemotePciInfo_v2() { return not_supported; }
EXPORT Result nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = CUDART_VERSION, success; }

EXPORT Result nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle instance, Handle* gpu) {
  return instance & instance_bit ? (*gpu = instance - instance_bit, success) : invalid_argument;
}

EXPORT Result nvmlDeviceGetUtilizationRates(Handle gpu, unsigned* compute_and_memory) {
  compute_and_memory[1] = 0;
  return answer(gpu, compute_and_memory, 0u);
}

EXPORT Result nvmlDeviceGetTotalEccErrors(Handle gpu, int, int, unsigned long long* errors) {
  return answer(gpu, errors, 0ull);
}

EXPORT Result nvmlDeviceGetRemappedRows(Handle gpu, unsigned* corrected, unsigned* uncorrected, unsigned* pending,
                                        unsigned* failed) {
  *uncorrected = *pending = *failed = 0;
  return answer(gpu, corrected, 0u);
}

// As in CUDA 14, there is no ...ThrottleReasons.
EXPORT Result nvmlDeviceGetCurrentClocksEventReasons(Handle gpu, unsigned long long* reasons) {
  return answer(gpu, reasons, 0ull);
}
