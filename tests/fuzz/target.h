#pragma once

#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardstep::fuzz {

using Random = std::mt19937_64;

/// Code that must stand any input. libFuzzer and the seeded slice both drive it.
struct Target {
  std::string_view name;
  /// Throws or crashes only if it has found a fault. Returns false if it refused any of the input.
  bool (*run)(std::string_view input);
  /// Inputs of which nothing is refused.
  std::vector<std::string> (*seeds)();
  /// Makes one change that suits the input's format.
  void (*mutate)(std::string& input, Random& random);
};

extern const Target kWire;
extern const Target kNode;
extern const Target kFiles;

inline void require(bool promise, const std::string& complaint) {
  if (!promise) throw std::logic_error(complaint);
}

/// Overwrites, removes or repeats some bytes.
inline void mutate_bytes(std::string& input, Random& random) {
  if (input.empty()) return input.push_back(static_cast<char>(random()));
  const size_t place = random() % input.size();
  const size_t length = 1 + random() % 16;
  switch (random() % 8) {
    case 0:
      input.erase(place, length);
      break;
    case 1:
      input.insert(random() % input.size(), input.substr(place, length));
      break;
    case 2:
    case 3:
      input[place] = static_cast<char>(random());
      break;
    default:
      input[place] = static_cast<char>(input[place] + static_cast<int>(random() % 9) - 4);
  }
}

}  // namespace shardstep::fuzz
