#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "worker/core/collective/device_stager.h"
#include "worker/core/net/network.h"
#include "worker/core/packing/serial_executor.h"
#include "worker/core/tensor/tensor_view.h"

namespace shardstep {

/// One call of a process group, over contiguous memory.
struct Collective {
  /// All but `piece`, `bytes` and `wants_result`.
  msg::Reduce header;
  /// Either may be null, and they may be the same. Neither may be touched until it has finished.
  TensorView input;
  TensorView output;
  /// For a float32 Sum that is to take the job's codec: on the host, and as in OutgoingPiece.
  TensorView residual;
  /// The size of an input.
  uint64_t bytes = 0;
  /// For Concatenate: how many ranks have an input. The output has them all, in rank order.
  uint32_t inputs = 1;
  Duration timeout = Duration::max();
};

/// A rank's connection to a job that has no tensors and only reduces: all that a process group
/// needs. Thread-safe, but only one thread may call next_finished().
class Communicator {
 public:
  /// Group and sequence.
  using Id = std::pair<uint64_t, uint64_t>;

  /// Returns once every rank has arrived. It calls `check_interrupt` meanwhile, which may throw.
  Communicator(const Options& options, const std::function<void()>& check_interrupt,
               Network& network = zmq_network());
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  bool has_codec() const { return spec_.codec != Codec::None; }
  /// Never waits, for a device or the network. The calls of one group must be started in order.
  void start(Collective collective);
  /// Waits for any collective to have its whole output in place. Returns nothing after leave(), and
  /// throws once the job has failed.
  std::optional<Id> next_finished();
  /// A rank that then needs this one fails the job.
  void leave();

 private:
  struct Stagers {
    std::shared_ptr<Device> device;
    DeviceStager reader;
    DeviceStager writer;
  };
  struct Call {
    Collective collective;
    /// Of each input.
    uint64_t piece_bytes = 0;
    uint32_t pieces = 0;
    /// Null for memory on the host.
    Stagers* stagers = nullptr;
    Device::Event ready;
    uint32_t answered = 0;

    uint64_t bytes_in(uint32_t piece) const {
      return std::min(piece_bytes, collective.bytes - piece * piece_bytes);
    }
  };

  void await_start(const std::function<void()>& check_interrupt);
  void abort(const Error& why);
  Stagers* stagers_for(int device);
  uint64_t piece_bytes_for(const Collective& collective) const;
  void send(const Call& call);
  /// Returns true if it was the call's last.
  bool receive(const IncomingPiece& piece);

  const Settings settings_;
  const JobSpec spec_;
  std::unique_ptr<ClientHandle> client_;
  /// For what is read from a device.
  BytePool pool_;

  std::mutex mutex_;
  std::map<Id, std::shared_ptr<Call>> calls_;
  /// By device.
  std::map<int, Stagers> stagers_;
  /// Waits for inputs on a device. Once there is one it sends everything, to keep the order.
  std::optional<SerialExecutor> sender_;
};

}  // namespace shardstep
