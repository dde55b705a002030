#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "worker/core/net/network.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

/// The job has moved under other workers, and so has chunks that are not this worker's own choice.
struct OtherCut : MismatchError {
  OtherCut(const std::string& who, const msg::Moved& moved)
      : MismatchError(who + " has other chunks than the job has had since it moved."),
        chunk_bytes(moved.chunk_bytes),
        cut_for(moved.cut_for) {}

  uint32_t chunk_bytes;
  uint32_t cut_for;
};

/// The training thread's blocking view of a ClientHandle. Once a wait has thrown, the session is
/// over and every later call throws the same error. Not thread-safe.
class Session {
 public:
  using OnChunk = std::function<void(const IncomingChunk&)>;

  /// What a wait needs from the program.
  struct Hooks {
    /// Called now and then, and may throw.
    std::function<void()> check_interrupt;
    /// This worker's report, with nothing withheld.
    std::function<msg::Report()> full_report;
    std::function<void(const IncomingRows&)> on_rows;
    /// Returns once no other thread is about to post().
    std::function<void()> settle;
  };

  /// Returns when the job has started.
  Session(Network& network, const Settings& settings, msg::Attach request,
          std::shared_ptr<const Placement> placement, Hooks hooks);
  ~Session();

  const msg::Started& start() const { return start_; }
  const Admission& admission() const { return admission_; }

  /// For a call of the Client that has no answer. Any thread may use this one.
  void post(ClientHandle::Command command) { connection_->post(std::move(command)); }
  Bytes shared_block(uint32_t shard, size_t size) { return connection_->shared_block(shard, size); }
  /// For one that has. A round that closes the job ends in a Done of Operation::Close.
  template <typename Answer = msg::Done>
  Answer call(ClientHandle::Command command, const OnChunk& on_chunk = {}) {
    check_open();
    post(std::move(command));
    return expect_answer<Answer>(await(on_chunk));
  }
  template <typename Answer, typename Question>
  Answer ask(Question question) {
    return call<Answer>([question = std::move(question)](Client& client, Time now) mutable {
      client.ask(std::move(question), now);
    });
  }

  /// Goes on with a round that was post()ed, until it ends or there is `enough`.
  std::optional<msg::Done> follow(const OnChunk& on_chunk, const std::function<bool()>& enough);

  /// The next answer to a call that was post()ed. Unless it `waits`, nothing if none has come.
  std::optional<ClientEvent> next_answer(const OnChunk& on_chunk, bool waits);
  /// Whether a Hurry for that round has been seen.
  bool is_hurried(uint64_t round) const { return hurried_round_ == round; }

  /// `array` is a state array's number, or -1 for the weights.
  msg::Done fetch(int array, const OnChunk& on_chunk);
  /// Those that a fetch() has brought.
  std::vector<IncomingStateRun> take_state_runs() { return std::exchange(state_runs_, {}); }
  /// Waits for the result of a piece that was post()ed.
  Bytes take_result(const PieceKey& key);
  /// Returns true once the step is durable. If that fails it throws DataError, and the job goes on.
  /// It returns false at once if there is a `digest`, and no snapshot has that.
  bool checkpoint(uint64_t digest = 0);

  /// Leaves, and tells the others that this rank `did` something, unless the job is over already.
  void abandon(const std::string& did, ExitCode code = ExitCode::kRunAgain) noexcept;

  bool is_over() const { return ended_by_.has_value(); }
  /// Throws if the job is over.
  void check_open() const;

 private:
  /// Handles what comes in on the way, and returns the event that ends the wait. That is a chunk
  /// or a piece if there is `enough` after it.
  ClientEvent await(const OnChunk& on_chunk, const std::function<bool()>& enough = {});
  std::optional<ClientEvent> handle_events(const OnChunk& on_chunk,
                                           const std::function<bool()>& enough, bool waits);
  void end(const Error& error);

  template <typename Answer>
  Answer expect_answer(ClientEvent event) {
    auto* answer = std::get_if<Answer>(&event);
    if (answer == nullptr) abandon("got the wrong answer from a server");
    expect(answer != nullptr, "a server answered another question");
    return std::move(*answer);
  }

  std::string who_;
  Hooks hooks_;
  std::unique_ptr<ClientHandle> connection_;
  std::optional<Error> ended_by_;
  Admission admission_;
  std::optional<uint64_t> hurried_round_;
  std::map<PieceKey, Bytes> results_;
  std::vector<IncomingStateRun> state_runs_;
  msg::Started start_;
};

}  // namespace shardstep
