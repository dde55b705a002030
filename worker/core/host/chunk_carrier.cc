#include "worker/core/host/chunk_carrier.h"

#include <algorithm>

#include "common/wire/combine.h"

namespace shardstep {

bool ChunkCarrier::carries(uint32_t rank, uint32_t chunk) const {
  const std::vector<Chunk>& chunks = placement_->chunks();
  return chunk < chunks.size() && !chunks[chunk].is_buffer &&
         mail_->host.carrier(chunks[chunk].turn) == rank;
}

void ChunkCarrier::push(uint32_t chunk, uint32_t revision, Bytes gradient) {
  highest_revision_ = std::max(highest_revision_, revision);
  const uint32_t carrier = mail_->host.carrier(placement_->chunks()[chunk].turn);
  if (carrier == mail_->rank) return add(carrier, chunk, revision, std::move(gradient));
  mail_->send(carrier, msg::Push{.round = round_, .revision = revision, .chunk = chunk},
              std::move(gradient));
}

void ChunkCarrier::commit(msg::Commit& commit) {
  commit.void_revision = highest_revision_ + 1;
  const HostGroup& host = mail_->host;
  std::vector<msg::Committed> news(host.size,
                                   {.round = round_, .void_revision = commit.void_revision});
  const std::vector<Chunk>& chunks = placement_->chunks();
  for (uint32_t chunk = 0; chunk < chunks.size(); ++chunk) {
    if (!chunks[chunk].is_buffer && (commit.revisions.empty() || commit.revisions[chunk] == 0))
      news[host.carrier(chunks[chunk].turn) - host.first].void_chunks.push_back(chunk);
  }
  for (uint32_t rank = host.first; rank < host.end(); ++rank) {
    msg::Committed& its = news[rank - host.first];
    rank == mail_->rank ? on_committed(rank, its) : mail_->send(rank, std::move(its));
  }
}

void ChunkCarrier::finish() {
  msg::Done done;
  done.round = round_;
  mail_->send_to_others(done);
  finished_.insert(mail_->rank);
}

void ChunkCarrier::on_message(uint32_t from, Message message) {
  if (finished_.contains(from)) {
    early_.emplace_back(from, std::move(message));
  } else if (const auto* push = message.as<msg::Push>()) {
    expect(push->round == round_ && carries(mail_->rank, push->chunk) &&
               message.payload().size() == placement_->chunks()[push->chunk].bytes,
           "a gradient does not fit the job");
    add(from, push->chunk, push->revision, message.payload());
  } else if (const auto* news = message.as<msg::Committed>()) {
    on_committed(from, *news);
  } else {
    expect(message.as<msg::Done>() != nullptr, "a message is not for a worker of this host");
    finished_.insert(from);
  }
}

void ChunkCarrier::add(uint32_t from, uint32_t chunk, uint32_t revision, Bytes payload) {
  std::vector<Part>& parts = parts_.try_emplace(chunk, mail_->host.size).first->second;
  parts[from - mail_->host.first] = {revision, std::move(payload), true};
  sum_if_ready(chunk, parts);
}

void ChunkCarrier::on_committed(uint32_t from, const msg::Committed& news) {
  for (const uint32_t chunk : news.void_chunks) {
    expect(news.round == round_ && carries(mail_->rank, chunk), "a commit does not fit the job");
    add(from, chunk, news.void_revision, {});
  }
  committed_.insert(from);
  if (committed_.size() < mail_->host.size) return;
  for (auto& [chunk, parts] : parts_) sum_if_ready(chunk, parts);
}

// Until all have committed it waits for a new part from each, or every backward of an accumulation
// would send the sum once for each rank.
void ChunkCarrier::sum_if_ready(uint32_t chunk, std::vector<Part>& parts) {
  const size_t fresh = std::count_if(parts.begin(), parts.end(), std::mem_fn(&Part::is_fresh));
  if (fresh < (committed_.size() == parts.size() ? 1 : parts.size())) return;
  uint32_t revision = 0;
  std::vector<Bytes> gradients;
  for (Part& part : parts) {
    part.is_fresh = false;
    revision += part.revision;
    if (!part.payload.empty()) gradients.push_back(part.payload);
  }
  if (gradients.empty()) return;
  const Bytes sum =
      gradients.size() == 1 ? gradients.front() : pool_.take(gradients.front().size());
  if (gradients.size() > 1) combine(msg::Reduce(), gradients, sum);
  sums_.push_back({chunk, revision, sum});
}

std::optional<uint32_t> ChunkCarrier::unfinished_rank() const {
  for (uint32_t rank = mail_->host.first; rank < mail_->host.end(); ++rank) {
    if (!finished_.contains(rank)) return rank;
  }
  return std::nullopt;
}

std::vector<uint32_t> ChunkCarrier::revisions() const {
  std::vector<uint32_t> revisions(placement_->chunks().size());
  for (const auto& [chunk, parts] : parts_) {
    for (const Part& part : parts) revisions[chunk] += part.revision;
  }
  return revisions;
}

void ChunkCarrier::begin_next_round() {
  ++round_;
  highest_revision_ = 0;
  parts_.clear();
  committed_.clear();
  finished_.clear();
  sums_.clear();
  for (auto& [from, message] : std::exchange(early_, {})) on_message(from, std::move(message));
}

}  // namespace shardstep
