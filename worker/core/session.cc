#include "worker/core/session.h"

#include <fmt/format.h>

#include "common/text.h"

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval(100);

}  // namespace

Session::Session(const Settings& settings, msg::Attach request,
                 std::shared_ptr<const Placement> placement, Hooks hooks)
    : who_(fmt::format("{}: rank {}", job_label(*request.spec), settings.rank)),
      hooks_(std::move(hooks)),
      connection_(std::make_unique<Connection>(
          settings.servers, Client(std::move(request), std::move(placement), Clock::now()))),
      start_(await<msg::Started>({})) {}

Session::~Session() { abandon("exited without calling close()"); }

void Session::check_open() const {
  if (ended_by_) throw_typed(*ended_by_);
}

void Session::push(OutgoingChunk chunk) {
  connection_->post(
      [chunk = std::move(chunk)](Client& client, Time) mutable { client.push(std::move(chunk)); });
}

msg::Done Session::commit(msg::Commit commit, std::vector<OutgoingChunk> buffers,
                          const OnChunk& on_chunk) {
  check_open();
  connection_->post(
      [commit = std::move(commit), buffers = std::move(buffers)](Client& client, Time now) mutable {
        client.commit(std::move(commit), std::move(buffers), now);
      });
  msg::Done done = await<msg::Done>(on_chunk);
  if (done.operation == Operation::Close) {
    end(UsageError(who_ + " has closed its optimizer, and cannot use it again."));
  }
  return done;
}

msg::Done Session::fetch(const msg::Fetch& request, const OnChunk& on_chunk) {
  check_open();
  connection_->post([request](Client& client, Time now) { client.fetch(request, now); });
  return await<msg::Done>(on_chunk);
}

void Session::checkpoint() {
  check_open();
  connection_->post([report = hooks_.full_report()](Client& client, Time now) mutable {
    client.checkpoint(std::move(report), now);
  });
  const std::string error = await<msg::Checkpointed>({}).error;
  if (!error.empty()) throw DataError(fmt::format("{}: {}", who_, printable(error)));
}

template <typename Event>
Event Session::await(const OnChunk& on_chunk) try {
  for (Time next_check = Clock::now() + kInterruptInterval;;) {
    auto event = connection_->next(kInterruptInterval);
    if (const Time now = Clock::now(); now >= next_check) {
      hooks_.check_interrupt();
      next_check = now + kInterruptInterval;
    }
    if (!event) continue;
    if (auto* awaited = std::get_if<Event>(&*event)) return std::move(*awaited);
    if (const auto* error = std::get_if<Error>(&*event)) {
      end(*error);
      throw_typed(*error);
    }
    if (std::holds_alternative<msg::AskReport>(*event)) {
      connection_->post([report = hooks_.full_report()](Client& client, Time) mutable {
        client.report(std::move(report));
      });
    } else {
      on_chunk(std::get<IncomingChunk>(*event));
    }
  }
} catch (...) {
  abandon("was interrupted");
  throw;
}

void Session::abandon(const std::string& did) noexcept {
  if (is_over()) return;
  const PeerLostError error(fmt::format("{} {}.", who_, did));
  connection_->post([error](Client& client, Time now) { client.abort(error, now); });
  end(error);
}

void Session::end(const Error& error) {
  ended_by_ = error;
  connection_->join();
}

}  // namespace shardstep
