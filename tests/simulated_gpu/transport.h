// How bytes get from one rank's device to another's: through rings in a file that the ranks of a communicator share.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace simulated {

constexpr int most_ranks = 8;

// One direction of a connection. As with NCCL's buffers (init.cc, DEFAULT_BUFFSIZE), a message that fits is sent
// before its receiver has come, and a larger one is not.
struct Ring {
  static constexpr size_t capacity = 1 << 20;
  std::atomic<uint64_t> written, read;
  char bytes[capacity];

  // Both move as much as they can just now, and return how much that was.
  size_t write(const char* from, size_t wanted) {
    size_t at = written % capacity, count = std::min({wanted, capacity - (written - read), capacity - at});
    memcpy(bytes + at, from, count);
    return written += count, count;
  }

  size_t take(char* to, size_t wanted) {
    size_t at = read % capacity, count = std::min({wanted, size_t(written - read), capacity - at});
    memcpy(to, bytes + at, count);
    return read += count, count;
  }
};

// A message on its way out or in. A receiver takes only one with its own label, so operations that do not match hang.
// Real ones hang or give wrong results.
struct Transfer {
  Ring* ring;
  bool sends;
  char* data;
  size_t bytes;
  uint64_t label;
  uint64_t label_found = 0;
  size_t moved = 0;  // the label's bytes included

  bool is_done() const { return moved == sizeof label + bytes; }

  void advance() {
    for (size_t count = 1; count && !is_done(); moved += count) {
      bool in_label = moved < sizeof label;
      if (!in_label && !sends && label_found != label) return;
      char* at =
          in_label ? reinterpret_cast<char*>(sends ? &label : &label_found) + moved : data + moved - sizeof label;
      size_t wanted = sizeof label + (in_label ? 0 : bytes) - moved;
      count = sends ? ring->write(at, wanted) : ring->take(at, wanted);
    }
  }
};

struct SharedState {
  std::atomic<int> arrived;
  std::atomic<int> gpus[most_ranks];
  std::atomic<uint64_t> host_ids[most_ranks];
  std::atomic<bool> algorithm_connected[2][most_ranks];
  std::atomic<bool> peer_connected[most_ranks][most_ranks];
  std::atomic<uint64_t> aborted_in[most_ranks];  // the number of the collective, from 1
  Ring collectives[most_ranks][most_ranks], messages[most_ranks][most_ranks];  // by sender and receiver
};

}  // namespace simulated
