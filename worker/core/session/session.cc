#include "worker/core/session/session.h"

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

Session::Session(Network& network, const Settings& settings, msg::Attach request,
                 std::shared_ptr<const Placement> placement, Hooks hooks)
    : who_(fmt::format("{}: {}", job_label(*request.spec), settings.label())),
      hooks_(std::move(hooks)),
      connection_(network.connect(settings,
                                  Client(std::move(request), std::move(placement), network.now()))),
      start_(expect_answer<msg::Started>(await({}))) {}

Session::~Session() { abandon("exited without calling close()"); }

void Session::check_open() const {
  if (ended_by_) throw_typed(*ended_by_);
}

msg::Done Session::fetch(int array, const OnChunk& on_chunk) {
  return call([array](Client& client, Time now) { client.fetch(array, now); }, on_chunk);
}

Bytes Session::take_result(const PieceKey& key) {
  check_open();
  const auto has_come = [&] { return results_.contains(key); };
  if (!has_come()) expect_answer<IncomingPiece>(await({}, has_come));
  return std::move(results_.extract(key).mapped());
}

bool Session::checkpoint(uint64_t digest) {
  const auto answer = call<msg::Checkpointed>(
      [report = hooks_.full_report(), digest](Client& client, Time now) mutable {
        client.checkpoint(std::move(report), digest, now);
      });
  if (!answer.error.empty()) throw DataError(fmt::format("{}: {}", who_, printable(answer.error)));
  return !answer.needs_snapshot;
}

std::optional<msg::Done> Session::follow(const OnChunk& on_chunk,
                                         const std::function<bool()>& enough) {
  check_open();
  if (enough()) return std::nullopt;
  ClientEvent event = await(on_chunk, enough);
  if (std::holds_alternative<IncomingChunk>(event)) return std::nullopt;
  return expect_answer<msg::Done>(std::move(event));
}

std::optional<ClientEvent> Session::next_answer(const OnChunk& on_chunk, bool waits) {
  check_open();
  return handle_events(on_chunk, {}, waits);
}

ClientEvent Session::await(const OnChunk& on_chunk, const std::function<bool()>& enough) {
  return handle_events(on_chunk, enough, true).value();
}

std::optional<ClientEvent> Session::handle_events(const OnChunk& on_chunk,
                                                  const std::function<bool()>& enough,
                                                  bool waits) try {
  for (Time next_check = Clock::now() + kInterruptInterval;;) {
    auto event = connection_->next(waits ? Duration(kInterruptInterval) : Duration());
    if (const Time now = Clock::now(); now >= next_check) {
      hooks_.check_interrupt();
      next_check = now + kInterruptInterval;
    }
    if (!event && !waits) return std::nullopt;
    if (!event) continue;
    if (const auto* chunk = std::get_if<IncomingChunk>(&*event)) {
      expect(on_chunk != nullptr, "a chunk is out of turn");
      on_chunk(*chunk);
      if (enough && enough()) return event;
    } else if (const auto* rows = std::get_if<IncomingRows>(&*event)) {
      hooks_.on_rows(*rows);
    } else if (auto* piece = std::get_if<IncomingPiece>(&*event)) {
      results_[piece->key] = std::move(piece->payload);
      if (enough && enough()) return event;
    } else if (auto* run = std::get_if<IncomingStateRun>(&*event)) {
      state_runs_.push_back(std::move(*run));
    } else if (auto* admission = std::get_if<Admission>(&*event)) {
      admission_ = std::move(*admission);
    } else if (const auto* hurry = std::get_if<msg::Hurry>(&*event)) {
      hurried_round_ = hurry->round;
    } else if (const auto* question = std::get_if<msg::AskReport>(&*event)) {
      msg::Report report = hooks_.full_report();
      report.round = question->round;
      post([report = std::move(report)](Client& client, Time) mutable {
        client.report(std::move(report));
      });
    } else if (const auto* error = std::get_if<Error>(&*event)) {
      end(*error);
      throw_typed(*error);
    } else if (const auto* moved = std::get_if<msg::Moved>(&*event)) {
      end(OtherCut(who_, *moved));
      throw OtherCut(who_, *moved);
    } else if (std::holds_alternative<msg::Closed>(*event)) {
      end(UsageError(who_ + " has closed its optimizer, and cannot use it again."));
      msg::Done done;
      done.operation = Operation::Close;
      return done;
    } else {
      return event;
    }
  }
} catch (...) {
  abandon("was interrupted");
  throw;
}

void Session::abandon(const std::string& did, ExitCode code) noexcept {
  if (is_over()) return;
  const Error error(code, fmt::format("{} {}.", who_, did));
  connection_->post([error](Client& client, Time now) { client.abort(error, now); });
  end(error);
}

void Session::end(const Error& error) {
  ended_by_ = error;
  connection_->join();
}

}  // namespace shardstep
