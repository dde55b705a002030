#pragma once

#include <optional>
#include <string>

#include "common/base/text.h"
#include "common/job/placement.h"
#include "server/coordinator/chronicle.h"
#include "server/protocol/outbox.h"
#include "server/protocol/roster.h"

namespace shardstep {

/// A job's workers and shards, as the parts of its coordinator see them.
struct Crew {
  explicit Crew(const Outbox& outbox)
      : out(outbox),
        spec(outbox.spec()),
        placement(spec),
        workers(Roster::for_workers(spec)),
        shards(shard_count()),
        chronicle(outbox.now()) {}

  uint32_t shard_count() const { return static_cast<uint32_t>(spec.addresses.size()); }
  /// How many workers the start needs. One alone creates or restores an open job.
  uint32_t founders() const { return is_open(spec) ? 1 : spec.world_size; }
  std::string server(uint32_t shard) const { return "server " + printable(spec.addresses[shard]); }

  template <typename Body>
  void tell(const Roster& roster, uint32_t seat, Body body, Bytes payload = {}) const {
    if (const auto peer = roster.at(seat)) out.send(*peer, std::move(body), std::move(payload));
  }
  template <typename Body>
  void tell_all(const Roster& roster, const Body& body) const {
    for (const auto& [seat, peer] : roster.by_seat()) out.send(peer, body);
  }

  /// Warns in the server's log and in one worker's, since few people watch both.
  void alert(const std::string& text) const {
    out.warn(text);
    if (workers.seated() == 0) return;
    out.send(workers.by_seat().begin()->second, msg::Notice{.text = out.labelled(text)});
  }

  /// Ends the run once the present event has been handled. The first cause counts.
  void fail(const Error& error) {
    if (!failure) failure = error;
  }
  template <typename Kind>
  void fail_with(const std::string& text) {
    fail(Kind(out.labelled(text)));
  }

  const Outbox& out;
  const JobSpec& spec;
  const Placement placement;
  Roster workers;
  Roster shards;
  Chronicle chronicle;
  std::optional<Error> failure;
};

}  // namespace shardstep
