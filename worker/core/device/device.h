#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/memory/bytes.h"
#include "worker/core/device/element_run.h"
#include "worker/core/device/quantize_run.h"

namespace shardstep {

/// An accelerator, as far as the core needs one. Work is queued on streams and runs later, in
/// order within a stream and in no order between streams. Thread-safe. Calls throw Error.
class Device {
 public:
  /// For CUDA a cudaStream_t, so a front end's own streams fit.
  using Stream = void*;
  /// A point in a stream.
  using Event = std::shared_ptr<void>;

  virtual ~Device() = default;

  // Memory must not be released while queued work uses it. It may outlive the Device.
  virtual Bytes allocate(size_t size) = 0;
  /// Host memory that the device can copy at full speed, and that its kernels can write.
  virtual Bytes allocate_pinned(size_t size) = 0;
  /// A stream that waits for no other unless it is told to. get() gives its Stream.
  virtual std::shared_ptr<void> make_stream() = 0;

  /// The point after all that is queued on `stream` now.
  virtual Event record(Stream stream) = 0;
  // `purpose` completes "waiting for ...". It is for errors, and lets a test take one wait away.
  /// Makes what is queued on `stream` from now on wait.
  virtual void wait(Stream stream, const Event& event, const char* purpose) = 0;
  /// Makes the calling thread wait.
  virtual void wait_on_host(const Event& event, const char* purpose) = 0;

  /// Between device and pinned memory, either way.
  virtual void copy(Stream stream, void* to, const void* from, size_t size) = 0;
  /// Runs pack_element() over `runs`. If any raise their alarms, one goes to the pinned `alarm`.
  virtual void pack(Stream stream, std::span<const ElementRun> runs, void* flat,
                    uint64_t* alarm) = 0;
  virtual void unpack(Stream stream, std::span<const ElementRun> runs, const void* flat) = 0;
  /// Runs quantize_block() over `runs`.
  virtual void quantize(Stream stream, std::span<const QuantizeRun> runs,
                        const QuantizeArrays& arrays) = 0;
};

// worker/cuda has these two, in one version for builds with CUDA and one for builds without.

/// Nothing if there is a CUDA device to use, else the reason.
std::optional<std::string> why_no_cuda();
/// Throws UnavailableError.
std::shared_ptr<Device> open_cuda_device(int index);

}  // namespace shardstep
