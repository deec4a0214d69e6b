// Streams, events and graphs. One thread plays the device: it runs the head of each stream, while the host runs ahead.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "device.h"

using namespace simulated;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

struct CUstream_st {
  int device;
  std::deque<Kernel> queue;
  uint64_t launched = 0, finished = 0;
};

struct CUevent_st {
  struct Record {
    std::atomic<bool> passed{false};
    Clock::time_point at;
  };
  std::shared_ptr<Record> latest;
  bool captured = false;
};

// Its launches are in the order of their capture, which respects every dependency between the streams.
struct CUgraph_st {
  std::vector<Launch> launches;
  std::vector<std::shared_ptr<void>> retained;
};

struct CUgraphExec_st {
  CUgraph_st graph;
};

namespace {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::set<cudaStream_t> streams;
  cudaGraph_t graph = new CUgraph_st;
  bool invalidated = false;
};

struct Device {
  std::mutex mutex;
  std::condition_variable work_came, work_done;
  std::map<int, cudaStream_t> default_streams;
  std::set<cudaStream_t> busy_streams;
  std::unique_ptr<Capture> capture;
  unsigned long long captures = 0;
  std::atomic<bool> asserted{false};
  std::atomic<pid_t> owner{0};
  bool is_fork = false;
};

Device& state = *new Device;  // never freed, since its thread outlives the process's destructors
thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

bool run_head(cudaStream_t stream, Lock& lock) {
  Kernel& kernel = stream->queue.front();
  bool done = true;
  lock.unlock();
  try {
    done = state.asserted || kernel();
  } catch (const std::exception& error) {
    fprintf(stderr, "simulated GPU: device-side assert: %.300s\n", error.what());
    state.asserted = true;
  }
  if (done) kernel = nullptr;
  lock.lock();
  if (done) {
    stream->queue.pop_front();
    stream->finished++;
    if (stream->queue.empty()) state.busy_streams.erase(stream);
    state.work_done.notify_all();
  }
  return done;
}

void play_device() {
  Lock lock(state.mutex);
  for (auto pause = 20us;;) {
    state.work_came.wait(lock, [] { return !state.busy_streams.empty(); });
    bool moved = false;
    for (cudaStream_t stream : std::set(state.busy_streams)) moved |= run_head(stream, lock);
    pause = moved ? 20us : std::min(pause + pause / 4, 2000us);
    if (!moved) state.work_came.wait_for(lock, pause);  // what kernels wait for is in other processes, so poll
  }
}

// The next three need the lock.

cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy) return stream;
  cudaStream_t& own = state.default_streams[current_device()];
  return own ? own : own = new CUstream_st{current_device()};
}

bool is_captured(cudaStream_t stream) { return state.capture && state.capture->streams.count(stream); }

// A capture in global mode is spoilt by a wait or a query from any thread that has not chosen another mode.
cudaError_t check_capture(bool is_part_of_it) {
  if (!state.capture) return cudaSuccess;
  bool global = state.capture->mode == cudaStreamCaptureModeGlobal && thread_capture_mode == state.capture->mode;
  if (!is_part_of_it && !global) return cudaSuccess;
  state.capture->invalidated = true;
  return cudaErrorStreamCaptureUnsupported;
}

}  // namespace

void simulated::start_device() {
  if (pid_t none = 0; state.owner == 0 && state.owner.compare_exchange_strong(none, getpid())) {
    pthread_atfork(nullptr, nullptr, [] { state.is_fork = true; });
    std::thread(play_device).detach();
  }
}

bool simulated::has_started() { return state.owner != 0; }

cudaError_t simulated::lasting_error() {
  return state.is_fork ? cudaErrorInitializationError : state.asserted ? cudaErrorAssert : cudaSuccess;
}

cudaError_t simulated::launch(cudaStream_t stream, Launch make) {
  static const size_t depth = setting("SIMULATED_QUEUE_DEPTH", 1024);
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  stream = resolve(stream);
  if (is_captured(stream)) {
    state.capture->graph->launches.push_back(std::move(make));
    return cudaSuccess;
  }
  state.work_done.wait(lock, [&] { return stream->queue.size() < depth; });
  stream->queue.push_back(make());
  stream->launched++;
  bool was_idle = state.busy_streams.insert(stream).second;
  lock.unlock();
  if (was_idle) state.work_came.notify_one();
  return cudaSuccess;
}

cudaError_t simulated::launch_once(cudaStream_t stream, std::function<void()> work) {
  return launch(stream, [work = std::make_shared<std::function<void()>>(std::move(work))]() -> Kernel {
    return [work] { return (*work)(), true; };
  });
}

void simulated::retain_in_capture(cudaStream_t stream, std::function<std::shared_ptr<void>()> object) {
  Lock lock(state.mutex);
  if (is_captured(stream)) state.capture->graph->retained.push_back(object());
}

// --- Streams

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = new CUstream_st{current_device()};
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  stream = resolve(stream);
  RETURN_IF_FAILED(check_capture(is_captured(stream)));
  state.work_done.wait(lock, [stream, launched = stream->launched] { return stream->finished >= launched; });
  return fail(lasting_error());
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  RETURN_IF_FAILED(check_capture(true));
  std::map<cudaStream_t, uint64_t> launched;
  for (cudaStream_t stream : state.busy_streams)
    if (stream->device == current_device()) launched[stream] = stream->launched;
  for (auto& entry : launched) state.work_done.wait(lock, [&] { return entry.first->finished >= entry.second; });
  return fail(lasting_error());
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  stream = resolve(stream);
  RETURN_IF_FAILED(check_capture(is_captured(stream)));
  return stream->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

// --- Events

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RETURN_IF_FAILED(lasting_error());
  auto record = std::make_shared<CUevent_st::Record>();
  {
    Lock lock(state.mutex);
    event->captured = is_captured(stream);
    event->latest = event->captured ? nullptr : record;
    if (event->captured) return cudaSuccess;
  }
  return launch_once(stream, [record] {
    record->at = Clock::now();
    record->passed = true;
  });
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? unsupported("an external event in a graph") : cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  RETURN_IF_FAILED(check_capture(event->captured));
  return !event->latest || event->latest->passed ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  RETURN_IF_FAILED(check_capture(event->captured));
  state.work_done.wait(lock, [record = event->latest] { return !record || record->passed || state.asserted; });
  return fail(lasting_error());
}

EXPORT cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (!start->latest || !end->latest) return fail(cudaErrorInvalidResourceHandle);
  if (!start->latest->passed || !end->latest->passed) return fail(cudaErrorNotReady);
  *ms = std::chrono::duration<float, std::milli>(end->latest->at - start->latest->at).count();
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  RETURN_IF_FAILED(lasting_error());
  Lock lock(state.mutex);
  if (event->captured && state.capture) state.capture->streams.insert(stream);  // so a stream joins a capture
  auto record = event->latest;
  lock.unlock();
  if (!record || record->passed) return cudaSuccess;
  return launch(stream, [record]() -> Kernel { return [record] { return record->passed.load(); }; });
}

// --- Graphs

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_capture_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  Lock lock(state.mutex);
  if (state.capture) return unsupported("two captures at once");
  state.capture.reset(new Capture{++state.captures, mode, {stream}});
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  Lock lock(state.mutex);
  auto capture = std::move(state.capture);
  if (!capture) return fail(cudaErrorIllegalState);
  *graph = capture->invalidated ? nullptr : capture->graph;
  if (!capture->invalidated) return cudaSuccess;
  delete capture->graph;
  return fail(cudaErrorStreamCaptureInvalidated);
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                            const cudaGraphEdgeData**,
#endif
                                            size_t* dependencies) {
  *status = cudaStreamCaptureStatusNone;
  if (state.is_fork) return fail(lasting_error());
  Lock lock(state.mutex);
  if (!is_captured(stream)) return cudaSuccess;
  *status = state.capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = state.capture->id;
  if (graph) *graph = state.capture->graph;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = graph->launches.size();
  return nodes ? unsupported("listing a graph's nodes") : cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
  *instance = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  for (const Launch& make : instance->graph.launches) RETURN_IF_FAILED(launch(stream, make));
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  delete instance;
  return cudaSuccess;
}
