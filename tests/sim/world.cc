#include "tests/sim/world.h"

#include <fmt/format.h>

#include "tests/sim/worker.h"

namespace shardstep::sim {
namespace {

using namespace std::chrono_literals;

/// Far longer than any recovery takes.
constexpr Duration kTimeToFinish = 120s;

/// Starts the processes, restarts those that fail, and brings the faults.
class World {
 public:
  explicit World(const Plan& plan)
      : plan_(plan),
        timeline_(plan.seed),
        wires_(timeline_, plan),
        judge_(plan),
        ranks_(plan.workers) {
    // With that bug, each has an empty double that stands in for it across a partition.
    const uint32_t servers = plan.servers * (plan.bug == Bug::kNoMajority ? 2 : 1);
    for (uint32_t i = 0; i < servers; ++i) servers_.emplace_back(around_, i);
    for (uint32_t rank = 0; rank < plan.workers; ++rank) launch(rank, 10ms);
  }
  ~World() {
    ranks_.clear();
    timeline_.clear();
  }

  Outcome run() {
    calm_since_ = timeline_.now();
    if (plan_.faults > 0) timeline_.after(timeline_.up_to(150ms), [this] { strike(); });
    while (finished_ < plan_.workers && judge_.violation().empty() && !judge_.needs_operator()) {
      const bool goes_on = timeline_.run_next() && timeline_.now() - calm_since_ < kTimeToFinish;
      if (!goes_on) judge_.require(false, "the faults are over, and training does not finish");
      ++outcome_.events;
    }
    outcome_.violation = judge_.violation();
    outcome_.messages = wires_.messages();
    for (const Server& server : servers_) outcome_.failed_reads += server.failed_reads();
    return outcome_;
  }

 private:
  struct Rank {
    std::unique_ptr<WorkerProcess> process;
    bool finished = false;
  };

  void launch(uint32_t rank, Duration within) {
    timeline_.after(timeline_.up_to(within), [this, rank] {
      ranks_[rank].process = std::make_unique<WorkerProcess>(
          around_, rank, [this, rank](int code) { on_exit(rank, code); });
    });
  }

  // A fixed job needs all its ranks, so one that has finished runs again if another has not.
  void on_exit(uint32_t rank, int code) {
    if (code == 0) {
      ranks_[rank].finished = true;
      ++finished_;
      return;
    }
    launch(rank, timeline_.one_in(4) ? Duration(kTimeout) * 2 : 50ms);
    for (uint32_t other = 0; other < plan_.workers && plan_.mode == Mode::Sync; ++other) {
      if (!std::exchange(ranks_[other].finished, false)) continue;
      --finished_;
      launch(other, 50ms);
    }
  }

  /// Whether a majority could go on without that server's disk, and lose no checkpoint.
  bool can_spare_disk(const Server& server) const {
    const std::multiset<std::string> all = files_of(servers_, nullptr);
    const std::multiset<std::string> rest = files_of(servers_, &server);
    if (has_lost_server_ || rest.count("servers.json") + 1 < plan_.servers) return false;
    const auto newest = std::find_if(
        all.rbegin(), all.rend(), [](const std::string& file) { return file.ends_with(".done"); });
    if (newest == all.rend() || !rest.contains(*newest)) return false;
    for (uint32_t shard = 0; shard < plan_.servers; ++shard) {
      if (!rest.contains(fmt::format("{}.shard-{}-of-{}.sst", newest->substr(0, newest->find('.')),
                                     shard, plan_.servers))) {
        return false;
      }
    }
    return true;
  }

  void lose_disk(Server& server, Duration downtime) {
    if (!server.is_up() || !can_spare_disk(server)) return server.crash(downtime);
    server.lose_disk(downtime);
  }

  void lose_for_good(Server& server) {
    if (plan_.servers < 3 || !server.is_up() || !can_spare_disk(server)) return;
    has_lost_server_ = true;
    server.lose_disk(24h);
  }

  /// Some workers may reach both sides.
  void partition(Time until) {
    const auto put = [&](Machine& machine, int side) {
      machine.side = side;
      machine.partitioned_until = until;
    };
    for (uint32_t i = 0; i < plan_.servers; ++i)
      put(servers_[i].machine(), timeline_.one_in(2) ? 1 : -1);
    for (const Rank& rank : ranks_) {
      if (rank.process) put(rank.process->machine(), static_cast<int>(timeline_.below(3)) - 1);
    }
  }

  /// One server fails, once the job has all its copies.
  void strike_survivably() {
    if (judge_.is_whole()) {
      const uint64_t index = timeline_.below(plan_.servers);
      Server& server = servers_[index];
      const Duration downtime = timeline_.up_to(timeline_.one_in(2) ? Duration(20ms) : 600ms);
      const std::vector<std::pair<const char*, std::function<void()>>> faults = {
          {"the server crashes", [&] { server.crash(downtime); }},
          {"the server loses its disk", [&] { server.lose_disk(downtime); }},
          {"the server is gone for good", [&] { server.lose_disk(24h); }},
          {"the server gets SIGTERM", [&] { server.terminate(downtime); }},
          {"the server is cut off",
           [&] { server.machine().cut_off_until = timeline_.now() + kTimeout * 2; }}};
      const auto& [what, fault] = faults[timeline_.below(faults.size())];
      around_.trace("fault", fmt::format("{} (server {})", what, index));
      judge_.on_server_fault();
      fault();
      calm_since_ = timeline_.now();
      if (++outcome_.faults == plan_.faults) return;
    }
    timeline_.after(timeline_.up_to(60ms), [this] { strike_survivably(); });
  }

  void strike() {
    if (plan_.is_survivable) return strike_survivably();
    const bool splits = plan_.is_split && outcome_.faults == 0;
    const Duration duration =
        splits ? kTimeout + timeline_.up_to(kTimeout * 2)
               : timeline_.up_to(timeline_.one_in(2) ? Duration(100ms) : Duration(kTimeout) * 2);
    const Time until = timeline_.now() + duration;
    const uint64_t server_index = timeline_.below(plan_.servers);
    const uint64_t rank = timeline_.below(plan_.workers);
    Server& server = servers_[server_index];
    WorkerProcess* worker = ranks_[rank].process.get();
    std::vector<std::pair<const char*, std::function<void()>>> faults = {
        {"a connection breaks", [&] { wires_.break_one(); }},
        {"a connection breaks", [&] { wires_.break_one(); }},
        {"the server crashes", [&] { server.crash(duration); }},
        {"the server crashes", [&] { server.crash(duration); }},
        {"the server gets SIGTERM", [&] { server.terminate(duration); }},
        {"the server is paused", [&] { server.machine().paused_until = until; }},
        {"the server is cut off", [&] { server.machine().cut_off_until = until; }},
        {"the server's disk is full", [&] { server.fill_disk(duration); }},
        {"the worker is killed", [&] { worker->kill(); }},
        {"the worker is killed", [&] { worker->kill(); }},
        {"the worker is paused", [&] { worker->machine().paused_until = until; }},
        {"the worker is cut off", [&] { worker->machine().cut_off_until = until; }},
        {"the worker hangs", [&] { worker->hang_until(until); }}};
    constexpr size_t kWithoutWorker = 8;
    if (worker == nullptr) faults.resize(kWithoutWorker);
    for (int twice = 0; twice < 2 && plan_.replicas > 1; ++twice) {
      faults.insert(faults.end(),
                    {{"the server loses its disk", [&] { lose_disk(server, duration); }},
                     {"the server is gone for good", [&] { lose_for_good(server); }},
                     {"the network is partitioned", [&] { partition(until); }}});
    }
    const auto& [what, fault] = splits ? faults.back() : faults[timeline_.below(faults.size())];
    judge_.on_server_fault();
    around_.trace("fault", fmt::format("{} (server {}, worker {}, {:.3f} s)", what, server_index,
                                       rank, seconds(duration)));
    fault();
    calm_since_ = until;
    if (++outcome_.faults == plan_.faults) return;
    // Without that wait the next fault strikes in the middle of the recovery from this one.
    const Duration within = plan_.replicas > 1 && timeline_.one_in(2) ? 15ms : 60ms;
    timeline_.after(timeline_.up_to(within) + (timeline_.one_in(2) ? duration : Duration()),
                    [this] { strike(); });
  }

  const Plan& plan_;
  Timeline timeline_;
  Wires wires_;
  Judge judge_;
  std::deque<Server> servers_;
  HostSockets host_sockets_;
  const Surroundings around_{plan_, timeline_, wires_, judge_, servers_, host_sockets_};
  std::vector<Rank> ranks_;
  uint32_t finished_ = 0;
  bool has_lost_server_ = false;
  Time calm_since_;
  Outcome outcome_;
};

}  // namespace

Plan plan_for(uint64_t seed, Bug bug) {
  std::mt19937_64 random(~seed);
  const auto from_1_to = [&](uint32_t most) { return static_cast<uint32_t>(1 + random() % most); };
  Plan plan{.seed = seed, .bug = bug, .mode = static_cast<Mode>(seed % 3), .servers = from_1_to(3)};
  plan.slots = plan.mode == Mode::Async ? 1 : 1U << (from_1_to(3) - 1);
  plan.workers = plan.mode == Mode::Sync ? plan.slots : from_1_to(4);
  plan.tensors = plan.servers + from_1_to(2) - 1;
  plan.steps = plan.mode == Mode::Async ? 16 : 8;
  plan.checkpoint_every = from_1_to(2) == 1 ? 0 : 2 + from_1_to(3);
  if (plan.mode == Mode::Async && from_1_to(2) == 1)
    plan.max_staleness = static_cast<int>(from_1_to(3)) - 1;
  plan.has_table = from_1_to(3) == 1;
  plan.clips = from_1_to(3) == 1;
  plan.faults = from_1_to(4);  // Five could pass for a slot that kills its workers.
  plan.read_faults = from_1_to(3) - 1;
  plan.steps_on_workers = plan.mode == Mode::Sync && !plan.has_table && from_1_to(2) == 1;
  if (plan.mode == Mode::Sync && from_1_to(2) == 1) plan.ranks_per_host = 1 + from_1_to(2);
  if (plan.mode == Mode::Elastic && from_1_to(4) == 1) plan.slots = 8;
  plan.has_hooks = plan.mode != Mode::Async && from_1_to(2) == 1;
  plan.has_ema =
      plan.mode != Mode::Async && !plan.has_table && !plan.steps_on_workers && from_1_to(2) == 1;
  plan.loads_ahead = plan.mode == Mode::Elastic && from_1_to(2) == 1;
  if (plan.mode == Mode::Async && from_1_to(2) == 1) {
    plan.mode = Mode::Local;
    plan.slots = 8;  // A worker that is launched again may overlap with the one that it replaces.
    plan.max_staleness.reset();
    plan.has_table = plan.clips = false;
    plan.fragments = static_cast<int>(from_1_to(3));
    plan.local_steps = plan.fragments + static_cast<int>(from_1_to(4)) - 1;
    plan.delay = static_cast<int>(from_1_to(plan.local_steps / plan.fragments + 1)) - 1;
    plan.wire = std::array{"fp32", "int8", "int4"}[from_1_to(3) - 1];
  }
  if ((seed + 2) % 5 >= 3) return plan;
  plan.servers = std::array{2U, 3U, 3U, 3U, 4U, 5U}[from_1_to(6) - 1];
  plan.replicas = plan.servers > 2 && from_1_to(5) == 1 ? 3 : 2;
  plan.tensors = plan.servers + from_1_to(2) - 1;
  if (plan.mode == Mode::Sync || plan.mode == Mode::Elastic) {
    plan.steps = 12;
    plan.is_survivable = plan.servers > 2 && from_1_to(2) == 1;
  }
  if (plan.is_survivable) plan.read_faults = 0;
  plan.is_split = !plan.is_survivable && plan.servers <= 3 && from_1_to(3) == 1;
  if (plan.is_split) plan.replicas = plan.servers;
  if (plan.is_survivable && from_1_to(3) == 1) plan.checkpoint_every = 1;
  return plan;
}

Outcome simulate(const Plan& plan) { return World(plan).run(); }

std::string describe_failure(const Plan& plan, const Outcome& outcome) {
  return fmt::format("{}\nreplay: build/bin/simulate --first {} --count 1 --bug {} --verbose",
                     outcome.violation, plan.seed, static_cast<int>(plan.bug));
}

}  // namespace shardstep::sim
