// NCCL's arithmetic: every reduction, in every dtype.
#pragma once

#include <nccl.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Float8_e4m3fn.h>
#include <torch/headeronly/util/Float8_e5m2.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <type_traits>
#include <vector>

namespace simulated {

// Calls `use` with a value of the dtype.
template <class F>
auto with_type(ncclDataType_t type, F use) {
  switch (type) {
    case ncclInt8: return use(int8_t());
    case ncclUint8: return use(uint8_t());
    case ncclInt32: return use(int32_t());
    case ncclUint32: return use(uint32_t());
    case ncclInt64: return use(int64_t());
    case ncclUint64: return use(uint64_t());
    case ncclFloat16: return use(c10::Half());
    case ncclBfloat16: return use(c10::BFloat16());
    case ncclFloat32: return use(float());
    case ncclFloat64: return use(double());
    case ncclFloat8e4m3: return use(c10::Float8_e4m3fn());
    case ncclFloat8e5m2: return use(c10::Float8_e5m2());
    default: abort();
  }
}

inline size_t width_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

struct Reduction {
  ncclDataType_t type;
  ncclRedOp_t op;  // from ncclNumOps on, a sum of which each rank has multiplied its part beforehand

  // enqueue.cc, hostToDevRedOp: for an average, floats are scaled before the sum, and integers divided after it.
  void prepare(char* part, size_t bytes, int ranks, const char* factor) const {
    if (op < ncclAvg) return;
    with_type(type, [&](auto zero) {
      using T = decltype(zero);
      if (op == ncclAvg && std::is_integral_v<T>) return;
      T scale = op == ncclAvg ? T(1.0 / ranks) : *reinterpret_cast<const T*>(factor);
      for (T *x = reinterpret_cast<T*>(part), *end = x + bytes / sizeof(T); x < end; x++) *x = T(*x * scale);
    });
  }

  // In the order of the ranks, so that all get the same bits. Each partial result is rounded to the dtype.
  void combine(const std::vector<std::vector<char>>& parts, char* result) const {
    with_type(type, [&](auto zero) {
      using T = decltype(zero);
      for (size_t i = 0; i < parts[0].size() / sizeof(T); i++) {
        T total = reinterpret_cast<const T*>(parts[0].data())[i];
        for (size_t rank = 1; rank < parts.size(); rank++) {
          T x = reinterpret_cast<const T*>(parts[rank].data())[i];
          if (op == ncclMax || op == ncclMin) total = (x > total) == (op == ncclMax) ? x : total;
          else total = op == ncclProd ? T(total * x) : T(total + x);
        }
        if constexpr (std::is_integral_v<T>)
          if (op == ncclAvg) total /= T(parts.size());
        reinterpret_cast<T*>(result)[i] = total;
      }
    });
  }
};

}  // namespace simulated
