// fuzz --target=NAME --seeds=FOLDER [libFuzzer's arguments]. run.sh builds and runs it.

#include <algorithm>
#include <cstdint>
#include <fstream>

#include "tests/fuzz/target.h"

namespace {

const shardstep::fuzz::Target* chosen = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t room);

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  using namespace shardstep::fuzz;
  // libFuzzer leaves alone the flags that have two dashes.
  const auto flag = [&](std::string_view name) {
    for (int i = 1; i < *argc; ++i) {
      const std::string_view word = (*argv)[i];
      if (word.starts_with(name)) return std::string(word.substr(name.size()));
    }
    return std::string();
  };
  for (const Target* target : {&kWire, &kNode, &kFiles}) {
    if (target->name == flag("--target=")) chosen = target;
  }
  require(chosen != nullptr, "give --target=wire, --target=node or --target=files");
  const std::string folder = flag("--seeds=");
  size_t count = 0;
  for (const std::string& seed : chosen->seeds()) {
    if (!folder.empty()) std::ofstream(folder + "/seed-" + std::to_string(count++)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->run({reinterpret_cast<const char*>(data), size});
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t room, unsigned seed) {
  shardstep::fuzz::Random random(seed);
  if (random() % (chosen == &shardstep::fuzz::kNode ? 8 : 2) == 0) {
    return LLVMFuzzerMutate(data, size, room);
  }
  std::string input(data, data + size);
  chosen->mutate(input, random);
  return std::copy_n(input.begin(), std::min(input.size(), room), data) - data;
}
// NOLINTEND(readability-identifier-naming)
