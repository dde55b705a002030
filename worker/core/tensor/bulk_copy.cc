#include "worker/core/tensor/bulk_copy.h"

#include <bit>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "common/base/half.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {
namespace {

struct Streamed {
  size_t bytes = 0;
  bool is_finite = true;
};

/// Copies the first bytes, as many as are worth it.
Streamed stream([[maybe_unused]] const void* from, [[maybe_unused]] void* to,
                [[maybe_unused]] size_t bytes) {
#ifdef __SSE2__
  constexpr size_t kShortest = size_t{512} << 10U;
  constexpr size_t kLanes = 4;
  constexpr size_t kPageLanes = 4096 / sizeof(__m128i);
  using Lane = uint32_t __attribute__((vector_size(sizeof(__m128i))));
  if (bytes < kShortest || std::bit_cast<uintptr_t>(to) % sizeof(Lane) != 0) return {};
  const size_t count = bytes / sizeof(Lane) / kLanes * kLanes;
  Lane carries{};
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) {
    // The hardware's prefetcher stops at every page, and shared memory has small ones.
    if (i % kLanes == 0) __builtin_prefetch(static_cast<const __m128i*>(from) + i + kPageLanes);
    const __m128i values = _mm_loadu_si128(static_cast<const __m128i*>(from) + i);
    _mm_stream_si128(static_cast<__m128i*>(to) + i, values);
    carries |= (std::bit_cast<Lane>(values) & kFloatInfinity) + (1U << 23U);  // exponent_carry()
  }
  _mm_sfence();
  return {count * sizeof(Lane), _mm_movemask_ps(std::bit_cast<__m128>(carries)) == 0};
#else
  return {};
#endif
}

}  // namespace

void copy_bulk(const void* from, void* to, size_t bytes) {
  const size_t done = stream(from, to, bytes).bytes;
  std::memcpy(static_cast<std::byte*>(to) + done, static_cast<const std::byte*>(from) + done,
              bytes - done);
}

bool copy_checking(const float* from, std::span<float> to) {
  const Streamed streamed = stream(from, to.data(), to.size_bytes());
  const size_t done = streamed.bytes / sizeof(float);
  std::memcpy(to.data() + done, from + done, to.size_bytes() - streamed.bytes);
  return streamed.is_finite && all_finite(to.subspan(done));
}

}  // namespace shardstep
