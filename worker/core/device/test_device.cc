#include "worker/core/device/test_device.h"

#include <algorithm>
#include <cstring>

namespace shardstep {
namespace {

/// A NaN in every floating type.
constexpr std::byte kPoison{0xff};

std::vector<const void*> memory_of(std::span<const ElementRun> runs, const void* flat) {
  std::vector<const void*> memory = {flat};
  for (const ElementRun& run : runs) memory.push_back(run.tensor);
  return memory;
}

}  // namespace

Bytes TestDevice::allocate(size_t size) {
  const std::lock_guard lock(mutex_);
  std::vector<std::byte>& block = blocks_.emplace_back(size, kPoison);
  const auto poison = [self = shared_from_this()](std::vector<std::byte>* released) {
    self->release(*released);
  };
  return {std::shared_ptr<void>(&block, poison), block.data(), size};
}

void TestDevice::release(std::vector<std::byte>& block) {
  const std::lock_guard lock(mutex_);
  const auto is_inside = [&](const void* address) {
    return address >= block.data() && address < block.data() + block.size();
  };
  for (const Queue& queue : streams_) {
    for (const Work& work : queue) {
      if (std::any_of(work.uses.begin(), work.uses.end(), is_inside)) ++early_releases_;
    }
  }
  std::fill(block.begin(), block.end(), kPoison);
}

std::shared_ptr<void> TestDevice::make_stream() {
  const std::lock_guard lock(mutex_);
  return {shared_from_this(), &streams_.emplace_back()};
}

void TestDevice::enqueue(Stream stream, Work work) {
  const std::lock_guard lock(mutex_);
  if (stream == nullptr) return work.run();
  static_cast<Queue*>(stream)->push_back(std::move(work));
}

Device::Event TestDevice::record(Stream stream) {
  auto reached = std::make_shared<bool>(false);
  enqueue(stream, {.run = [reached] { *reached = true; }});
  return reached;
}

bool TestDevice::honours(const char* purpose) {
  const std::lock_guard lock(mutex_);
  purposes_.insert(purpose);
  return skipped_purpose_ != purpose;
}

void TestDevice::wait(Stream stream, const Event& event, const char* purpose) {
  if (stream == nullptr) return wait_on_host(event, purpose);
  if (!honours(purpose)) return;
  enqueue(stream, {.run = [] {}, .after = std::static_pointer_cast<bool>(event)});
}

void TestDevice::wait_on_host(const Event& event, const char* purpose) {
  if (!honours(purpose)) return;
  const std::lock_guard lock(mutex_);
  // An event can only wait for earlier ones, so some stream can always go on.
  while (!*static_cast<bool*>(event.get())) {
    Queue& queue = streams_[random_() % streams_.size()];
    for (uint64_t burst = 1 + random_() % 4; burst > 0 && !queue.empty(); --burst) {
      if (queue.front().after && !*queue.front().after) break;
      queue.front().run();
      queue.pop_front();
    }
  }
}

void TestDevice::copy(Stream stream, void* to, const void* from, size_t size) {
  enqueue(stream, {[=] { std::memcpy(to, from, size); }, {to, from}});
}

void TestDevice::pack(Stream stream, std::span<const ElementRun> runs, void* flat,
                      uint64_t* alarm) {
  const auto kernel = [=, runs = std::vector(runs.begin(), runs.end())] {
    for (const ElementRun& run : runs) {
      for (uint32_t i = 0; i < run.count; ++i) {
        if (!pack_element(run, i, flat)) *alarm = run.alarm;
      }
    }
  };
  enqueue(stream, {kernel, memory_of(runs, flat)});
}

void TestDevice::unpack(Stream stream, std::span<const ElementRun> runs, const void* flat) {
  const auto kernel = [=, runs = std::vector(runs.begin(), runs.end())] {
    for (const ElementRun& run : runs) {
      for (uint32_t i = 0; i < run.count; ++i) unpack_element(run, i, flat);
    }
  };
  enqueue(stream, {kernel, memory_of(runs, flat)});
}

void TestDevice::quantize(Stream stream, std::span<const QuantizeRun> runs,
                          const QuantizeArrays& arrays) {
  const auto kernel = [=, runs = std::vector(runs.begin(), runs.end())] {
    for (const QuantizeRun& run : runs) {
      for (uint32_t i = 0; i < run.count; i += QuantizeRun::kBlock) quantize_block(run, i, arrays);
    }
  };
  enqueue(stream, {kernel, {arrays.values, arrays.owed, arrays.lost, arrays.payload}});
}

std::set<std::string> TestDevice::purposes() {
  const std::lock_guard lock(mutex_);
  return purposes_;
}

int TestDevice::early_releases() {
  const std::lock_guard lock(mutex_);
  return early_releases_;
}

}  // namespace shardstep
