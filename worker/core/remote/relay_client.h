#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <variant>

#include "common/os/posix.h"
#include "worker/core/net/link_listener.h"
#include "worker/core/remote/call_message.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// Connects the host or a caller of a remote module to the servers, and carries call messages
/// through them. It has a thread of its own, which also sends heartbeats. Thread-safe.
class RelayClient final : private LinkListener {
 public:
  enum class Role { kHost, kCaller };

  struct Delivery {
    uint64_t pair;
    CallMessage call_message;
  };
  /// For a host, from a shard of a job that it has opened.
  struct FromShard {
    uint64_t server_id;
    Message message;
  };
  /// For a host, once every server has had its offer.
  struct Offered {
    std::vector<uint64_t> server_ids;
  };
  /// Nothing follows an Error.
  using Mail = std::variant<Offered, msg::Paired, msg::Unpaired, Delivery, FromShard, Error>;

  /// `deliver` is called on the RelayClient's thread, and must not call it. Throws UsageError.
  RelayClient(Settings settings, std::string name, Role role, std::function<void(Mail)> deliver);
  RelayClient(const RelayClient&) = delete;
  RelayClient& operator=(const RelayClient&) = delete;
  ~RelayClient();

  /// Copies the call message's tensors, and never waits for the other end. The call messages of one
  /// pair must be sent one at a time.
  void send(uint64_t pair, CallMessage call_message);
  void send_to_server(uint64_t server_id, Message message);
  /// Unpaired answers it.
  void leave(uint64_t pair);

  /// Closes its connections soon. Nothing is sent after this.
  void stop();

  /// `job "J": remote module "M"`, for messages.
  const std::string& label() const { return label_; }

 private:
  struct Server {
    /// Nothing once it has answered.
    std::optional<std::string> trouble = "does not answer";
    uint64_t id = 0;
    Time last_heard;
    std::optional<BytePool> shared_pool;
  };
  struct Pair {
    size_t link = 0;
    CallMessageReader reader;
    std::deque<Bytes> unsent;
    /// The costs of pieces that the other end has yet to give credit for, and this one has.
    uint64_t in_flight = 0;
    uint64_t taken = 0;
    /// For a host: the costs of the call message that is arriving, of each that it has yet to
    /// answer, and of all those together.
    uint64_t arriving = 0;
    std::deque<uint64_t> unanswered;
    uint64_t backlog = 0;
  };

  void run();
  void on_connected(size_t link) override;
  void on_disconnected(size_t link, const std::string& why, Time now) override;
  void on_message(size_t link, Message message, Time now) override;
  void on_bad_message(size_t link, const Error& error, Time now) override;
  void abort(const Error& error, Time now) override;
  void on_welcome(size_t link, uint64_t server_id, Time now);
  void on_relay(const msg::Relay& relay, const Bytes& piece);
  void on_tick(Time now);
  void drain(uint64_t id, Pair& pair);
  std::string waiting_for() const;
  std::string address(size_t link) const { return settings_.servers[link].str(); }

  const Settings settings_;
  const std::string name_;
  const std::string label_;
  const Role role_;
  const std::function<void(Mail)> deliver_;
  const WakeupFd wakeup_;
  const BytePool private_pool_;

  /// Guards the rest.
  std::mutex mutex_;
  std::vector<Server> servers_;
  std::map<uint64_t, Pair> pairs_;
  std::vector<std::pair<size_t, Message>> sends_;
  std::vector<Mail> mail_;
  /// Every server has answered.
  bool greeted_ = false;
  /// That, and for a caller there is a host too.
  bool started_ = false;
  bool stopped_ = false;
  /// The names that the server does know.
  std::string others_;
  const Time began_ = Clock::now();
  Time next_tick_;
  Time next_report_;
  std::thread thread_;
};

}  // namespace shardstep
