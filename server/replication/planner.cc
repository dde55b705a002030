#include "server/replication/planner.h"

#include <algorithm>
#include <map>
#include <set>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/copy_placement.h"
#include "server/protocol/arrivals.h"
#include "server/protocol/checkpoint_ref.h"
#include "server/shard/shard_budget.h"

namespace shardstep {
namespace {

class Planner {
 public:
  Planner(const msg::Attach& request, std::span<const Ballot> ballots)
      : request_(request), spec_(*request.spec), ballots_(ballots) {
    for (uint32_t place = 0; place < ballots.size(); ++place) {
      if (ballots[place].answer != nullptr) present_[place] = ballots[place].answer;
    }
  }

  Verdict decide() {
    if (auto verdict = read_records()) return std::move(*verdict);
    if (auto stall = lack_of_majority()) return std::move(*stall);
    read_folders();
    Holders holders = find_in_memory();
    if (!plan_.position) {
      if (const auto& own = request_.continuation; own && !own->is_saved)
        return cannot_continue(spec_, own->steps);
      holders = find_on_disk();
      if (auto error = lack_of_marks()) return std::move(*error);
      if (auto verdict = lack_of_parts(holders)) return std::move(*verdict);
    }
    place(holders);
    return Proposal{std::move(plan_), std::move(record_)};
  }

 private:
  bool is_complete() const { return present_.size() == ballots_.size(); }

  std::string absences() const {
    std::vector<std::string> texts;
    for (uint32_t place = 0; place < ballots_.size(); ++place) {
      if (!present_.contains(place)) {
        texts.push_back(fmt::format("server {} {}", printable(spec_.addresses[place]),
                                    ballots_[place].trouble));
      }
    }
    return fmt::to_string(fmt::join(texts, ", and "));
  }

  std::optional<Verdict> read_records() {
    record_.generation = request_.generation;
    for (const auto& [place, answer] : present_) {
      if (answer->closed != 0 && answer->closed == lineage_of(request_)) return msg::Closed();
      const JobRecord* record = answer->record.get();
      if (record == nullptr) continue;
      if (auto moved = redirection(*record, spec_, place, request_.generation)) return *moved;
      if (record->generation >= record_.generation) record_ = *record;
    }
    for (const auto& [place, answer] : present_) {
      const JobRecord* record = answer->record.get();
      if (record == nullptr) continue;
      record_.term = std::max(record_.term, record->term);
      record_.newest = std::max(record_.newest, record->newest);
      if (record->generation < record_.generation) continue;
      if (record->servers.size() != ballots_.size() || std::cmp_not_equal(record->place, place)) {
        return MismatchError(fmt::format(
            "{}: it is stored on {} servers, and {} was number {} of them, counting from 0. List "
            "them all in that order, with an empty server in the place of any that is lost, or use "
            "`shardstep jobs move`.",
            job_label(spec_), record->servers.size(), printable(spec_.addresses[place]),
            record->place));
      }
      ++voters_;
      is_leaving_ = is_leaving_ || record->is_leaving;
    }
    return std::nullopt;
  }

  // Two majorities share a server, which knows of the other's run. One that has lost its folder
  // knows of none, and so has no vote unless all are here.
  std::optional<Stall> lack_of_majority() const {
    if (is_complete()) return std::nullopt;
    if (is_leaving_) {
      return Stall{
          fmt::format("a move was cut short, so it needs all its servers or `shardstep jobs move` "
                      "again, and {}",
                      absences())};
    }
    if (voters_ == 0)
      return Stall{"it needs all its servers for its first run, and most of them after that, and " +
                   absences()};
    if (2 * voters_ > ballots_.size()) return std::nullopt;
    return Stall{fmt::format("it needs {} of its {} servers with their data, and has {}: {}",
                             ballots_.size() / 2 + 1, ballots_.size(), voters_, absences())};
  }

  void read_folders() {
    std::set<CheckpointName, std::greater<>> marks;
    for (const auto& [place, answer] : present_) {
      for (const auto& mark : answer->folder->marks) {
        marks.insert(name_of(mark));
      }
      for (const msg::StoredPart& part : answer->folder->parts) {
        const CheckpointName name = name_of(part.name);
        record_.term = std::max(record_.term, name.serial);
        if (name.shards != ballots_.size() || part.shard >= name.shards) continue;
        parts_.try_emplace(name, ballots_.size()).first->second[part.shard].insert(place);
      }
    }
    if (!marks.empty()) newest_mark_ = *marks.begin();
    record_.newest = std::max(is_complete() ? 0 : record_.newest, newest_mark_.serial);
    // A server that is away may have begun one checkpoint more than any here knows of.
    record_.term = std::max(record_.term, record_.newest) + 2;
    for (const CheckpointName& name : marks) {
      const auto holders = parts_.find(name);
      if (holders == parts_.end()) continue;
      if (name.serial == record_.newest || covers(holders->second))
        plan_.checkpoints.push_back(name);
    }
    has_newest_ = !plan_.checkpoints.empty() && plan_.checkpoints.front().serial == record_.newest;
  }

  static bool covers(const Holders& holders) {
    return std::ranges::none_of(holders, [](const auto& places) { return places.empty(); });
  }

  struct Candidate {
    Position position;
    Holders holders;
    /// Some copy of the run that made it does not have it, so no worker has heard of it.
    bool is_unfinished = false;
  };

  /// The positions that every shard has in memory, newest first.
  std::vector<Candidate> candidates() const {
    const uint64_t lineage = lineage_of(request_);
    std::map<decltype(order_of({})), Candidate, std::greater<>> found;
    std::map<uint64_t, decltype(order_of({}))> least_by_term;
    for (const auto& [place, answer] : present_) {
      for (const msg::ParkedShard& copy : answer->parked) {
        // The second is from before a checkpoint that it had no part in.
        if ((lineage != 0 && copy.lineage != lineage) || copy.serial < record_.newest) continue;
        for (const msg::ParkedPosition& held : copy.positions) {
          const auto order = order_of(*held.position);
          if (&held == &copy.positions.back()) {
            auto& least = least_by_term.try_emplace(copy.term, order).first->second;
            least = std::min(least, order);
          }
          // Workers that continue bring what else a version needs.
          if (lineage == 0 && copy.shard == 0 && !held.is_savable) continue;
          found.try_emplace(order, *held.position, Holders(ballots_.size()))
              .first->second.holders[copy.shard]
              .insert(place);
        }
      }
    }
    std::vector<Candidate> whole;
    for (auto& [order, candidate] : found) {
      const auto least = least_by_term.find(candidate.position.term);
      candidate.is_unfinished = least != least_by_term.end() && least->second < order;
      if (covers(candidate.holders)) whole.push_back(std::move(candidate));
    }
    return whole;
  }

  Holders find_in_memory() {
    if (!request_.continuation && spec_.resume == Resume::Never) return {};
    const std::vector<Candidate> whole = candidates();
    if (whole.empty()) return {};
    // All copies have the one before a round that is unfinished, so none need be rebuilt.
    const bool goes_back = whole.size() > 1 && whole[0].is_unfinished && !whole[1].is_unfinished;
    const Candidate& chosen = whole[goes_back ? 1 : 0];
    plan_.position = chosen.position;
    plan_.lineage = lineage_of(request_);
    return chosen.holders;
  }

  Holders find_on_disk() {
    if (!has_newest_) {
      plan_.checkpoints.clear();
      return Holders(ballots_.size());
    }
    const CheckpointName& newest = plan_.checkpoints.front();
    const Holders& all = parts_.at(newest);
    Holders intact = all;
    for (const auto& [place, answer] : present_) {
      for (const msg::StoredPart& part : answer->damaged) {
        if (name_of(part.name) == newest && part.shard < intact.size())
          intact[part.shard].erase(place);
      }
    }
    for (uint32_t shard = 0; shard < intact.size(); ++shard) {
      if (intact[shard].size() > 1) plan_.spared.insert(shard);
      if (intact[shard].empty()) intact[shard] = all[shard];
    }
    return intact;
  }

  // A job may begin again if its first checkpoint was cut short. That one is of a later step than
  // 0 if a run went on from memory, and is known by its serial. A second attempt at it cannot be
  // told from a checkpoint whose marks were not copied, and is refused with those.
  std::optional<Error> lack_of_marks() const {
    if (record_.newest != 0) return std::nullopt;
    for (const auto& [place, answer] : present_) {
      const JobRecord* record = answer->record.get();
      const uint64_t last_of_first =
          record != nullptr && record->newest == 0 ? record->term + 1 : 0;
      for (const msg::StoredPart& part : answer->folder->parts) {
        if (part.name->step == 0 || part.name->serial <= last_of_first) continue;
        const std::string server = "server " + printable(spec_.addresses[place]);
        return DataError(job_label(spec_) + ": " + unmarked_part(server, part.name->step));
      }
    }
    return std::nullopt;
  }

  // A claim would bind the job to this list, so one that cannot be right is refused before that.
  std::optional<Verdict> lack_of_parts(const Holders& holders) const {
    if (record_.newest == 0 || covers(holders)) return std::nullopt;
    if (!is_complete())
      return Stall{"these servers lack a part of its newest checkpoint, and " + absences()};
    if (!has_newest_ && newest_mark_.shards != ballots_.size()) {
      return MismatchError(fmt::format(
          "{}: its checkpoint of step {} is in {} shards, and the server list has {}. List its own "
          "servers, or take it to these with `shardstep jobs move`.",
          job_label(spec_), newest_mark_.step, newest_mark_.shards, ballots_.size()));
    }
    const auto missing =
        std::ranges::find_if(holders, [](const auto& places) { return places.empty(); });
    return DataError(
        fmt::format("{}: no server has shard {} of its checkpoint of step {}. Start the servers on "
                    "the data folders "
                    "that they had, or remove the job with `shardstep jobs delete --force`.",
                    job_label(spec_), missing - holders.begin(), newest_mark_.step));
  }

  void place(const Holders& holders) {
    const uint64_t bytes = replicates_rounds(spec_) ? ShardBudget::estimate(spec_) : 0;
    std::map<uint32_t, uint64_t> room;
    for (const auto& [place, answer] : present_)
      room[place] = answer->free_memory / std::max<uint64_t>(bytes, 1);
    CopyPlacement placement = place_copies(spec_, room, holders);
    plan_.map = {.term = record_.term,
                 .coordinator = request_.server,
                 .copies = std::move(placement.copies)};
    for (ShardCopy& copy : plan_.map.copies) {
      copy.server_id = present_.at(copy.server)->server_id;
      copy.is_parked = plan_.position && holders[copy.shard].contains(copy.server);
    }
    plan_.is_interim = placement.is_interim;
    if (placement.is_short) {
      plan_.shortfall =
          present_.size() < spec_.replicas ? absences() : "the servers have no --memory for more";
    }
    record_.job = spec_.name;
    record_.replicas = spec_.replicas;
    record_.servers = spec_.addresses;
    record_.is_leaving = false;
  }

  const msg::Attach& request_;
  const JobSpec& spec_;
  std::span<const Ballot> ballots_;
  /// By place.
  std::map<uint32_t, const msg::Polled*> present_;
  size_t voters_ = 0;
  bool is_leaving_ = false;
  std::map<CheckpointName, Holders> parts_;
  CheckpointName newest_mark_;
  bool has_newest_ = false;
  JobRecord record_;
  Assignment plan_;
};

}  // namespace

void check_answer(const JobSpec& spec, const msg::Polled& answer) {
  const auto is_named = [](const msg::StoredPart& part) { return part.name != nullptr; };
  const auto fits = [&](const msg::ParkedShard& copy) {
    return copy.shard < spec.addresses.size() &&
           std::ranges::all_of(copy.positions,
                               [](const auto& held) { return held.position != nullptr; });
  };
  expect(answer.standing != wire::Standing::Free ||
             (answer.folder && std::ranges::all_of(answer.folder->parts, is_named) &&
              std::ranges::all_of(answer.damaged, is_named) &&
              std::ranges::all_of(answer.parked, fits)),
         "a server has not said what it has");
}

Verdict plan_run(const msg::Attach& request, std::span<const Ballot> ballots) {
  return Planner(request, ballots).decide();
}

std::optional<msg::Moved> redirection(const JobRecord& record, const JobSpec& spec, uint32_t place,
                                      uint64_t generation) {
  if (record.generation == 0 || record.generation < generation) return std::nullopt;
  // Addresses may change while places stay, so only a list that the job has had counts as old.
  const bool is_elsewhere =
      record.generation > generation && record.servers != spec.addresses &&
      (std::cmp_not_equal(record.place, place) || record.servers.size() != spec.addresses.size() ||
       std::ranges::count(record.former, fmt::to_string(fmt::join(spec.addresses, ","))) > 0);
  const bool is_cut_otherwise =
      is_open(spec) && record.chunk_bytes != 0 &&
      (record.chunk_bytes != spec.chunk_bytes || record.cut_for != cut_count(spec));
  if (!is_elsewhere && !is_cut_otherwise) return std::nullopt;
  return msg::Moved{.servers = is_elsewhere ? record.servers : spec.addresses,
                    .generation = record.generation,
                    .chunk_bytes = is_cut_otherwise ? record.chunk_bytes : 0,
                    .cut_for = is_cut_otherwise ? record.cut_for : 0};
}

}  // namespace shardstep
