#include "tests/sim/worker.h"

#include <fmt/format.h>

#include "tests/sim/script.h"

namespace shardstep::sim {
namespace {

using namespace std::chrono_literals;

constexpr int kKilled = 137;

/// Unwinds the fiber of a process that has been killed.
struct Killed {};

}  // namespace

class WorkerProcess::Line final : public ClientHandle {
 public:
  Line(WorkerProcess& process, Client client)
      : process_(process),
        around_(process.around_),
        client_(std::move(client)),
        sockets_(client_.control_link() + 1) {
    for (size_t link = 0; link < sockets_.size(); ++link) dial(link, 0ms);
    if (const uint32_t ranks = around_.plan.ranks_per_host; ranks > 1 && around_.plan.workers > 1)
      client_.offer_host_sums(1 + process.rank_ / ranks, true);
  }
  ~Line() override { hang_up(); }

  void post(Command command) override {
    if (process_.killed_ || client_.stopped()) return;
    command(client_, around_.timeline.now());
    apply_effects();
  }

  std::optional<ClientEvent> next(Duration patience) override {
    if (patience == Duration() && events_.empty()) return std::nullopt;
    if (!process_.wait_until([this] { return !events_.empty(); })) throw Killed();
    ClientEvent event = std::move(events_.front());
    events_.pop_front();
    return event;
  }

  void join() override {
    process_.wait_until([this] { return client_.stopped(); });
  }

 private:
  void schedule(Time when, std::function<void()> work) {
    around_.timeline.at(when, [this, alive = std::weak_ptr(alive_), work = std::move(work)] {
      if (alive.expired() || client_.stopped()) return;
      const Time resumes = process_.machine_->paused_until;
      if (resumes > around_.timeline.now()) return schedule(resumes, work);
      work();
      apply_effects();
    });
  }

  void dial(size_t link, Duration delay) {
    schedule(around_.timeline.now() + delay, [this, link, serial = ++dials_[link]] {
      if (serial != dials_[link]) return;
      const auto receive = [this, link](std::optional<Message> message) {
        message ? client_.on_message(link, std::move(*message), around_.timeline.now())
                : lose(link);
        apply_effects();
      };
      sockets_[link] = std::make_shared<Socket>(Socket{process_.machine_, receive});
      around_.server_at(client_.address_of(link), *process_.machine_).accept(sockets_[link])
          ? client_.on_connected(link)
          : lose(link);
    });
  }

  // As ZeroMQ does, it dials again whatever the Client thinks of that.
  void lose(size_t link) {
    dial(link, 100ms);
    client_.on_disconnected(link, "refuses connections", around_.timeline.now());
  }

  void hang_up() {
    for (const auto& socket : std::exchange(sockets_, {})) {
      if (socket) around_.wires.close(*socket);
    }
    if (!host_epoch_) return;
    const Epoch epoch = *std::exchange(host_epoch_, std::nullopt);
    around_.host_sockets.stop_listening(epoch, process_.rank_);
    for (uint32_t rank = client_.host()->first; rank < client_.host()->end(); ++rank) {
      if (rank != process_.rank_) around_.host_sockets.send(epoch, process_.rank_, rank, {});
    }
  }

  void listen_to_host(Epoch epoch) {
    host_epoch_ = epoch;
    around_.host_sockets.listen(epoch, process_.rank_, [this, epoch](uint32_t from) {
      schedule(around_.timeline.now() + around_.timeline.up_to(2ms), [this, epoch, from] {
        client_.on_host_message(from, around_.host_sockets.receive(epoch, from, process_.rank_),
                                around_.timeline.now());
      });
    });
  }

  void apply_effects() {
    Client::Effects effects = client_.take_effects();
    for (const auto& [link, message] : effects.sends) {
      if (sockets_[link]) around_.wires.send(*sockets_[link], message);
    }
    for (const size_t link : effects.dials) {
      if (const auto socket = std::exchange(sockets_[link], nullptr)) around_.wires.close(*socket);
      dial(link, 0ms);
    }
    if (const auto epoch = client_.host_epoch(); epoch && client_.host() != nullptr) {
      if (!host_epoch_) listen_to_host(*epoch);
      for (auto& [rank, message] : effects.host_sends)
        around_.host_sockets.send(*epoch, process_.rank_, rank, std::move(message));
    }
    for (const std::string& note : effects.notes)
      around_.trace(fmt::format("worker {}", process_.rank_), note);
    for (ClientEvent& event : effects.events) events_.push_back(std::move(event));
    if (!effects.events.empty()) process_.wake(around_.timeline.now());
    if (client_.stopped()) return hang_up();
    if (tick_ && *tick_ <= client_.next_tick()) return;
    tick_ = client_.next_tick();
    schedule(*tick_, [this, tick = tick_] {
      if (tick_ != tick) return;
      tick_.reset();
      client_.on_tick(around_.timeline.now());
    });
  }

  WorkerProcess& process_;
  const Surroundings& around_;
  Client client_;
  std::vector<std::shared_ptr<Socket>> sockets_;
  /// By link. Only the last counts.
  std::map<size_t, uint64_t> dials_;
  std::deque<ClientEvent> events_;
  std::optional<Time> tick_;
  std::optional<Epoch> host_epoch_;
  std::shared_ptr<void> alive_ = std::make_shared<char>();
};

WorkerProcess::WorkerProcess(const Surroundings& around, uint32_t rank,
                             std::function<void(int)> on_exit)
    : around_(around), rank_(rank), on_exit_(std::move(on_exit)), fiber_([this] { run(); }) {
  wake(now());
}

WorkerProcess::~WorkerProcess() {
  on_exit_ = [](int) {};
  kill();
}

void WorkerProcess::kill() {
  killed_ = true;
  if (running()) fiber_.resume();
}

void WorkerProcess::run() {
  int code = 0;
  try {
    if (killed_) throw Killed();
    run_script(around_.plan, rank_, *this, around_.judge, [this] { return connections_; });
  } catch (const Killed&) {
    code = kKilled;
  } catch (const std::exception& error) {
    const std::string text = error.what();
    const auto* known = dynamic_cast<const Error*>(&error);
    code = known != nullptr ? known->exit_code() : 1;
    if (text.find("is marked as complete") != std::string::npos) around_.judge.on_unmarked_parts();
    // A relaunch may come before the servers have missed the last one.
    const bool too_soon =
        text.find("is taken") != std::string::npos || text.find("claim rank") != std::string::npos;
    around_.judge.require(too_soon || code == static_cast<int>(ExitCode::kRunAgain) ||
                              code == static_cast<int>(ExitCode::kUnavailable) ||
                              tells_of_failed_save(text) ||
                              (text.find("no checkpoint") != std::string::npos &&
                               around_.judge.may_have_no_checkpoint()),
                          "a worker failed: " + text);
    around_.judge.require(!around_.plan.is_survivable,
                          "a script did not outlive a server: " + text);
    around_.trace(fmt::format("worker {}", rank_), text);
  }
  around_.trace(fmt::format("worker {}", rank_), fmt::format("exits with {}", code));
  on_exit_(code);
}

std::unique_ptr<ClientHandle> WorkerProcess::connect(const Settings& /*settings*/, Client client) {
  ++connections_;
  return std::make_unique<Line>(*this, std::move(client));
}

void WorkerProcess::sleep(Duration duration) {
  const Time end = now() + duration;
  wake(end);
  if (!wait_until([&] { return now() >= end; })) throw Killed();
}

bool WorkerProcess::wait_until(const std::function<bool()>& condition) {
  while (!killed_ && !condition()) fiber_.yield();
  return !killed_;
}

void WorkerProcess::wake(Time when) {
  around_.timeline.at(when, [this, alive = std::weak_ptr(alive_)] {
    if (alive.expired() || !running()) return;
    const Time resumes = std::max(machine_->paused_until, hung_until_);
    resumes > now() ? wake(resumes) : fiber_.resume();
  });
}

}  // namespace shardstep::sim
