#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "worker/core/device/device.h"

namespace shardstep {

/// A Device in host memory that is as awkward as the contract allows, to test the code above it
/// without a GPU. Queued work runs only when somebody waits, with the streams interleaved in a
/// seeded random order. Memory is full of NaNs when it is new and once it is released.
///
/// The null stream stands for the host, whose work is never late. So with SHARDSTEP_TEST_DEVICE set
/// to a seed, a real model on the CPU trains through this device.
class TestDevice final : public Device, public std::enable_shared_from_this<TestDevice> {
 public:
  /// The waits for `skipped_purpose` are ignored, as if the code did not have them.
  explicit TestDevice(uint64_t seed, std::string skipped_purpose = {})
      : random_(seed), skipped_purpose_(std::move(skipped_purpose)) {}

  Bytes allocate(size_t size) override;
  Bytes allocate_pinned(size_t size) override { return allocate(size); }
  std::shared_ptr<void> make_stream() override;
  Event record(Stream stream) override;
  void wait(Stream stream, const Event& event, const char* purpose) override;
  void wait_on_host(const Event& event, const char* purpose) override;
  void copy(Stream stream, void* to, const void* from, size_t size) override;
  void pack(Stream stream, std::span<const ElementRun> runs, void* flat, uint64_t* alarm) override;
  void unpack(Stream stream, std::span<const ElementRun> runs, const void* flat) override;
  void quantize(Stream stream, std::span<const QuantizeRun> runs,
                const QuantizeArrays& arrays) override;

  /// Of every wait so far.
  std::set<std::string> purposes();
  /// How often memory was released while queued work still used it.
  int early_releases();

 private:
  struct Work {
    std::function<void()> run;
    std::vector<const void*> uses;
    /// It cannot start before this is true.
    std::shared_ptr<bool> after;
  };
  using Queue = std::deque<Work>;

  void enqueue(Stream stream, Work work);
  bool honours(const char* purpose);
  void release(std::vector<std::byte>& block);

  std::mutex mutex_;
  std::mt19937_64 random_;
  std::string skipped_purpose_;
  std::deque<Queue> streams_;
  std::set<std::string> purposes_;
  int early_releases_ = 0;
  /// Every block, kept so that work that runs too late finds poison and does not crash.
  std::deque<std::vector<std::byte>> blocks_;
};

}  // namespace shardstep
