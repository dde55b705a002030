#include "deploy/cli/move/move.h"

#include <algorithm>
#include <set>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "deploy/cli/move/checkpoint_copy.h"
#include "deploy/cli/move/move_holder.h"
#include "server/protocol/checkpoint_ref.h"

namespace shardstep {
namespace {

class Move {
 public:
  Move(const MoveRequest& request, const Access& access)
      : request_(request), access_(access), parties_(request, access) {}

  void run() {
    check_lists();
    const Time began = Clock::now();
    {
      std::vector<Address> addresses;
      for (const Party& party : parties_.all()) addresses.push_back(party.address);
      MoveHolder holder(addresses, access_, parties_.hold());
      workers_ = parties_.hold_still();
      holder.keep_renewing();
      if (!take_up_records()) {
        marks_ = copy_checkpoints(parties_, access_, record_, request_.keep);
        record_.newest = marks_.front().serial;
        step_ = marks_.front().step;
        commit();
      }
      finish();
    }
    const std::string workers = await_workers();
    fmt::print("{} is on {} at step {}, after {:.2f} s{}\n", parties_.label(),
               fmt::join(texts_of(parties_.to()), ","), step_, seconds(Clock::now() - began),
               workers);
  }

 private:
  // ---- Before anything changes ----

  /// Refuses what can be told without disturbing the job.
  void check_lists() {
    std::optional<msg::JobInfo> job;
    for (const Party& party : parties_.all()) {
      const auto info = parties_.info_on(party);
      if (!info) continue;
      if (party.old_place) {
        if (!job || job->job_id == 0) job = info;
        replicas_ = std::max(replicas_, info->replicas);
        if (info->workers > 0 && request_.replicas.value_or(info->replicas) != info->replicas) {
          throw UsageError(fmt::format(
              "{} is running with replicas={}. Stop it first, with `shardstep jobs stop`.",
              parties_.label(), info->replicas));
        }
      } else if (job && job->moved_to.empty() && (info->running || info->checkpoints > 0) &&
                 (info->job_id != job->job_id || job->job_id == 0)) {
        throw DataError(fmt::format("server {} has another {}. Delete that one first.",
                                    party.address.str(), parties_.label()));
      }
    }
    if (parties_.absence() && replicas_ == 1) throw_typed(*parties_.absence());
    if (!job) {
      throw DataError(fmt::format("there is no {}. `shardstep jobs list` shows those there are.",
                                  parties_.label()));
    }
    replicas_ = request_.replicas.value_or(replicas_);
    if (replicas_ > parties_.to().size()) {
      throw UsageError(
          fmt::format("{} has replicas={}, so --to needs as many servers, and it has {}.",
                      parties_.label(), replicas_, parties_.to().size()));
    }
  }

  /// Makes the new record. Returns true if an earlier command has committed this very move.
  bool take_up_records() {
    for (const Party& party : parties_.all()) {
      expect(party.state.folder != nullptr, "a server has not said what it has");
      if (party.state.record && party.generation() >= record_.generation && party.old_place)
        record_ = *party.state.record;
    }
    const std::string old_list = fmt::to_string(fmt::join(texts_of(parties_.from()), ","));
    // The old server that committed it may be away, and the new ones may have run the job since.
    const bool says_so = record_.servers == texts_of(parties_.to()) && !record_.former.empty() &&
                         record_.former.back() == old_list;
    const auto newer = std::ranges::find_if(parties_.all(), [&](const Party& party) {
      return party.generation() > record_.generation &&
             party.state.record->servers == texts_of(parties_.to());
    });
    if (parties_.from() != parties_.to() && (says_so || newer != parties_.all().end())) {
      if (newer != parties_.all().end()) record_ = *newer->state.record;
      if (record_.former.empty()) record_.former = {old_list};
      check_destination();
      report_move(parties_.label() + " has been moved before, and that is now finished.");
      return true;
    }

    size_t voters = 0;
    for (const Party& party : parties_.all()) {
      const JobRecord* own = party.state.record.get();
      if (own != nullptr) record_.term = std::max(record_.term, own->term);
      if (own == nullptr || !party.old_place || own->generation < record_.generation) continue;
      if (own->servers.size() != parties_.from().size() ||
          std::cmp_not_equal(own->place, *party.old_place)) {
        throw UsageError(printable(fmt::format("{} is on {}, so give that list as --servers.",
                                               parties_.label(), fmt::join(own->servers, ","))));
      }
      record_.newest = std::max(record_.newest, own->newest);
      ++voters;
    }
    if (parties_.absence() && 2 * voters <= parties_.from().size())
      throw_typed(*parties_.absence());

    constexpr size_t kMostFormerLists = 16;
    record_.job = request_.job;
    record_.replicas = replicas_;
    record_.servers = texts_of(parties_.to());
    record_.is_leaving = false;
    record_.former.push_back(old_list);
    if (record_.former.size() > kMostFormerLists) record_.former.erase(record_.former.begin());
    record_.chunk_bytes = record_.cut_for = 0;
    for (const Party& party : parties_.all()) {
      record_.generation = std::max(record_.generation, party.generation());
      record_.chunk_bytes = std::max(record_.chunk_bytes, party.state.chunk_bytes);
      record_.cut_for = std::max(record_.cut_for, party.state.cut_for);
    }
    ++record_.generation;
    ++record_.term;  // So that no election from before can claim a server.
    return false;
  }

  /// Before the old parts of an earlier command's move are removed.
  void check_destination() {
    const uint64_t newest = parties_.newest_on([](const Party&) { return true; });
    std::set<uint32_t> shards;
    for (const Party& party : parties_.all()) {
      for (const msg::StoredPart& part : party.state.folder->parts) {
        const CheckpointName name = name_of(part.name);
        if (!party.new_place || name.serial != newest || name.shards != parties_.to().size())
          continue;
        shards.insert(part.shard);
        step_ = name.step;
      }
    }
    if (shards.size() == parties_.to().size()) return;
    throw DataError(fmt::format(
        "{} was moved to --to, and those servers no longer have all of it. Nothing was removed. "
        "`shardstep-ckpt reshard` can make a job of what the old servers' folders still have.",
        parties_.label()));
  }

  // ---- Changing sides ----

  void give_record(Party& party) {
    msg::Amend request;
    request.record = boxed(record_);
    request.record->place = party.new_place ? static_cast<int32_t>(*party.new_place) : -1;
    parties_.amend(party, request);
    party.state.record = std::move(request.record);
  }

  // The first old server to store the new record commits the move. Until then most of them say that
  // one may have, so that no run begins on the old side without asking them all.
  void commit() {
    for (const Party& party : parties_.all()) {
      msg::Amend request;
      if (party.new_place) request.marks = marks_;
      if (party.old_place && party.state.record && party.state.record->replicas > 1) {
        request.record = boxed(*party.state.record);
        request.record->is_leaving = true;
      }
      if (request.record) parties_.begin_committing();
      parties_.amend(party, std::move(request));
    }
    parties_.begin_committing();
    give_record(parties_.all().front());
  }

  void finish() {
    parties_.begin_committing();
    for (Party& party : parties_.all()) {
      if (party.generation() < record_.generation) give_record(party);
    }
    for (const Party& party : parties_.all()) {
      msg::Amend request;
      request.prunes = !party.new_place || !marks_.empty();
      if (party.new_place) request.marks = marks_;
      parties_.amend(party, std::move(request));
    }
  }

  /// The old servers tell the workers where to go, so they are needed until this returns.
  std::string await_workers() const {
    constexpr std::chrono::seconds kPatience(60);
    if (workers_ == 0) return {};
    uint32_t arrived = 0;
    const Time began = Clock::now();
    for (Time next_report = began + kBetweenMoveReports; Clock::now() - began < kPatience;) {
      bool is_over = false;
      for (const Party& party : parties_.all()) {
        const auto info = party.new_place ? parties_.info_on(party) : std::nullopt;
        if (info) arrived = std::max(arrived, info->workers);
        is_over = is_over || (info && !info->running && info->step > step_);
      }
      if (arrived >= workers_ || is_over) return ", and its workers have followed it";
      if (Clock::now() >= next_report) {
        report_move(fmt::format("{} of the {} workers of {} have followed it.", arrived, workers_,
                                parties_.label()));
        next_report += kBetweenMoveReports;
      }
      std::this_thread::sleep_for(kBetweenPolls);
    }
    return fmt::format(
        ". Only {} of its {} workers have followed it: the others need an old server "
        "to tell them, or the new list",
        arrived, workers_);
  }

  const MoveRequest& request_;
  const Access& access_;
  Parties parties_;
  uint32_t replicas_ = 1;
  uint32_t workers_ = 0;
  JobRecord record_;
  /// Newest first.
  std::vector<wire::CheckpointRefT> marks_;
  uint64_t step_ = 0;
};

}  // namespace

void move_job(const MoveRequest& request, const Access& access) {
  validate_name("job", request.job);
  Move(request, access).run();
}

}  // namespace shardstep
