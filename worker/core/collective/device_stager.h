#pragma once

#include <cstring>
#include <memory>
#include <utility>

#include "worker/core/device/device.h"

namespace shardstep {

/// Copies between a device and any host memory, through pinned memory and on a stream of its own.
/// Each call returns when its copy is done. One thread at a time may use it.
class DeviceStager {
 public:
  DeviceStager(std::shared_ptr<Device> device, size_t largest_copy)
      : device_(std::move(device)),
        stream_(device_->make_stream()),
        pinned_(device_->allocate_pinned(largest_copy)) {}

  /// `ready` is the point at which the program has handed the tensor over.
  void read(const Device::Event& ready, const void* from, const Bytes& to) {
    device_->wait(stream_.get(), ready, "a tensor to be computed before a collective reads it");
    copy(pinned_.data(), from, to.size());
    std::memcpy(to.data(), pinned_.data(), to.size());
  }

  void write(const Device::Event& ready, const Bytes& from, void* to) {
    std::memcpy(pinned_.data(), from.data(), from.size());
    device_->wait(stream_.get(), ready, "the program to finish with a collective's output");
    copy(to, pinned_.data(), from.size());
  }

 private:
  void copy(void* to, const void* from, size_t size) {
    device_->copy(stream_.get(), to, from, size);
    device_->wait_on_host(device_->record(stream_.get()), "a piece of a collective to be copied");
  }

  std::shared_ptr<Device> device_;
  std::shared_ptr<void> stream_;
  Bytes pinned_;
};

}  // namespace shardstep
