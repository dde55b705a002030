#include "deploy/cli/move.h"

#include <algorithm>
#include <set>
#include <thread>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/job/copy_placement.h"
#include "common/os/posix.h"
#include "deploy/cli/move_holder.h"
#include "server/protocol/checkpoint_ref.h"
#include "storage/transfer/part_upload.h"
#include "storage/transfer/remote_folders.h"

namespace shardstep {
namespace {

constexpr std::chrono::milliseconds kBetweenPolls(10);
constexpr std::chrono::seconds kBetweenMoveReports(10);

void report_move(const std::string& text) {
  fmt::print(stderr, "shardstep: {}\n", printable(text));
}

std::vector<std::string> texts_of(const std::vector<Address>& servers) {
  std::vector<std::string> texts;
  texts.reserve(servers.size());
  for (const Address& server : servers) texts.push_back(server.str());
  return texts;
}

/// A server of either list, or of both.
struct Party {
  Address address;
  std::unique_ptr<ServerConnection> connection;
  std::optional<uint32_t> old_place;
  std::optional<uint32_t> new_place;
  msg::Polled state;

  uint64_t generation() const { return state.record ? state.record->generation : 0; }
};

class Move {
 public:
  Move(const MoveRequest& request, const Access& access)
      : request_(request),
        access_(access),
        label_("job " + quote(request.job)),
        from_(servers_to_ask(request.from, "--servers")),
        to_(parse_server_list(request.to)),
        hold_{.job = request.job, .id = random_id()} {}

  void run() {
    connect();
    check_lists();
    const Time began = Clock::now();
    {
      std::vector<Address> addresses;
      for (const Party& party : parties_) addresses.push_back(party.address);
      MoveHolder holder(addresses, access_, hold_);
      hold_still();
      holder.keep_renewing();
      if (!take_up_records()) {
        copy_checkpoints();
        commit();
      }
      finish();
    }
    const std::string workers = await_workers();
    fmt::print("{} is on {} at step {}, after {:.2f} s{}\n", label_, fmt::join(texts_of(to_), ","),
               step_, seconds(Clock::now() - began), workers);
  }

 private:
  // ---- Before anything changes ----

  Party& party_at(const Address& address) {
    auto connection = std::make_unique<ServerConnection>(address, access_);
    connection->require_revision(4, "`shardstep jobs move`");
    for (Party& party : parties_) {
      if (party.connection->server_id() == connection->server_id()) return party;
    }
    return parties_.emplace_back(Party{address, std::move(connection)});
  }

  void connect() {
    const auto seat = [](std::optional<uint32_t>& own, uint32_t place, const Address& address) {
      if (std::exchange(own, place))
        throw UsageError(fmt::format("{} is a server that its list has already.", address.str()));
    };
    for (uint32_t place = 0; place < from_.size(); ++place) {
      try {
        seat(party_at(from_[place]).old_place, place, from_[place]);
      } catch (const UnavailableError& error) {
        absence_ = error;
      }
    }
    for (uint32_t place = 0; place < to_.size(); ++place)
      seat(party_at(to_[place]).new_place, place, to_[place]);
  }

  std::optional<msg::JobInfo> info_on(const Party& party) const {
    const std::vector<msg::JobInfo> jobs = party.connection->ask<msg::Jobs>(msg::ListJobs{}).jobs;
    const auto found = std::ranges::find(jobs, request_.job, &msg::JobInfo::name);
    return found == jobs.end() ? std::nullopt : std::optional(*found);
  }

  /// Refuses what can be told without disturbing the job.
  void check_lists() {
    std::optional<msg::JobInfo> job;
    for (const Party& party : parties_) {
      const auto info = info_on(party);
      if (!info) continue;
      if (party.old_place) {
        if (!job || job->job_id == 0) job = info;
        replicas_ = std::max(replicas_, info->replicas);
        if (info->workers > 0 && request_.replicas.value_or(info->replicas) != info->replicas) {
          throw UsageError(fmt::format(
              "{} is running with replicas={}. Stop it first, with `shardstep jobs stop`.", label_,
              info->replicas));
        }
      } else if (job && job->moved_to.empty() && (info->running || info->checkpoints > 0) &&
                 (info->job_id != job->job_id || job->job_id == 0)) {
        throw DataError(fmt::format("server {} has another {}. Delete that one first.",
                                    party.address.str(), label_));
      }
    }
    if (absence_ && replicas_ == 1) throw_typed(*absence_);
    if (!job) {
      throw DataError(
          fmt::format("there is no {}. `shardstep jobs list` shows those there are.", label_));
    }
    replicas_ = request_.replicas.value_or(replicas_);
    if (replicas_ > to_.size()) {
      throw UsageError(
          fmt::format("{} has replicas={}, so --to needs as many servers, and it has {}.", label_,
                      replicas_, to_.size()));
    }
  }

  // ---- Holding the job ----

  void hold_still() {
    for (Time next_report = Clock::now() + kBetweenMoveReports;;) {
      const Party* busy = nullptr;
      for (Party& party : parties_) {
        party.state = party.connection->ask<msg::Polled>(hold_);
        if (party.state.standing == wire::Standing::Unfit) {
          throw UnavailableError(printable(fmt::format("{} stays where it is, since server {} {}{}",
                                                       label_, party.address.str(), party.state.why,
                                                       party.state.why.ends_with('.') ? "" : ".")));
        }
        workers_ = std::max(workers_, party.state.workers);
        if (party.state.standing != wire::Standing::Free &&
            (busy == nullptr || party.state.workers > 0))
          busy = &party;
      }
      if (busy == nullptr) return;
      if (Clock::now() >= next_report) {
        report_move(fmt::format("{} has not paused: server {} {}.", label_, busy->address.str(),
                                busy->state.why));
        next_report += kBetweenMoveReports;
      }
      std::this_thread::sleep_for(kBetweenPolls);
    }
  }

  /// Makes the new record. Returns true if an earlier command has committed this very move.
  bool take_up_records() {
    for (const Party& party : parties_) {
      expect(party.state.folder != nullptr, "a server has not said what it has");
      if (party.state.record && party.generation() >= record_.generation && party.old_place)
        record_ = *party.state.record;
    }
    const std::string old_list = fmt::to_string(fmt::join(texts_of(from_), ","));
    // The old server that committed it may be away, and the new ones may have run the job since.
    const bool says_so = record_.servers == texts_of(to_) && !record_.former.empty() &&
                         record_.former.back() == old_list;
    const auto newer = std::ranges::find_if(parties_, [&](const Party& party) {
      return party.generation() > record_.generation &&
             party.state.record->servers == texts_of(to_);
    });
    if (from_ != to_ && (says_so || newer != parties_.end())) {
      if (newer != parties_.end()) record_ = *newer->state.record;
      if (record_.former.empty()) record_.former = {old_list};
      check_destination();
      report_move(label_ + " has been moved before, and that is now finished.");
      return true;
    }

    size_t voters = 0;
    for (const Party& party : parties_) {
      const JobRecord* own = party.state.record.get();
      if (own != nullptr) record_.term = std::max(record_.term, own->term);
      if (own == nullptr || !party.old_place || own->generation < record_.generation) continue;
      if (own->servers.size() != from_.size() || std::cmp_not_equal(own->place, *party.old_place)) {
        throw UsageError(printable(fmt::format("{} is on {}, so give that list as --servers.",
                                               label_, fmt::join(own->servers, ","))));
      }
      record_.newest = std::max(record_.newest, own->newest);
      ++voters;
    }
    if (absence_ && 2 * voters <= from_.size()) throw_typed(*absence_);

    constexpr size_t kMostFormerLists = 16;
    record_.job = request_.job;
    record_.replicas = replicas_;
    record_.servers = texts_of(to_);
    record_.is_leaving = false;
    record_.former.push_back(old_list);
    if (record_.former.size() > kMostFormerLists) record_.former.erase(record_.former.begin());
    record_.chunk_bytes = record_.cut_for = 0;
    for (const Party& party : parties_) {
      record_.generation = std::max(record_.generation, party.generation());
      record_.chunk_bytes = std::max(record_.chunk_bytes, party.state.chunk_bytes);
      record_.cut_for = std::max(record_.cut_for, party.state.cut_for);
    }
    ++record_.generation;
    ++record_.term;  // So that no election from before can claim a server.
    return false;
  }

  /// The newest serial that those parties have marked.
  template <typename Pick>
  uint64_t newest_on(Pick picks) const {
    uint64_t newest = 0;
    for (const Party& party : parties_) {
      for (const auto& mark : party.state.folder->marks)
        newest = std::max(newest, picks(party) ? mark.serial : 0);
    }
    return newest;
  }

  /// Before the old parts of an earlier command's move are removed.
  void check_destination() {
    const uint64_t newest = newest_on([](const Party&) { return true; });
    std::set<uint32_t> shards;
    for (const Party& party : parties_) {
      for (const msg::StoredPart& part : party.state.folder->parts) {
        const CheckpointName name = name_of(part.name);
        if (!party.new_place || name.serial != newest || name.shards != to_.size()) continue;
        shards.insert(part.shard);
        step_ = name.step;
      }
    }
    if (shards.size() == to_.size()) return;
    throw DataError(fmt::format(
        "{} was moved to --to, and those servers no longer have all of it. Nothing was removed. "
        "`shardstep-ckpt reshard` can make a job of what the old servers' folders still have.",
        label_));
  }

  // ---- Copying ----

  /// The complete ones, newest first.
  std::vector<StoredCheckpoint> originals(const StoredJob& job) {
    uint64_t newest = absence_ ? record_.newest : 0;
    std::vector<StoredCheckpoint> complete;
    for (const StoredCheckpoint& checkpoint : job.checkpoints) {
      if (checkpoint.marks > 0) newest = std::max(newest, checkpoint.name.serial);
      if (checkpoint.complete() && checkpoint.name.shards == from_.size() &&
          complete.size() < request_.keep)
        complete.push_back(checkpoint);
    }
    if (complete.empty() || complete.front().name.serial < newest) {
      throw DataError(fmt::format(
          "{} stays where it is, since --servers do not have all of its newest checkpoint. List "
          "every server that it is on.",
          label_));
    }
    for (const Party& party : parties_) {
      if (std::ranges::any_of(party.state.parked,
                              [&](const auto& copy) { return copy.serial >= newest; })) {
        throw UnavailableError(fmt::format(
            "{} stays where it is, since its servers have steps in memory that may be in no "
            "checkpoint. Let its workers run, and then move it.",
            label_));
      }
    }
    if (newest_on([](const Party& party) { return !party.old_place; }) > newest) {
      throw DataError(fmt::format(
          "{} stays where it is, since --to has a newer checkpoint of it: it has been run there. "
          "Delete the copy that you do not want.",
          label_));
    }
    record_.newest = newest;
    return complete;
  }

  void copy_checkpoints() {
    std::vector<Address> sources;
    for (const Party& party : parties_) {
      if (party.old_place) sources.push_back(party.address);
    }
    const RemoteFolders folders(sources, access_);
    const auto homes = home_servers(texts_of(to_), replicas_);
    const auto shards = static_cast<uint32_t>(to_.size());
    for (const StoredCheckpoint& original :
         originals(find_job(folders.data_dirs(), request_.job, folders.env()))) {
      const CheckpointName name{original.name.serial, original.name.step, shards};
      // A part that is in use is never written again.
      const auto takers = [&](uint32_t shard) {
        std::vector<const Party*> some;
        for (const Party& party : parties_) {
          const auto is_it = [&](const msg::StoredPart& part) {
            return part.shard == shard && name_of(part.name) == original.name;
          };
          if (party.new_place && std::ranges::count(homes[shard], *party.new_place) > 0 &&
              (name != original.name || !party.old_place ||
               std::ranges::none_of(party.state.folder->parts, is_it))) {
            some.push_back(&party);
          }
        }
        return some;
      };
      const auto write = [&](uint32_t shard, uint64_t offset, const Bytes& piece, bool is_last) {
        msg::WritePart request;
        request.name = new_ref(name);
        request.shard = shard;
        request.offset = offset;
        request.is_last = is_last;
        request.job = request_.job;
        request.hold = hold_.id;
        for (const Party* party : takers(shard)) tell(*party, Message({}, request, piece));
      };
      upload_checkpoint(
          original, shards, [&](uint32_t shard) { return !takers(shard).empty(); }, write);
      marks_.push_back(ref_of(name));
      step_ = std::max(step_, marks_.front().step);
    }
  }

  // ---- Changing sides ----

  void tell(const Party& party, const Message& request) const {
    try {
      expect(party.connection->ask(request).as<msg::Written>() != nullptr,
             "a server answered another question");
    } catch (const Error& error) {
      throw Error(
          error.code(),
          fmt::format("server {} has failed the move of {}: {} {}", party.address.str(), label_,
                      error.what(),
                      is_committing_ ? "The job is whole. To finish, give the command again."
                                     : "The job stays where it was."));
    }
  }

  void amend(const Party& party, msg::Amend request) const {
    request.job = request_.job;
    request.hold = hold_.id;
    tell(party, Message({}, std::move(request)));
  }

  void give_record(Party& party) {
    msg::Amend request;
    request.record = boxed(record_);
    request.record->place = party.new_place ? static_cast<int32_t>(*party.new_place) : -1;
    amend(party, request);
    party.state.record = std::move(request.record);
  }

  // The first old server to store the new record commits the move. Until then most of them say that
  // one may have, so that no run begins on the old side without asking them all.
  void commit() {
    for (const Party& party : parties_) {
      msg::Amend request;
      if (party.new_place) request.marks = marks_;
      if (party.old_place && party.state.record && party.state.record->replicas > 1) {
        request.record = boxed(*party.state.record);
        request.record->is_leaving = true;
      }
      is_committing_ = is_committing_ || request.record != nullptr;
      amend(party, std::move(request));
    }
    is_committing_ = true;
    give_record(parties_.front());
  }

  void finish() {
    is_committing_ = true;
    for (Party& party : parties_) {
      if (party.generation() < record_.generation) give_record(party);
    }
    for (const Party& party : parties_) {
      msg::Amend request;
      request.prunes = !party.new_place || !marks_.empty();
      if (party.new_place) request.marks = marks_;
      amend(party, std::move(request));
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
      for (const Party& party : parties_) {
        const auto info = party.new_place ? info_on(party) : std::nullopt;
        if (info) arrived = std::max(arrived, info->workers);
        is_over = is_over || (info && !info->running && info->step > step_);
      }
      if (arrived >= workers_ || is_over) return ", and its workers have followed it";
      if (Clock::now() >= next_report) {
        report_move(
            fmt::format("{} of the {} workers of {} have followed it.", arrived, workers_, label_));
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
  const std::string label_;
  const std::vector<Address> from_;
  const std::vector<Address> to_;
  const msg::Hold hold_;
  /// Those of the old list come first, in its order.
  std::vector<Party> parties_;
  /// Why some old server is not among them.
  std::optional<Error> absence_;
  uint32_t replicas_ = 1;
  uint32_t workers_ = 0;
  JobRecord record_;
  /// Newest first.
  std::vector<wire::CheckpointRefT> marks_;
  uint64_t step_ = 0;
  bool is_committing_ = false;
};

}  // namespace

void move_job(const MoveRequest& request, const Access& access) {
  validate_name("job", request.job);
  Move(request, access).run();
}

}  // namespace shardstep
