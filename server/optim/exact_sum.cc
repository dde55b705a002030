#include "server/optim/exact_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "common/wire/message.h"

namespace shardstep {
namespace {

constexpr unsigned kDigitBits = 32;
constexpr unsigned kFractionBits = 52;
constexpr int kLowestExponent = -1074;

}  // namespace

ExactSum::ExactSum(std::span<const uint64_t> digits) {
  expect(digits.size() == digits_.size(), "a partial norm has the wrong length");
  std::copy(digits.begin(), digits.end(), digits_.begin());
}

void ExactSum::add(double term) {
  const auto bits = std::bit_cast<uint64_t>(term);
  const uint64_t exponent = bits >> kFractionBits;
  const uint64_t implicit_one = uint64_t{1} << kFractionBits;
  const uint64_t significand = bits % implicit_one + (exponent == 0 ? 0 : implicit_one);
  const uint64_t shift = exponent == 0 ? 0 : exponent - 1;
  add_at(shift / kDigitBits, (significand & UINT32_MAX) << (shift % kDigitBits));
  add_at(shift / kDigitBits + 1, (significand >> kDigitBits) << (shift % kDigitBits));
}

void ExactSum::add(const ExactSum& other) {
  for (size_t place = 0; place < digits_.size(); ++place) add_at(place, other.digits_[place]);
}

void ExactSum::add_at(size_t place, uint64_t amount) {
  for (; amount != 0 && place < digits_.size(); ++place) {
    amount += digits_[place];
    digits_[place] = static_cast<uint32_t>(amount);
    amount >>= kDigitBits;
  }
}

double ExactSum::value() const {
  double total = 0;
  for (size_t place = 0; place < digits_.size(); ++place) {
    total += std::ldexp(digits_[place], static_cast<int>(place * kDigitBits) + kLowestExponent);
  }
  return total;
}

}  // namespace shardstep
