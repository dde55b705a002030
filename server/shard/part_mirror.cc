#include "server/shard/part_mirror.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/protocol/checkpoint_ref.h"
#include "storage/transfer/part_copy.h"

namespace shardstep {

// A piece holds up a round's sums by a small share of their own time, and takes a round trip.
PartMirror::PartMirror(const ShardContext& context) : context_(context) {
  constexpr size_t kLeast = size_t{1} << 20U;
  size_t weights = 0;
  for (size_t i = 0; i < context.layout.chunk_ids().size(); ++i)
    weights += context.layout.chunk(i).bytes;
  piece_bytes_ = std::clamp(weights / 4, kLeast, 8 * kLeast);
}

void PartMirror::seed(const Position& position) {
  msg::Seed news;
  news.position = boxed(position);
  for (const BackupLinks::Link& link : context_.backups.links()) {
    if (!link.is_seeded && seeding_.insert(link.peer).second) context_.out.send(link.peer, news);
  }
}

void PartMirror::begin(std::string error, Then then) {
  error_ = std::move(error);
  then_ = std::move(then);
  for (BackupLinks::Link& link : context_.backups.links()) transfers_[link.peer].link = &link;
  if (transfers_.empty()) then_(error_);
}

void PartMirror::copy(const msg::Save& request, std::string error, Then then) {
  begin(std::move(error), std::move(then));
  for (const BackupLinks::Link& link : context_.backups.links()) {
    Transfer& transfer = transfers_.at(link.peer);
    transfer.names = {name_of(request.name)};
    for (const auto& older : request.kept) transfer.names.push_back(name_of(older));
    error_.empty() ? send_piece(transfer) : finish(transfer, {});
  }
}

void PartMirror::load(const CheckpointName& name, Then then) {
  begin({}, std::move(then));
  for (const BackupLinks::Link& link : context_.backups.links()) {
    Transfer& transfer = transfers_.at(link.peer);
    transfer.names = {name};
    seeding_.contains(link.peer) ? send_load(transfer) : finish(transfer, {});
  }
}

void PartMirror::send_load(Transfer& transfer) {
  msg::Load request;
  request.name = new_ref(transfer.names.front());
  transfer.awaited = Transfer::Awaited::kLoad;
  context_.out.send(transfer.link->peer, std::move(request));
}

void PartMirror::mark(const msg::Mark& request, std::string error, Then then) {
  begin(std::move(error), std::move(then));
  for (auto& [peer, transfer] : transfers_) transfer.awaited = Transfer::Awaited::kMark;
  context_.backups.send(request);
}

void PartMirror::send_piece(Transfer& transfer) {
  const auto piece = std::make_shared<Bytes>();
  auto read = [piece, folder = context_.out.server().folder_of(context_.spec.name),
               name = transfer.names.front(), shard = context_.layout.shard,
               offset = transfer.offset, size = piece_bytes_] {
    *piece = read_part_bytes(folder, name, shard, offset, size);
  };
  auto send = [this, piece, &transfer](const IoTask::Outcome& failure) {
    // A primary that was a backup until lately need not have the older ones.
    if (failure) return transfer.is_older ? next_part(transfer) : finish(transfer, failure->what());
    msg::WritePart request;
    request.name = new_ref(transfer.names.front());
    request.shard = context_.layout.shard;
    request.offset = std::exchange(transfer.offset, transfer.offset + piece->size());
    request.is_last = piece->size() < piece_bytes_;
    request.unless_present = transfer.is_older;
    transfer.awaited = request.is_last ? Transfer::Awaited::kLastPiece : Transfer::Awaited::kPiece;
    context_.out.send(transfer.link->peer, std::move(request), *piece);
  };
  context_.out.io_task(checkpoint_lane(context_.spec.name), std::move(read), std::move(send));
}

void PartMirror::on_written(Peer from, const msg::Written& answer) {
  using enum Transfer::Awaited;
  const auto found = transfers_.find(from);
  expect(found != transfers_.end() && found->second.awaited != kNothing,
         "a backup's answer is out of turn");
  Transfer& transfer = found->second;
  const auto awaited = std::exchange(transfer.awaited, kNothing);
  if (!answer.error.empty() && !transfer.is_older) {
    return finish(transfer,
                  fmt::format("its backup on {}: {}", context_.out.address_at(transfer.link->place),
                              answer.error));
  }
  if (awaited == kMark) return finish(transfer, {});
  if (awaited == kPiece && answer.error.empty() && !answer.is_present) return send_piece(transfer);
  if (awaited == kLoad) {
    seeding_.erase(from);
    transfer.link->is_seeded = true;
  } else if (seeding_.contains(from)) {
    return send_load(transfer);
  }
  next_part(transfer);
}

void PartMirror::next_part(Transfer& transfer) {
  transfer.names.pop_front();
  transfer.is_older = true;
  transfer.offset = 0;
  transfer.names.empty() ? finish(transfer, {}) : send_piece(transfer);
}

void PartMirror::finish(Transfer& transfer, const std::string& error) {
  const Peer peer = transfer.link->peer;
  if (error_.empty()) error_ = error;
  if (seeding_.erase(peer) > 0) context_.out.send(peer, msg::Seed());
  transfers_.erase(peer);
  if (transfers_.empty()) then_(error_);
}

}  // namespace shardstep
