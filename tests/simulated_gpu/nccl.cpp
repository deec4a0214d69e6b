// NCCL. Each behaviour that recovery depends on names the place in NCCL 2.30's source that it follows.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "device.h"
#include "reductions.h"
#include "transport.h"

using namespace simulated;

// Never freed, so that a call which meets an abort fails cleanly. In the real library that is a race.
struct ncclComm {
  int rank, size, device;
  bool blocking;
  SharedState* shared;
  long reserved_bytes = 0;
  std::atomic<bool> aborted{false}, destroyed{false};
  std::atomic<ncclResult_t> result{ncclSuccess};
  std::atomic<int> kernels{0}, graphs{0}, calls{0};
  uint64_t launched = 0, finished = 0, collectives = 0;
  struct Factor {
    const char* on_device;
    char on_host[8];
  };
  std::vector<Factor> factors;
};

namespace {

constexpr size_t large_bytes = 1 << 20;
constexpr long communicator_bytes = 64 << 20;
enum Kind { send_recv, all_reduce, reduce, reduce_scatter, broadcast, all_gather };

// One call of the user's. A collective sends each peer its part, and then puts together what it has received.
struct Operation {
  Kind kind;
  const char* input;
  char* output;
  size_t bytes;  // of one rank's part
  int peer;      // or the root
  Reduction reduction;
  ncclComm::Factor factor;

  bool reduces() const { return kind == all_reduce || kind == reduce || kind == reduce_scatter; }
  bool goes(int from, int to) const { return kind == reduce ? to == peer : kind != broadcast || from == peer; }
};

// group.cc, ncclGroupDepth: a group belongs to its thread. One that is left open swallows that thread's later calls.
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
  std::vector<ncclComm_t> to_destroy;
};
thread_local int group_depth = 0;
thread_local Group open_group;
thread_local std::string last_warning;

ncclResult_t warn(ncclResult_t result, const std::string& text) { return last_warning = text, result; }

// Waits on the host, as NCCL's sockets do (misc/socket.cc, socketProgress). Only an abort ends it early.
template <class F>
bool await(ncclComm_t comm, F has_come) {
  while (!has_come() && !comm->aborted) usleep(500);
  return !comm->aborted;
}

std::shared_ptr<void> counted(std::atomic<int>& count) {
  count++;
  return {nullptr, [&count](void*) { count--; }};
}

// The kernel of one group.
class GroupKernel {
 public:
  GroupKernel(ncclComm_t comm, std::shared_ptr<std::vector<Operation>> operations)
      : comm_(comm), operations_(operations), turn_(comm->launched++), alive_(counted(comm->kernels)) {}

  bool operator()() {
    if (comm_->finished != turn_) return false;  // enqueue.cc, ncclLaunchPrepare: in order, whatever their streams
    if (!std::exchange(has_begun_, true)) begin();
    if (is_aborted()) {
      spoil();
    } else if (advance()) {
      finish();
    } else {
      return false;
    }
    return comm_->finished++, true;
  }

 private:
  void begin() {
    for (const Operation& op : *operations_) {
      auto &sent = sent_.emplace_back(comm_->size), &received = received_.emplace_back(comm_->size);
      uint64_t label = op.bytes * 8 + op.kind;
      int own = comm_->rank;
      SharedState& shared = *comm_->shared;
      if (op.kind == send_recv) {
        Ring* ring = op.input ? &shared.messages[own][op.peer] : &shared.messages[op.peer][own];
        transfers_.push_back(
            {ring, bool(op.input), op.input ? const_cast<char*>(op.input) : op.output, op.bytes, label});
        continue;
      }
      number_ = ++comm_->collectives;
      for (int rank = 0; rank < comm_->size; rank++) {
        if (op.goes(own, rank)) {
          const char* part = op.input + (op.kind == reduce_scatter ? rank * op.bytes : 0);
          sent[rank].assign(part, part + op.bytes);
          const char* factor = op.factor.on_device ? op.factor.on_device : op.factor.on_host;
          if (op.reduces()) op.reduction.prepare(sent[rank].data(), op.bytes, comm_->size, factor);
          if (rank == own) received[own] = std::move(sent[own]);
          else transfers_.push_back({&shared.collectives[own][rank], true, sent[rank].data(), op.bytes, label});
        }
        if (rank != own && op.goes(rank, own)) {
          received[rank].resize(op.bytes);
          transfers_.push_back({&shared.collectives[rank][own], false, received[rank].data(), op.bytes, label});
        }
      }
    }
  }

  bool advance() {
    std::set<std::pair<Ring*, bool>> taken;  // transfers through one ring go one after another
    for (Transfer& transfer : transfers_) {
      if (!taken.count({transfer.ring, transfer.sends})) transfer.advance();
      if (!transfer.is_done()) taken.insert({transfer.ring, transfer.sends});
    }
    return taken.empty();
  }

  void finish() {
    for (size_t i = 0; i < operations_->size(); i++) {
      const Operation& op = (*operations_)[i];
      if (op.kind == send_recv || (op.kind == reduce && op.peer != comm_->rank)) continue;
      if (op.reduces()) op.reduction.combine(received_[i], op.output);
      else
        for (int rank = 0; rank < comm_->size; rank++)
          std::copy(received_[i][rank].begin(), received_[i][rank].end(),
                    op.output + (op.kind == all_gather ? rank * op.bytes : 0));
    }
  }

  // device/prims_simple.h, waitPeer: an aborted kernel stops waiting, but still computes, writes and posts to the next
  // rank of its ring. So it ends with no error, and the next rank's kernel may too, before that one is aborted itself.
  bool is_aborted() const {
    int previous = (comm_->rank + comm_->size - 1) % comm_->size;
    return comm_->aborted || (number_ && comm_->shared->aborted_in[previous] == number_);
  }

  // What an aborted kernel leaves is undefined. All ones are a NaN or -1, which no test takes for a result.
  void spoil() {
    if (number_) comm_->shared->aborted_in[comm_->rank] = number_;
    for (const Operation& op : *operations_) {
      bool is_root = op.peer == comm_->rank, untouched = op.kind == broadcast ? is_root : op.kind == reduce && !is_root;
      if (op.output && !untouched) memset(op.output, 0xff, op.bytes * (op.kind == all_gather ? comm_->size : 1));
    }
  }

  ncclComm_t comm_;
  std::shared_ptr<std::vector<Operation>> operations_;
  uint64_t turn_, number_ = 0;
  std::shared_ptr<void> alive_;
  bool has_begun_ = false;
  std::vector<Transfer> transfers_;
  std::vector<std::vector<std::vector<char>>> sent_, received_;  // by operation and rank
};

// group.cc, ncclCollPreconnectFunc and ncclP2PPreconnectFunc: each algorithm and each peer is connected at its first
// use, and the call waits for the others to do the same. Large collectives take another algorithm than small ones.
bool connect(ncclComm_t comm, const std::vector<Operation>& operations) {
  SharedState& shared = *comm->shared;
  std::vector<std::atomic<bool>*> awaited;
  for (const Operation& op : operations) {
    if (op.kind == send_recv) {
      shared.peer_connected[comm->rank][op.peer] = true;
      awaited.push_back(&shared.peer_connected[op.peer][comm->rank]);
      continue;
    }
    auto& connected = shared.algorithm_connected[op.kind == all_reduce && op.bytes > large_bytes];
    connected[comm->rank] = true;
    for (int rank = 0; rank < comm->size; rank++) awaited.push_back(&connected[rank]);
  }
  return await(comm,
               [&] { return std::all_of(awaited.begin(), awaited.end(), [](auto* flag) { return flag->load(); }); });
}

ncclResult_t launch_group(const Group& group) {
  ncclComm_t comm = group.comm;
  if (!connect(comm, group.operations)) return warn(ncclInternalError, "aborted while connecting");
  auto operations = std::make_shared<std::vector<Operation>>(group.operations);
  retain_in_capture(group.stream, [comm] { return counted(comm->graphs); });  // enqueue.cc, localPersistentRefs
  bool failed = launch(group.stream, [comm, operations] { return GroupKernel(comm, operations); });
  return failed ? warn(ncclUnhandledCudaError, "Cuda failure") : ncclSuccess;
}

// group.cc, ncclGroupEndInternal: a communicator that is not blocking does the work of each call on a new thread.
ncclResult_t perform(ncclComm_t comm, std::function<ncclResult_t()> work) {
  auto in_call = counted(comm->calls);
  if (comm->blocking) return work();
  comm->result = ncclInProgress;
  std::thread([=] { cudaSetDevice(comm->device), comm->result = work(), (void)in_call; }).detach();
  return ncclInProgress;
}

// init.cc, commDestroySync: it waits for the communicator's kernels, and for every graph that holds one to be freed.
void destroy(ncclComm_t comm) {
  while (comm->calls || comm->kernels || comm->graphs) usleep(500);
  if (comm->destroyed.exchange(true)) return;
  reserve(comm->device, -comm->reserved_bytes);
  munmap(comm->shared, sizeof(SharedState));
}

ncclResult_t enqueue(ncclComm_t comm, cudaStream_t stream, Operation op) {
  if (!comm || comm->destroyed || comm->result == ncclInProgress) return warn(ncclInvalidArgument, "bad communicator");
  if (open_group.comm && open_group.comm != comm && !open_group.comm->aborted)
    return unsupported("a group with several communicators"), ncclInvalidUsage;
  if (op.reduces() && op.reduction.op >= ncclNumOps) op.factor = comm->factors.at(op.reduction.op - ncclNumOps);
  ncclGroupStart();
  open_group.comm = comm, open_group.stream = stream;
  if (op.bytes) open_group.operations.push_back(op);
  return ncclGroupEnd();
}

ncclResult_t enqueue(Kind kind, const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                     int peer, ncclComm_t comm, cudaStream_t stream) {
  auto from = static_cast<const char*>(input);
  return enqueue(comm, stream, {kind, from, static_cast<char*>(output), count * width_of(type), peer, {type, op}});
}

// SIMULATED_BROKEN_LINK=12 is a machine on which GPUs 1 and 2 cannot reach each other directly, as with a bad IOMMU.
bool has_broken_link(ncclComm_t comm) {
  const char* link = getenv("SIMULATED_BROKEN_LINK");
  if (!link || setting("NCCL_P2P_DISABLE", 0)) return false;
  std::set<int> gpus(comm->shared->gpus, comm->shared->gpus + comm->size);
  return gpus.count(link[0] - '0') && gpus.count(link[1] - '0');
}

// init.cc, ncclCommInitRankFunc: it allocates beside torch's cache, and waits for every rank.
ncclResult_t initialize(ncclComm_t comm, const std::string& path) {
  SharedState& shared = *comm->shared;
  if (getenv("NCCL_DEBUG"))
    printf("NCCL INFO rank %d nranks %d - Init START\n", comm->rank, comm->size), fflush(stdout);
  if (!reserve(comm->device, communicator_bytes)) return warn(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  comm->reserved_bytes = communicator_bytes;
  int gpu = shared.gpus[comm->rank] = physical_device(comm->device);
  uint64_t host = shared.host_ids[comm->rank] = std::hash<std::string>()(getenv("NCCL_HOSTID") ?: "");
  if (++shared.arrived == comm->size) unlink(path.c_str());
  if (!await(comm, [&] { return shared.arrived == comm->size && !has_broken_link(comm); })) return ncclInternalError;
  for (int rank = 0; rank < comm->size; rank++)  // init.cc, initTransportsRank
    if (rank != comm->rank && shared.gpus[rank] == gpu && shared.host_ids[rank] == host)
      return warn(ncclInvalidUsage, "Multiple ranks use the same GPU");
  return ncclSuccess;
}

}  // namespace

// --- Groups

EXPORT ncclResult_t ncclGroupStart() { return group_depth++, ncclSuccess; }

EXPORT ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return warn(ncclInvalidUsage, "ncclGroupEnd: not in a group call.");
  if (--group_depth > 0) return ncclSuccess;
  Group group = std::exchange(open_group, {});
  for (ncclComm_t comm : group.to_destroy) destroy(comm);
  if (!group.comm) return ncclSuccess;
  return perform(group.comm, [group] { return group.comm->aborted ? ncclInternalError : launch_group(group); });
}

// --- Communicators

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%s/%08x%08x", getenv("SIMULATED_GPU_FOLDER"), random(), random());
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t* config) {
  if (size > most_ranks) return unsupported("more than 8 ranks"), ncclInvalidUsage;
  int file = open(id.internal, O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, sizeof(SharedState))) return warn(ncclSystemError, "cannot make the shared file");
  void* shared = mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  auto comm = *made =
      new ncclComm{rank, size, current_device(), config->blocking != 0, static_cast<SharedState*>(shared)};
  return perform(comm, [comm, path = std::string(id.internal)] { return initialize(comm, path); });
}

// init.cc, ncclCommGetAsyncError: given no communicator, as torch has after an abort, it leaves *result as it was.
EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  return !comm || comm->destroyed ? ncclInvalidArgument : (*result = comm->result, ncclSuccess);
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (comm->kernels || comm->graphs) usleep(500);
  return ncclSuccess;
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclGroupStart();
  if (comm) open_group.to_destroy.push_back(comm);
  return ncclGroupEnd();
}

// init.cc, ncclCommAbort: the flag is set at once, and the rest is left to the end of the group.
EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm) comm->aborted = true;
  return ncclCommDestroy(comm);
}

EXPORT ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
EXPORT ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
EXPORT const char* ncclGetLastError(ncclComm_t) { return last_warning.c_str(); }

// Registering a buffer only makes it faster.
EXPORT ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  return *handle = buffer, ncclSuccess;
}

EXPORT ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

// --- Operations

EXPORT ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                             ncclScalarResidence_t residence, ncclComm_t comm) {
  ncclComm::Factor& factor = comm->factors.emplace_back();
  if (residence == ncclScalarDevice) factor.on_device = static_cast<char*>(scalar);
  else memcpy(factor.on_host, scalar, width_of(type));
  return *op = ncclRedOp_t(ncclNumOps + comm->factors.size() - 1), ncclSuccess;
}

EXPORT ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

EXPORT ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  ncclComm_t comm, cudaStream_t stream) {
  return enqueue(all_reduce, input, output, count, type, op, -1, comm, stream);
}

EXPORT ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(reduce, input, output, count, type, op, root, comm, stream);
}

EXPORT ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                                      ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(reduce_scatter, input, output, count, type, op, -1, comm, stream);
}

EXPORT ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                  ncclComm_t comm, cudaStream_t stream) {
  return enqueue(broadcast, input, output, count, type, ncclSum, root, comm, stream);
}

EXPORT ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                              cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

EXPORT ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                  cudaStream_t stream) {
  return enqueue(all_gather, input, output, count, type, ncclSum, -1, comm, stream);
}

EXPORT ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                             cudaStream_t stream) {
  return enqueue(send_recv, input, nullptr, count, type, ncclSum, peer, comm, stream);
}

EXPORT ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                             cudaStream_t stream) {
  return enqueue(send_recv, nullptr, output, count, type, ncclSum, peer, comm, stream);
}

// enqueue.cc, taskAppend: these two are made of sends and receives.

EXPORT ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  for (int rank = 0; rank < comm->size && comm->rank == root; rank++)
    ncclRecv(static_cast<char*>(output) + rank * count * width_of(type), count, type, rank, comm, stream);
  return ncclGroupEnd();
}

EXPORT ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream) {
  ncclGroupStart();
  for (int rank = 0; rank < comm->size; rank++) {
    size_t offset = rank * count * width_of(type);
    ncclSend(static_cast<const char*>(input) + offset, count, type, rank, comm, stream);
    ncclRecv(static_cast<char*>(output) + offset, count, type, rank, comm, stream);
  }
  return ncclGroupEnd();
}

// --- The rest of what torch may call. The real library would take our communicator for one of its own.

#define REFUSE(name)                                      \
  EXPORT ncclResult_t refuse_##name() __asm__(#name);     \
  ncclResult_t refuse_##name() { return unsupported(#name), warn(ncclInvalidUsage, #name " is not simulated"); }

REFUSE(ncclCommInitAll) REFUSE(ncclCommInitRank) REFUSE(ncclCommInitRankScalable) REFUSE(ncclCommSplit)
REFUSE(ncclCommShrink) REFUSE(ncclCommGrow) REFUSE(ncclCommGetUniqueId) REFUSE(ncclCommRevoke) REFUSE(ncclCommSuspend)
REFUSE(ncclCommResume) REFUSE(ncclCommMemStats) REFUSE(ncclCommWindowRegister)
REFUSE(ncclDevCommCreate) REFUSE(ncclMemAlloc) REFUSE(ncclGroupSimulateEnd) REFUSE(ncclPutSignal) REFUSE(ncclSignal)
REFUSE(ncclWaitSignal)
