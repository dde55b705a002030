#include "server/shard/reducer.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/wire/combine.h"
#include "common/wire/quantize.h"
#include "server/protocol/message_checks.h"

namespace shardstep {
namespace {

bool is_member(const msg::Reduce& header, uint32_t rank) {
  return header.members.empty() ||
         std::binary_search(header.members.begin(), header.members.end(), rank);
}

}  // namespace

Reducer::Reducer(const ShardContext& context)
    : context_(context),
      limit_(reduce_limit(context.spec)),
      plan_(std::make_shared<RoundPlan>(
          RoundPlan{.pool = context.layout.pool, .outbound = context.layout.outbound})),
      unanswered_cost_(reduces(context.spec) ? context.spec.world_size : 0),
      abstains_below_(unanswered_cost_.size()) {}

void Reducer::check(uint32_t rank, const msg::Reduce& header, const Bytes& payload) const {
  const JobSpec& spec = context_.spec;
  expect(reduces(spec) && header.group >= abstains_below_[rank], "a collective is out of turn");
  check_members(spec, header.members);
  expect(is_member(header, rank) && can_combine(header.combiner, header.dtype) &&
             header.what.size() <= limits::kNameBytes && header.bytes <= spec.chunk_bytes &&
             header.bytes % dtype_size(header.dtype) == 0,
         "a collective does not fit the job");
  const bool is_coded = header.codec != Codec::None;
  expect(!is_coded || (header.codec == spec.codec && header.combiner == Combiner::Sum &&
                       header.dtype == DType::Float32),
         "a collective cannot be quantised");
  const size_t whole =
      is_coded ? quantized_size(header.codec, one_segment(header.bytes)) : header.bytes;
  expect(header.combiner == Combiner::Concatenate ? payload.size() <= whole
                                                  : payload.empty() || payload.size() == whole,
         "a share of a collective has the wrong size");
  expect(unanswered_cost_[rank] + cost_of(header) <= limit_,
         "a worker sends collectives without waiting for their results");
}

Reducer::Piece& Reducer::piece_for(uint32_t rank, const msg::Reduce& header) {
  const auto [entry, is_new] = pieces_.try_emplace(key_of(header));
  Piece& piece = entry->second;
  if (!is_new) return piece;
  piece = {.header = header, .first_sender = rank};
  const auto count = [&](uint32_t member) {
    if (!awaits(piece, member)) return;
    ++piece.missing;
    if (!context_.workers.at(member)) report_absence(piece, member);
  };
  for (const uint32_t member : header.members) count(member);
  for (uint32_t each = 0; header.members.empty() && each < context_.spec.world_size; ++each)
    count(each);
  return piece;
}

void Reducer::add(uint32_t rank, const msg::Reduce& header, Bytes payload) {
  check(rank, header, payload);
  Piece& piece = piece_for(rank, header);
  unanswered_cost_[rank] += cost_of(header);
  if (!is_same_call(piece.header, header)) return report_mismatch(piece, rank, header);
  expect(awaits(piece, rank), "a share of a collective came twice");
  if (header.codec != Codec::None) piece.header.codec = header.codec;
  piece.shares[rank] = {std::move(payload), header.wants_result};
  if (--piece.missing == 0) start(piece);
}

void Reducer::abstain(uint32_t rank, uint64_t below) {
  expect(reduces(context_.spec) && below >= abstains_below_[rank], "a worker joined out of turn");
  std::vector<Piece*> complete;
  for (auto& [key, piece] : pieces_) {
    if (piece.header.group < below && awaits(piece, rank) && --piece.missing == 0)
      complete.push_back(&piece);
  }
  abstains_below_[rank] = below;
  for (Piece* piece : complete) start(*piece);
}

bool Reducer::awaits(const Piece& piece, uint32_t rank) const {
  return is_member(piece.header, rank) && piece.header.group >= abstains_below_[rank] &&
         !piece.shares.contains(rank);
}

void Reducer::on_worker_gone(uint32_t rank) const {
  for (const auto& [key, piece] : pieces_) {
    if (awaits(piece, rank)) return report_absence(piece, rank);
  }
}

void Reducer::report_absence(const Piece& piece, uint32_t rank) const {
  const std::string text =
      fmt::format("Rank {} waits for it in {}.", piece.first_sender, printable(piece.header.what));
  context_.out.send(context_.coordinator,
                    msg::WorkerLost{.rank = rank, .text = text, .awaited = true});
}

void Reducer::report_mismatch(const Piece& piece, uint32_t rank, const msg::Reduce& header) const {
  const MismatchError error(context_.out.labelled(
      different_calls(piece.first_sender, piece.header.what, rank, header.what)));
  context_.out.send(context_.coordinator,
                    msg::Abort{.code = error.exit_code(), .text = error.what()});
}

void Reducer::start(Piece& piece) {
  ChunkTask task{.kind = ChunkTask::Kind::kReduce, .plan = plan_, .piece = piece.header};
  size_t total = 0;
  for (auto& [rank, share] : piece.shares) {
    total += share.payload.size();
    if (!share.payload.empty()) task.inputs.push_back(std::exchange(share.payload, {}));
  }
  if (total == 0) return answer(key_of(piece.header), {});
  expect(piece.header.combiner != Combiner::Concatenate || total == piece.header.bytes,
         "the shares of a collective do not add up");
  context_.run(std::move(task));
}

void Reducer::on_task_done(const ChunkTask& task) {
  task.check(context_.spec);
  answer(key_of(task.piece), task.average);
}

void Reducer::answer(const PieceKey& key, const Bytes& result) {
  const auto entry = pieces_.extract(key);
  const msg::Reduce& header = entry.mapped().header;
  for (const auto& [rank, share] : entry.mapped().shares) {
    unanswered_cost_[rank] -= cost_of(header);
    context_.tell(rank,
                  msg::Reduced{.group = header.group,
                               .sequence = header.sequence,
                               .piece = header.piece,
                               .codec = header.codec,
                               .bytes = header.codec == Codec::None ? 0 : header.bytes},
                  share.wants_result ? result : Bytes());
  }
}

}  // namespace shardstep
