#pragma once

#include <map>
#include <string>

#include "server/protocol/run_context.h"

// What `shardstep jobs` and shardstep-ckpt ask of a server. Each answers `from` once the disk has.

namespace shardstep {

/// Sends what `work` returns, or what it throws. Throws UnavailableError if too many wait.
void answer_with(ServerContext& server, Peer from, std::string lane, std::function<Message()> work);

/// `running` has, by name, what is known of the jobs in memory.
void list_jobs(ServerContext& server, Peer from, std::map<std::string, msg::JobInfo> running);
void delete_job(ServerContext& server, Peer from, const std::string& name);
void list_files(ServerContext& server, Peer from, const msg::ListFiles& request);
void read_file(ServerContext& server, Peer from, const msg::ReadFile& request);

}  // namespace shardstep
