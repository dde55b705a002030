#include "server/shard/backup.h"

#include <fmt/format.h>

#include "server/protocol/checkpoint_ref.h"
#include "server/shard/shard_checkpointer.h"

namespace shardstep {

Backup::Backup(ServerContext& server, Epoch epoch, JobSpec job, ShardMap map,
               std::shared_ptr<const Placement> placement, uint32_t index, Peer election,
               const ShardBudget& budget, ParkedCopies& parked)
    : JobStateMachine(server, epoch, std::move(job), std::move(map)),
      context_{
          out(),
          spec(),
          {out().shared_spec(), std::move(placement), index, parked.pool_for(spec().name, index)},
          election,
          PeerTable(0),
          [this](const std::function<void()>& step) { guarded(step); }},
      budget_(budget),
      rows_(context_, budget.for_rows),
      store_(context_, rows_, [this] { work(); }),
      handover_(context_, store_, rows_, parked) {
  out().note(fmt::format("backing up shard {} of {}, with {} reserved", index,
                         spec().addresses.size(), format_bytes(budget.total)));
}

std::vector<Peer> Backup::peers() const {
  return primary_ ? std::vector{*primary_} : std::vector<Peer>();
}

void Backup::follow(Peer primary, const msg::Follow& request) {
  expect(!begin_ && request.begin, "a backup has two primaries");
  if (is_suspended_) return;
  primary_ = primary;
  begin_ = *request.begin;
  if (begin_->source != wire::Source::Checkpoint && replicates_rounds(spec())) {
    handover_.begin(*begin_);
    stage_ = Stage::kFollowing;
  }
  out().send(primary, msg::Replicated{});
}

void Backup::on_message(Peer /*from*/, Message& message) {
  if (const auto* end = message.as<msg::End>()) {
    handover_.on_end(*end);
    return discard();
  }
  expect(on_checkpoint_message(message) || (replicates_rounds(spec()) && on_round_message(message)),
         "a primary sent a message that is not for a backup");
}

// ---- Rounds ----

bool Backup::on_round_message(Message& message) {
  constexpr uint64_t kBookkeeping = 256;
  if (message.as<msg::Describe>() == nullptr)
    incoming_bytes_ += message.payload().size() + kBookkeeping;
  if (incoming_bytes_ > budget_.total &&
      incoming_bytes_ - budget_.total > out().server().free_memory()) {
    throw UnavailableError("a backup has no room for a round.");
  }
  if (const auto* sum = message.as<msg::Summed>()) {
    const Chunk& chunk = checked_chunk(layout(), {.chunk = sum->chunk}, message.payload());
    expect(message.payload().size() == chunk.bytes, "a sum has the wrong size");
    const Bytes withdrawn = std::exchange(incoming_.sums[chunk.index_in_shard], message.payload());
    incoming_bytes_ -= withdrawn.size();
  } else if (const auto* rows = message.as<msg::PushRows>()) {
    incoming_.rows[rows->slot].push_back(
        RowBlock::parse(spec(), rows->tensor, index(), message.payload()));
  } else if (auto* news = message.as<msg::Replicate>()) {
    on_replicate(std::move(*news));
  } else if (message.as<msg::SnapshotChunk>() != nullptr ||
             message.as<msg::StateRun>() != nullptr) {
    snapshot_pieces_.push_back(std::move(message));
  } else if (auto* adoption = message.as<msg::AdoptSnapshot>()) {
    on_snapshot(std::move(*adoption));
  } else if (auto* description = message.as<msg::Describe>()) {
    handover_.describe(std::move(*description));
  } else {
    return false;
  }
  return true;
}

void Backup::on_replicate(msg::Replicate news) {
  expect(news.decision && news.outcome, "a replicated round lacks its decision");
  SyncStore::ReplicatedRound round = std::exchange(incoming_, {});
  round.decision = std::move(*news.decision);
  round.outcome = std::move(*news.outcome);
  // Any other is of a provisional decision that was withdrawn.
  std::sort(news.chunks.begin(), news.chunks.end());
  std::erase_if(round.sums, [&](const auto& entry) {
    return !std::binary_search(news.chunks.begin(), news.chunks.end(),
                               layout().chunk_ids()[entry.first]);
  });
  expect(round.sums.size() == news.chunks.size(), "a replicated round lacks a sum");
  enqueue([this, round = std::move(round)]() mutable { store_.follow(std::move(round)); });
}

void Backup::on_snapshot(msg::AdoptSnapshot adoption) {
  enqueue([this, adoption = std::move(adoption), pieces = std::exchange(snapshot_pieces_, {})] {
    for (const Message& piece : pieces) {
      if (const auto* run = piece.as<msg::StateRun>()) snapshots_.add(0, *run, piece.payload());
      if (const auto* chunk = piece.as<msg::SnapshotChunk>())
        snapshots_.add(0, *chunk, piece.payload());
    }
    store_.adopt(snapshots_.take(adoption, *newest()), false, {});
  });
}

void Backup::enqueue(std::function<void()> take) {
  const uint64_t bytes = std::exchange(incoming_bytes_, 0);
  // A round, and a snapshot from each rank that takes one alone.
  expect(unanswered_++ <= spec().world_size, "a primary goes on without its backup's answer");
  if (stage_ == Stage::kUnseeded) return answer(1);
  backlog_.push_back({bytes, std::move(take)});
  backlog_bytes_ += bytes;
  // While a part is on its way the backlog may take a share of the free memory. Then it only
  // shrinks.
  if (stage_ == Stage::kSeeding && backlog_bytes_ <= out().server().free_memory() / 2) answer(1);
  work();
}

void Backup::work() {
  if (stage_ != Stage::kFollowing || std::exchange(is_working_, true)) return;
  while (!backlog_.empty() && !store_.is_in_round() && !finished()) {
    const Round round = std::move(backlog_.front());
    backlog_.pop_front();
    backlog_bytes_ -= round.bytes;
    answer(1);
    guarded(round.take);
  }
  is_working_ = false;
  if (!is_suspended_ || store_.is_in_round() || finished()) return;
  handover_.park(reserved_bytes());
  set_finished();
}

void Backup::answer(size_t count) {
  for (; count > 0 && unanswered_ > 0 && primary_; --count, --unanswered_)
    out().send(*primary_, msg::Replicated{});
}

void Backup::on_task_done(ChunkTask task) {
  context_.busy.end(out().now());
  guarded([&] { store_.on_task_done(std::move(task)); });
}

// ---- Checkpoints ----

bool Backup::on_checkpoint_message(Message& message) {
  const auto in_folder = [&](FolderWork task) {
    answer_written(out().server(), spec().name, primary_.value(), epoch(), out().lifetime(),
                   std::move(task));
  };
  if (const auto* piece = message.as<msg::WritePart>()) {
    expect(piece->shard == index(), "a part went to the wrong backup");
    in_folder(receiver_.write(*piece, message.payload()));
    handover_.on_save(piece->name->serial);
  } else if (const auto* mark = message.as<msg::Mark>()) {
    handover_.on_mark(*mark);
    in_folder([request = *mark, shard = index()](const JobFolder& folder) {
      mark_and_prune(folder, request, shard);
      return msg::Written();
    });
  } else if (auto* seed = message.as<msg::Seed>()) {
    expect(stage_ != Stage::kFollowing, "a backup is seeded twice");
    stage_ = seed->position ? Stage::kSeeding : Stage::kUnseeded;
    begin_.value().position = std::move(seed->position);
    backlog_.clear();
    backlog_bytes_ = 0;
    answer(unanswered_);
  } else if (const auto* request = message.as<msg::Load>()) {
    expect(stage_ == Stage::kSeeding, "a backup is to load out of turn");
    load(name_of(request->name));
  } else {
    return false;
  }
  return true;
}

void Backup::load(const CheckpointName& name) {
  const auto loaded = std::make_shared<LoadedShard>();
  auto read = [loaded, name, layout = layout(), rows = rows_.make_engine(),
               folder = out().server().folder_of(spec().name)] {
    CheckpointLoader loader(layout, rows);
    loader.open(std::make_shared<const PartReader>(folder, name, layout.shard));
    expect(loader.read(0).empty(), "a backup's part has another shard's values");
    *loaded = loader.finish();
  };
  auto install = [this, loaded](const IoTask::Outcome& failure) {
    if (!primary_ || stage_ != Stage::kSeeding) return;
    out().send(*primary_, msg::Written{.error = failure ? failure->what() : ""});
    if (failure) return;
    guarded([&] {
      store_.install(std::move(loaded->contents), true);
      rows_.install(std::move(loaded->rows));
      handover_.begin(begin_.value());
      stage_ = Stage::kFollowing;
    });
    work();
  };
  out().io_task(checkpoint_lane(spec().name), std::move(read), std::move(install));
}

// ---- The end ----

void Backup::guarded(const std::function<void()>& step) {
  const auto give_up = [&](const Error& error) {
    resign(PeerLostError(
        out().labelled(fmt::format("a backup of shard {} gave up: {}", index(), error.what()))));
    discard();
  };
  try {
    if (!finished()) step();
  } catch (const Error& error) {
    give_up(error);
  } catch (const std::bad_alloc&) {
    give_up(UnavailableError("it ran out of memory."));
  }
}

void Backup::on_peer_lost(Peer peer, const std::string& what) {
  if (!has_peer(peer)) return;
  resign(
      PeerLostError(out().labelled(fmt::format("server {} {}", out().address_of(index()), what))));
  suspend();
}

void Backup::resign(const Error& why) {
  out().send(context_.coordinator, msg::Resign{.code = why.exit_code(), .text = why.what()});
}

void Backup::suspend() {
  if (finished() || std::exchange(is_suspended_, true)) return;
  if (stage_ != Stage::kFollowing) return discard();
  primary_.reset();
  out().io_task(checkpoint_lane(spec().name), receiver_.discard(), [](const IoTask::Outcome&) {});
  work();
}

void Backup::discard() {
  primary_.reset();
  out().io_task(checkpoint_lane(spec().name), receiver_.discard(), [](const IoTask::Outcome&) {});
  rows_.close();
  set_finished();
}

}  // namespace shardstep
