#include "worker/core/session.h"

#include <fmt/format.h>

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kInterruptInterval(100);

}  // namespace

Session::Session(const Settings& settings, const JobSpec& spec,
                 std::shared_ptr<const Placement> placement, std::function<void()> check_interrupt)
    : who_(fmt::format("{}: rank {}", job_label(spec), settings.rank)),
      check_interrupt_(std::move(check_interrupt)),
      connection_(std::make_unique<Connection>(
          settings.servers, Client(spec, std::move(placement), settings.rank, Clock::now()))) {
  await({});
}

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
  msg::Done done = await(on_chunk);
  if (done.operation == Operation::Close) {
    end(UsageError(who_ + " has closed its optimizer, and cannot use it again."));
  }
  return done;
}

msg::Done Session::fetch(const msg::Fetch& request, const OnChunk& on_chunk) {
  check_open();
  connection_->post([request](Client& client, Time now) { client.fetch(request, now); });
  return await(on_chunk);
}

msg::Done Session::await(const OnChunk& on_chunk) try {
  for (Time next_check = Clock::now() + kInterruptInterval;;) {
    auto event = connection_->next(kInterruptInterval);
    if (const Time now = Clock::now(); now >= next_check) {
      check_interrupt_();
      next_check = now + kInterruptInterval;
    }
    if (!event) continue;
    if (auto* done = std::get_if<msg::Done>(&*event)) return std::move(*done);
    if (const auto* error = std::get_if<Error>(&*event)) {
      end(*error);
      throw_typed(*error);
    }
    on_chunk(std::get<IncomingChunk>(*event));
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
