#pragma once

#include <condition_variable>
#include <mutex>
#include <variant>

#include "tests/fuzz/rig.h"
#include "worker/core/net/network.h"

namespace shardstep::fuzz {

/// All that came to a Rig from outside while honest workers trained on it.
struct Conversation {
  using Event = std::variant<Packet, std::function<void(Rig&)>>;

  std::vector<Event> events;
  /// Those of `events`, and those between the servers, by type.
  std::map<wire::Body, std::vector<Packet>> packets;
};

/// Runs real workers on a Rig. They take turns, so every recording of them is the same.
class Recorder final : public Network {
 public:
  Recorder();

  /// Returns once each of `workers` has been through `script`, which gets its rank.
  void run(int workers, const std::function<void(int)>& script);
  void happen(const std::function<void(Rig&)>& event);
  /// From a script: breaks that worker's connections.
  void cut();
  void send(const Packet& packet);
  Conversation take() { return std::move(conversation_); }

 private:
  class RecordingHandle;

  std::unique_ptr<ClientHandle> connect(const Settings& settings, Client client) override;
  Time now() override { return rig_.now(); }
  void sleep(Duration duration) override;
  uint64_t random() override { return ++last_number_; }

  void wait_until(const std::function<bool()>& condition);
  void pass_turn();
  void await_turn(int rank);
  /// Carries messages until there is none.
  void pump();

  Rig rig_;
  Conversation conversation_;
  std::vector<RecordingHandle*> lines_;
  uint64_t last_number_ = 0;

  std::mutex mutex_;
  std::condition_variable turn_changed_;
  /// The ranks that are running. It is the turn of the first.
  std::deque<int> turns_;
  size_t idle_turns_ = 0;
};

/// Of every kind of job, with rows, checkpoints, restarts, an import and broken connections.
const std::vector<Conversation>& conversations();

/// Places in conversations().
enum ConversationName { kFixed, kFixedRows, kElastic, kAsync, kBounded, kImported };

}  // namespace shardstep::fuzz
