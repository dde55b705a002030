#include <cmath>

#include "tests/sim/cluster.h"
#include "tests/support.h"

namespace shardstep::sim {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::HasSubstr;
using Weights = std::vector<std::vector<float>>;

constexpr uint32_t kWorkers = 3;

JobSpec job_on(uint32_t servers) { return make_spec({5, 9000, 1, 20'000, 300}, servers, kWorkers); }

/// Plays the training threads of a job: made-up gradients go in, and weights come out.
class Trainer {
 public:
  Trainer(uint32_t servers, uint64_t seed) : spec_(job_on(servers)), cluster_(spec_, seed) {
    for (const auto& tensor : spec_.tensors) weights_.emplace_back(element_count(tensor));
  }

  Cluster& cluster() { return cluster_; }
  const std::string& error() const { return error_; }

  /// Returns rank 2's weights, or stops early if the job does not keep up.
  Weights train(int steps, double max_norm = 0.5) {
    bool going = collect();
    for (int step = 0; going && step <= steps; ++step) {
      for (uint32_t rank = 0; rank < kWorkers; ++rank) commit(rank, step, max_norm);
      going = collect();
    }
    return weights_;
  }

  /// Step 0 sets the weights. Each chunk is pushed twice, as under accumulation.
  void commit(uint32_t rank, int step, double max_norm, float scale = 1) {
    msg::Commit commit;
    commit.operation = step == 0 ? Operation::SetWeights : Operation::Step;
    commit.present.assign(spec_.tensors.size(), 1);
    commit.group_of.assign(spec_.tensors.size(), 0);
    commit.groups = {{.lr = 0.1, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-3}};
    commit.report = std::make_unique<msg::Report>(
        msg::Report{.groups = commit.groups, .group_of = commit.group_of});
    commit.max_norm = max_norm;
    commit.revisions.assign(cluster_.placement().chunks().size(), 2);
    for (uint32_t chunk = 0; chunk < commit.revisions.size(); ++chunk) {
      cluster_.client(rank).push({chunk, 1, values(chunk, 0, NAN)});
      cluster_.client(rank).push({chunk, 2, values(chunk, step * kWorkers + rank, scale)});
    }
    cluster_.client(rank).commit(std::move(commit), {}, cluster_.now());
  }

  /// Returns true if every rank has finished what it was doing.
  bool collect() {
    cluster_.settle();
    uint32_t done = 0;
    for (uint32_t rank = 0; rank < kWorkers; ++rank) {
      for (const ClientEvent& event : cluster_.take_events(rank)) {
        if (std::holds_alternative<msg::Done>(event) || std::holds_alternative<msg::Started>(event))
          ++done;
        if (const auto* error = std::get_if<Error>(&event)) error_ = error->what();
        if (const auto* chunk = std::get_if<IncomingChunk>(&event)) install(*chunk);
      }
    }
    return done == kWorkers && error_.empty();
  }

  const Weights& weights() const { return weights_; }

 private:
  Bytes values(uint32_t chunk, uint32_t salt, float scale) {
    const Chunk& layout = cluster_.placement().chunks()[chunk];
    Bytes bytes = pool_.take_zeroed(layout.bytes);
    for (const Segment& segment : layout.segments) {
      for (uint32_t i = 0; i < segment.count; ++i) {
        const uint64_t mixed = (segment.first + i + 1) * (salt + 7) * (segment.tensor + 13) % 1009;
        bytes.at<float>(segment.offset)[i] = scale * (static_cast<float>(mixed) / 1009 - 0.5F);
      }
    }
    return bytes;
  }

  void install(const IncomingChunk& chunk) {
    for (const Segment& segment : cluster_.placement().chunks()[chunk.data.chunk].segments) {
      std::copy_n(chunk.payload.at<float>(segment.offset), segment.count,
                  &weights_[segment.tensor][segment.first]);
    }
  }

  JobSpec spec_;
  Cluster cluster_;
  BytePool pool_;
  Weights weights_;
  std::string error_;
};

bool is(const Cluster::Packet& packet, wire::Body type) {
  return Message::decode(packet.header, {}).type() == type;
}

TEST(Protocol, GivesTheSameBitsInAnyOrderOfArrivalOnAnyNumberOfShards) {
  const Weights expected = Trainer(1, 0).train(4);
  EXPECT_NE(expected, Trainer(1, 0).train(3));
  EXPECT_NE(expected, Trainer(1, 0).train(4, /*max_norm=*/-1));
  for (uint64_t seed = 1; seed <= 100; ++seed) {
    EXPECT_TRUE(Trainer(1 + seed % 5, seed).train(4) == expected) << "seed " << seed;
  }
}

TEST(Protocol, AppliesARepeatedPushOrCommitOnce) {
  Trainer trainer(2, 1);
  trainer.cluster().set_meddler([](const Cluster::Packet& packet) {
    const bool repeat = is(packet, wire::Body::Push) || is(packet, wire::Body::Commit) ||
                        is(packet, wire::Body::PartialNorm);
    return std::vector(repeat ? 2 : 1, packet);
  });
  EXPECT_TRUE(trainer.train(4) == Trainer(2, 1).train(4));
}

TEST(Protocol, IgnoresAPushFromAnotherEpoch) {
  Trainer trainer(2, 1);
  int forged = 0;
  trainer.cluster().set_meddler([&](const Cluster::Packet& packet) {
    Message message = Message::decode(packet.header, {});
    const auto* push = message.as<msg::Push>();
    if (push == nullptr) return std::vector{packet};
    ++forged;
    const Message stale(Epoch{static_cast<uint64_t>(message.epoch()) + 1}, *push);
    return std::vector<Cluster::Packet>{
        {stale.encode_header(), BytePool().take_zeroed(packet.payload.size())}, packet};
  });
  EXPECT_TRUE(trainer.train(2) == Trainer(2, 1).train(2));
  EXPECT_GT(forged, 0);
}

TEST(Protocol, ReturnsChunksWhileAnotherIsStillToArrive) {
  Trainer trainer(1, 1);
  const Weights before = trainer.train(0);
  const uint32_t late = trainer.cluster().placement().of_tensor(3).back();
  trainer.cluster().set_meddler([&](const Cluster::Packet& packet) {
    Message message = Message::decode(packet.header, {});
    const auto* push = message.as<msg::Push>();
    return std::vector(push != nullptr && push->chunk == late ? 0 : 1, packet);
  });
  for (uint32_t rank = 0; rank < kWorkers; ++rank) trainer.commit(rank, 1, -1);
  EXPECT_FALSE(trainer.collect());
  EXPECT_NE(trainer.weights()[3].front(), before[3].front());
  EXPECT_EQ(trainer.weights()[3].back(), before[3].back());
}

TEST(Protocol, NeverAppliesANonFiniteGradientThatAWorkerCalledFinite) {
  for (const double max_norm : {-1.0, 1.0}) {
    Trainer trainer(2, 1);
    const Weights before = trainer.train(1);
    for (uint32_t rank = 0; rank < kWorkers; ++rank) {
      trainer.commit(rank, 2, max_norm, rank == 1 ? NAN : 1);
    }
    EXPECT_FALSE(trainer.collect());
    EXPECT_THAT(trainer.error(), HasSubstr("is not finite"));
    EXPECT_TRUE(trainer.weights() == before);
  }
}

TEST(Protocol, WaitsForALiveRankPastTheTimeoutAndSaysSo) {
  Trainer trainer(2, 1);
  trainer.train(1);
  trainer.commit(0, 2, -1);
  trainer.commit(2, 2, -1);
  trainer.cluster().wait(600s);
  EXPECT_THAT(trainer.cluster().notes(),
              Contains(HasSubstr("rank 0 has waited 10 s at step 1: rank 1 is alive")));
  trainer.commit(1, 2, -1);
  EXPECT_TRUE(trainer.collect());
}

TEST(Protocol, FreesEveryServerOfAJobWhoseWorkersFellSilent) {
  Trainer trainer(2, 1);
  trainer.train(1);
  trainer.cluster().set_meddler([](const auto&) { return std::vector<Cluster::Packet>(); });
  trainer.cluster().wait(55s);
  EXPECT_FALSE(trainer.cluster().node(0).idle() || trainer.cluster().node(1).idle());
  trainer.cluster().wait(10s);
  EXPECT_TRUE(trainer.cluster().node(0).idle() && trainer.cluster().node(1).idle());
  trainer.collect();
  EXPECT_THAT(trainer.error(), HasSubstr("has been silent for 60 s"));
}

TEST(Protocol, SurvivesDamagedHeaders) {
  int refused = 0;
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    std::mt19937_64 random(seed);
    Trainer trainer(2, seed);
    trainer.cluster().set_meddler([&](const Cluster::Packet& packet) {
      if (random() % (is(packet, wire::Body::Push) ? 200 : 25) == 0) {
        packet.header.at<uint8_t>()[random() % packet.header.size()] ^= 1U << (random() % 8);
      }
      return std::vector{packet};
    });
    EXPECT_NO_THROW(trainer.train(2)) << "seed " << seed;
    if (!trainer.error().empty()) ++refused;
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace shardstep::sim
