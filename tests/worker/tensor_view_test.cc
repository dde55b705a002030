#include "worker/core/tensor/tensor_view.h"

#include <cmath>
#include <numeric>

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include "common/base/half.h"
#include "tests/support.h"

namespace shardstep {
namespace {

/// Every 16-bit value, the midpoints between them, and the floats on either side of those.
template <typename Oracle>
void expect_same_as(float (*widen)(uint16_t), uint16_t (*narrow)(float)) {
  const auto oracle = [](uint32_t bits) -> float { return Oracle(bits, Oracle::from_bits()); };
  for (uint32_t bits = 0; bits <= UINT16_MAX; ++bits) {
    const float value = oracle(bits);
    if (std::isnan(value)) {
      ASSERT_TRUE(std::isnan(widen(bits)) && std::isnan(widen(narrow(value)))) << bits;
      continue;
    }
    ASSERT_EQ(bits_of(widen(bits)), bits_of(value)) << bits;
    const float middle = value + (value - oracle((bits & 0x7fffU) == 0 ? bits : bits - 1)) / 2;
    for (const float input : {value, middle, std::nextafter(middle, 0.0F),
                              std::nextafter(middle, 2 * middle), value / 3, value * 3}) {
      ASSERT_EQ(narrow(input), Oracle(input).x) << input;
    }
  }
}

TEST(Half, ConvertsAsTorchDoes) {
  expect_same_as<c10::Half>(widen_float16, narrow_float16);
  expect_same_as<c10::BFloat16>(widen_bfloat16, narrow_bfloat16);
}

TEST(TensorView, NumbersElementsInRowMajorOrderWhateverTheStrides) {
  std::vector<float> memory(24);
  const TensorView permuted{
      .data = memory.data(), .elements = 24, .shape = {2, 3, 4}, .strides = {1, 8, 2}};
  std::vector<float> flat(24);
  std::iota(flat.begin(), flat.end(), 0.0F);
  write_elements(permuted, 0, 7, DType::Float32, flat.data());
  write_elements(permuted, 7, 17, DType::Float32, &flat[7]);
  EXPECT_EQ(memory[1 * 1 + 2 * 8 + 3 * 2], 23);
  EXPECT_EQ(memory[0 * 1 + 1 * 8 + 3 * 2], 7);

  std::vector<float> part(4);
  read_elements(permuted, 10, 4, DType::Float32, part.data());
  EXPECT_EQ(part, (std::vector<float>{10, 11, 12, 13}));
  EXPECT_EQ(hash_all(permuted), hash_all({.data = flat.data(), .elements = 24}));
  EXPECT_NE(hash_all(permuted), hash_all({.data = memory.data(), .elements = 24}));
}

TEST(AllFinite, FindsOneBadValueAnywhere) {
  std::vector<float> values(67, -3.4e38F);
  EXPECT_TRUE(all_finite(values));
  for (float& value : values) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      value = bad;
      EXPECT_FALSE(all_finite(values));
    }
    value = 0;
  }
}

}  // namespace
}  // namespace shardstep
