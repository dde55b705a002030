#pragma once

#include <set>
#include <string>

#include "server/outbox.h"

// What `shardstep jobs` asks of a server. Each answers `from` once the disk has.

namespace shardstep {

void list_jobs(Host& host, Peer from, std::set<std::string> running);
void delete_job(Host& host, Peer from, const std::string& name);

}  // namespace shardstep
