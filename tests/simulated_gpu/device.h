// What the parts of the simulated GPU share. docs/gpus.md says what it is for, and what it cannot show.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simulated {

inline long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

// Work on a stream. It is called again and again until it returns true, and must not block.
using Kernel = std::function<bool()>;
// Makes the kernel for one launch. A CUDA graph keeps this, and calls it at each replay.
using Launch = std::function<Kernel()>;

// --- streams.cpp

void start_device();
// The error with which every call fails: after a device-side assert, or in the fork of a process that used CUDA.
cudaError_t lasting_error();
bool has_started();
// Blocks while the stream's queue is full.
cudaError_t launch(cudaStream_t stream, Launch make);
// For a kernel that finishes at its first call. An exception in it is a device-side assert.
__attribute__((visibility("default"))) cudaError_t launch_once(cudaStream_t stream, std::function<void()> work);
// If the stream is being captured, its graph holds `object` for as long as it lives.
void retain_in_capture(cudaStream_t stream, std::function<std::shared_ptr<void>()> object);

// --- runtime.cpp

int current_device();
// The machine's number for a visible device.
int physical_device(int device);
int machine_gpus();
std::string uuid_of(int physical);
size_t total_bytes();
// Counts memory against the current device, or gives it back. False if there is no room.
bool reserve(int device, long bytes);
// Makes `error` the thread's last error, and returns it.
cudaError_t fail(cudaError_t error);
// Names what cannot be simulated, on stderr and in the error's text.
cudaError_t unsupported(const std::string& what);

}  // namespace simulated

#define RETURN_IF_FAILED(call) \
  if (cudaError_t error = (call)) return simulated::fail(error)
