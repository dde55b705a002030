#include "worker/core/tensor/tensor_view.h"

#include <algorithm>
#include <array>
#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base/half.h"
#include "worker/core/tensor/bulk_copy.h"

namespace shardstep {
namespace {

/// One core reads this many places in memory by turns nearly twice as fast as it reads one.
constexpr size_t kStreams = 8;

/// Calls `visit(offset, stride, done, length)` for each run of the range along the last
/// dimension. `offset` is where the run starts in memory, and `done` its place in the range.
template <typename Visit>
void for_each_run(const TensorView& tensor, uint64_t first, size_t count, Visit visit) {
  if (count == 0) return;
  if (tensor.contiguous()) return visit(static_cast<int64_t>(first), 1, 0, count);
  const size_t last = tensor.shape.size() - 1;
  std::array<int64_t, limits::kDimensions> index{};
  int64_t offset = 0;
  for (size_t dim = last + 1; dim-- > 0; first /= tensor.shape[dim]) {
    index[dim] = static_cast<int64_t>(first % tensor.shape[dim]);
    offset += index[dim] * tensor.strides[dim];
  }
  for (size_t done = 0; done < count;) {
    const size_t length = std::min<size_t>(tensor.shape[last] - index[last], count - done);
    visit(offset, tensor.strides[last], done, length);
    done += length;
    offset -= index[last] * tensor.strides[last];
    index[last] = 0;
    for (size_t dim = last; dim-- > 0;) {
      offset += tensor.strides[dim];
      if (++index[dim] < tensor.shape[dim]) break;
      offset -= index[dim] * tensor.strides[dim];
      index[dim] = 0;
    }
  }
}

/// Calls `move(element in the tensor, element in flat)` over the range.
template <typename Stored, typename Flat, typename Move>
void transfer(const TensorView& tensor, uint64_t first, size_t count, Flat* flat, Move move) {
  for_each_run(tensor, first, count, [&](int64_t offset, int64_t stride, size_t done, size_t n) {
    Stored* stored = static_cast<Stored*>(tensor.data) + offset;
    if (stride == 1) {  // Apart, so that the compiler vectorises it.
      for (size_t i = 0; i < n; ++i) move(stored[i], flat[done + i]);
    } else {
      for (size_t i = 0; i < n; ++i) move(stored[static_cast<int64_t>(i) * stride], flat[done + i]);
    }
  });
}

/// Calls `use` with a value of some type that is `width` bytes wide.
template <typename Use>
void with_width(size_t width, Use use) {
  if (width == 1) return use(std::array<std::byte, 1>());
  if (width == 2) return use(std::array<std::byte, 2>());
  if (width == 4) return use(std::array<std::byte, 4>());
  if (width == 8) return use(std::array<std::byte, 8>());
  use(std::array<std::byte, 16>());
}

std::byte* address_of(const TensorView& tensor, uint64_t element) {
  return static_cast<std::byte*>(tensor.data) + element * dtype_size(tensor.dtype);
}

/// Calls `visit` with the tensor's bytes in row-major order, piece by piece.
template <typename Visit>
void for_each_piece(const TensorView& tensor, Visit visit) {
  const size_t width = dtype_size(tensor.dtype);
  if (tensor.contiguous()) return visit(std::span(address_of(tensor, 0), tensor.elements * width));
  std::vector<std::byte> piece(size_t{16} << 10U);
  for (uint64_t first = 0; first < tensor.elements; first += piece.size() / width) {
    const size_t count = std::min<uint64_t>(piece.size() / width, tensor.elements - first);
    read_elements(tensor, first, count, tensor.dtype, piece.data());
    visit(std::span(piece).first(count * width));
  }
}

}  // namespace

void read_elements(const TensorView& from, uint64_t first, size_t count, DType flat_dtype,
                   void* flat) {
  if (from.dtype == flat_dtype && from.contiguous()) {
    std::memcpy(flat, address_of(from, first), count * dtype_size(flat_dtype));
  } else if (from.dtype == flat_dtype) {
    with_width(dtype_size(flat_dtype), [&]<typename T>(T) {
      transfer<T>(from, first, count, static_cast<T*>(flat), [](const T& in, T& out) { out = in; });
    });
  } else if (from.dtype == DType::BFloat16) {
    transfer<uint16_t>(from, first, count, static_cast<float*>(flat),
                       [](uint16_t in, float& out) { out = widen_bfloat16(in); });
  } else {
    transfer<uint16_t>(from, first, count, static_cast<float*>(flat),
                       [](uint16_t in, float& out) { out = widen_float16(in); });
  }
}

void write_elements(const TensorView& to, uint64_t first, size_t count, DType flat_dtype,
                    const void* flat) {
  if (to.dtype == flat_dtype && to.contiguous()) {
    copy_bulk(flat, address_of(to, first), count * dtype_size(flat_dtype));
  } else if (to.dtype == flat_dtype) {
    with_width(dtype_size(flat_dtype), [&]<typename T>(T) {
      transfer<T>(to, first, count, static_cast<const T*>(flat),
                  [](T& out, const T& in) { out = in; });
    });
  } else if (to.dtype == DType::BFloat16) {
    transfer<uint16_t>(to, first, count, static_cast<const float*>(flat),
                       [](uint16_t& out, float in) { out = narrow_bfloat16(in); });
  } else {
    transfer<uint16_t>(to, first, count, static_cast<const float*>(flat),
                       [](uint16_t& out, float in) { out = narrow_float16(in); });
  }
}

uint64_t hash_all(const TensorView& tensor) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for_each_piece(tensor, [&](std::span<const std::byte> piece) {
    XXH3_64bits_update(&state, piece.data(), piece.size());
  });
  return XXH3_64bits_digest(&state);
}

uint64_t hash_sample(const TensorView& tensor, uint64_t salt) {
  constexpr size_t kRuns = 8;
  constexpr size_t kRunBytes = 32;
  if (tensor.elements == 0) return 0;
  const size_t width = dtype_size(tensor.dtype);
  const size_t length = std::min<uint64_t>(kRunBytes / width, tensor.elements);
  std::array<std::byte, kRuns * kRunBytes> sample{};
  const uint64_t starts = tensor.elements - length + 1;
  const uint64_t shift = XXH3_64bits(&salt, sizeof salt) % starts;
  for (size_t run = 0; run < kRuns; ++run) {
    const uint64_t first = (shift + starts * run / kRuns) % starts;
    read_elements(tensor, first, length, tensor.dtype, &sample[run * kRunBytes]);
  }
  return XXH3_64bits(sample.data(), sample.size());
}

bool all_zero(const TensorView& tensor) {
  bool zero = true;
  for_each_piece(tensor, [&](std::span<const std::byte> piece) {
    zero =
        zero && std::all_of(piece.begin(), piece.end(), [](auto b) { return b == std::byte{0}; });
  });
  return zero;
}

bool all_finite(std::span<const float> values) {
  const size_t length = values.size() / kStreams;
  uint32_t carries = 0;
  for (size_t i = 0; i < length; ++i) {
    for (size_t stream = 0; stream < kStreams; ++stream)
      carries |= exponent_carry(values[stream * length + i]);
  }
  for (const float value : values.subspan(kStreams * length)) carries |= exponent_carry(value);
  return (carries & kFloatSign) == 0;
}

}  // namespace shardstep
