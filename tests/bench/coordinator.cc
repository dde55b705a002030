// bench-coordinator sync|elastic WORKERS SERVERS STEPS
//
// Prints the seconds that the real Coordinator takes for a step, with the decoding and encoding of
// its messages. Its workers and shards are played here, outside the timing.

#include "server/coordinator/coordinator.h"

#include <deque>

#include <fmt/format.h>

#include "common/os/posix.h"

namespace shardstep {
namespace {

constexpr Epoch kEpoch{1};
constexpr Peer kFirstShard = 1'000'000;
/// Of 4 MiB each, as in a model of 100M parameters.
constexpr size_t kTensors = 100;

JobSpec job(Mode mode, uint32_t workers, uint32_t servers) {
  JobSpec spec{.name = "job",
               .optimizer = OptimizerKind::SGD,
               .world_size = workers,
               .chunk_bytes = 256U << 10U,
               .timeout_ms = 60'000,
               .mode = mode};
  for (size_t i = 0; i < kTensors; ++i)
    spec.tensors.push_back({.name = fmt::to_string(i), .shape = {int64_t{1} << 20U}});
  for (uint32_t id = 1; id <= servers; ++id) {
    spec.server_ids.push_back(id);
    spec.addresses.push_back(fmt::format("server:{}", id));
  }
  return spec;
}

class Play {
 public:
  explicit Play(const JobSpec& spec)
      : spec_(spec),
        chunks_(Placement(spec).chunks().size()),
        coordinator_(server_, kEpoch, request_of(0)) {
    const uint32_t founders = is_open(spec) ? 1 : spec.world_size;
    for (uint32_t rank = 0; rank < founders; ++rank) coordinator_.attach(rank, request_of(rank));
    for (uint32_t shard = 0; shard < spec.addresses.size(); ++shard)
      post(kFirstShard + shard,
           msg::Register{.shard = shard, .workers = founders, .window = spec.world_size});
    settle();
    for (uint32_t rank = 0; rank < founders; ++rank) post(rank, commit());
    ++round_;
    settle();
    if (!is_open(spec)) return;
    post(0, msg::Request{});
    settle();
    for (uint32_t rank = 1; rank < spec.world_size; ++rank)
      coordinator_.attach(rank, request_of(rank));
  }

  Duration step() {
    spent_ = {};
    msg::Request request;
    request.until = UINT64_MAX;
    for (uint32_t rank = 0; rank < spec_.world_size; ++rank)
      is_open(spec_) ? post(rank, request) : post(rank, commit());
    settle();
    if (coordinator_.status(false, server_.now).step != ++round_)
      throw std::logic_error("the step was not decided");
    return spent_;
  }

 private:
  msg::Attach request_of(uint32_t rank) const {
    msg::Attach request;
    request.spec = std::make_unique<JobSpec>(spec_);
    request.rank = rank;
    request.identity = rank + 1;
    return request;
  }

  msg::Commit commit() const {
    msg::Commit commit;
    commit.round = round_;
    commit.attempt = 1;
    commit.revisions.assign(chunks_, 1);
    commit.present.assign(kTensors, 1);
    commit.group_of.assign(kTensors, 0);
    commit.groups = {{.lr = 0.1}};
    commit.report = std::make_unique<msg::Report>(
        msg::Report{.round = round_, .groups = commit.groups, .group_of = commit.group_of});
    return commit;
  }

  template <typename Body>
  void post(Peer from, Body body) {
    inbox_.emplace_back(from, Message(kEpoch, std::move(body)).encode_header());
  }

  void answer(Peer peer, Message& message) {
    if (message.as<msg::Survey>() != nullptr) post(peer, msg::Surveyed{});
    if (message.as<msg::Save>() != nullptr || message.as<msg::Mark>() != nullptr)
      post(peer, msg::Saved{});
    if (const auto* lease = message.as<msg::Lease>(); lease != nullptr && lease->attempt != 0) {
      msg::Commit early = commit();
      early.slot = lease->slot;
      early.early = true;
      post(peer, msg::Accept{});
      post(peer, std::move(early));
      late_.push_back(peer);
    }
  }

  void settle() {
    for (; !inbox_.empty(); inbox_.pop_front()) {
      const Time began = server_.now = Clock::now();
      Message message = Message::decode(inbox_.front().second, {});
      coordinator_.on_message(inbox_.front().first, message);
      std::vector<Effects::Send> sends = std::exchange(server_.effects, {}).sends;
      for (const Effects::Send& send : sends) send.message.encode_header();
      spent_ += Clock::now() - began;
      for (Effects::Send& send : sends) answer(send.peer, send.message);
      if (inbox_.size() > 1) continue;
      for (const Peer peer : std::exchange(late_, {}))
        post(peer, msg::Delivered{.round = round_, .attempt = 1});
    }
  }

  const JobSpec spec_;
  const size_t chunks_;
  ServerContext server_{.wall_clock = [] { return 1; }};
  Coordinator coordinator_;
  uint64_t round_ = 0;
  std::deque<std::pair<Peer, Bytes>> inbox_;
  /// Those that have committed early, and deliver once all have.
  std::vector<Peer> late_;
  Duration spent_{};
};

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) try {
  using namespace shardstep;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  keep_freed_memory(UINT64_MAX);  // As a server does.
  Play play(job(arguments.at(0) == "elastic" ? Mode::Elastic : Mode::Sync,
                std::stoi(arguments.at(1)), std::stoi(arguments.at(2))));
  for (int step = std::stoi(arguments.at(3)); step > 0; --step)
    fmt::print("step_seconds {}\n", seconds(play.step()));
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
