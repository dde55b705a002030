#include "deploy/cli/move/parties.h"

#include <algorithm>
#include <thread>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/posix.h"

namespace shardstep {

void report_move(const std::string& text) {
  fmt::print(stderr, "shardstep: {}\n", printable(text));
}

std::vector<std::string> texts_of(const std::vector<Address>& servers) {
  std::vector<std::string> texts;
  texts.reserve(servers.size());
  for (const Address& server : servers) texts.push_back(server.str());
  return texts;
}

Party& Parties::party_at(const Address& address, const Access& access) {
  auto connection = std::make_unique<ServerConnection>(address, access);
  connection->require_revision(kRevisionOfReplicas, "`shardstep jobs move`");
  for (Party& party : parties_) {
    if (party.connection->server_id() == connection->server_id()) return party;
  }
  return parties_.emplace_back(Party{address, std::move(connection)});
}

Parties::Parties(const MoveRequest& request, const Access& access)
    : label_("job " + quote(request.job)),
      from_(servers_to_ask(request.from, "--servers")),
      to_(parse_server_list(request.to)),
      hold_{.job = request.job, .id = random_id()} {
  const auto seat = [](std::optional<uint32_t>& own, uint32_t place, const Address& address) {
    if (std::exchange(own, place))
      throw UsageError(fmt::format("{} is a server that its list has already.", address.str()));
  };
  for (uint32_t place = 0; place < from_.size(); ++place) {
    try {
      seat(party_at(from_[place], access).old_place, place, from_[place]);
    } catch (const UnavailableError& error) {
      absence_ = error;
    }
  }
  for (uint32_t place = 0; place < to_.size(); ++place)
    seat(party_at(to_[place], access).new_place, place, to_[place]);
}

std::optional<msg::JobInfo> Parties::info_on(const Party& party) const {
  const std::vector<msg::JobInfo> jobs = party.connection->ask<msg::Jobs>(msg::ListJobs{}).jobs;
  const auto found = std::ranges::find(jobs, hold_.job, &msg::JobInfo::name);
  return found == jobs.end() ? std::nullopt : std::optional(*found);
}

uint32_t Parties::hold_still() {
  uint32_t workers = 0;
  for (Time next_report = Clock::now() + kBetweenMoveReports;;) {
    const Party* busy = nullptr;
    for (Party& party : parties_) {
      party.state = party.connection->ask<msg::Polled>(hold_);
      if (party.state.standing == wire::Standing::Unfit) {
        throw UnavailableError(printable(fmt::format("{} stays where it is, since server {} {}{}",
                                                     label_, party.address.str(), party.state.why,
                                                     party.state.why.ends_with('.') ? "" : ".")));
      }
      workers = std::max(workers, party.state.workers);
      if (party.state.standing != wire::Standing::Free &&
          (busy == nullptr || party.state.workers > 0))
        busy = &party;
    }
    if (busy == nullptr) return workers;
    if (Clock::now() >= next_report) {
      report_move(fmt::format("{} has not paused: server {} {}.", label_, busy->address.str(),
                              busy->state.why));
      next_report += kBetweenMoveReports;
    }
    std::this_thread::sleep_for(kBetweenPolls);
  }
}

uint64_t Parties::newest_on(const std::function<bool(const Party&)>& picks) const {
  uint64_t newest = 0;
  for (const Party& party : parties_) {
    for (const auto& mark : party.state.folder->marks)
      newest = std::max(newest, picks(party) ? mark.serial : 0);
  }
  return newest;
}

void Parties::tell(const Party& party, const Message& request) const {
  try {
    expect(party.connection->ask(request).as<msg::Written>() != nullptr,
           "a server answered another question");
  } catch (const Error& error) {
    throw Error(error.code(),
                fmt::format("server {} has failed the move of {}: {} {}", party.address.str(),
                            label_, error.what(),
                            is_committing_ ? "The job is whole. To finish, give the command again."
                                           : "The job stays where it was."));
  }
}

void Parties::amend(const Party& party, msg::Amend request) const {
  request.job = hold_.job;
  request.hold = hold_.id;
  tell(party, Message({}, std::move(request)));
}

}  // namespace shardstep
