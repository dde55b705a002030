#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/net/address.h"
#include "common/net/server_connection.h"
#include "common/wire/message.h"
#include "deploy/cli/jobs.h"
#include "shardstep/error.h"

// What the servers or data folders of a JobSource have of each job.

namespace shardstep {

void warn_of_jobs(const std::string& text);

std::vector<Address> servers_of(const JobSource& source);
std::vector<std::filesystem::path> folders_of(const JobSource& source);

/// What a server on this data folder would list, if it ran no job.
std::vector<msg::JobInfo> jobs_in(const std::filesystem::path& folder);

class JobSurvey {
 public:
  /// Throws if a server cannot be reached, unless most can and they have a job with replicas.
  /// `source` must outlive this.
  explicit JobSurvey(const JobSource& source);

  /// By name, each joined over its servers or folders.
  const std::map<std::string, msg::JobInfo>& jobs() const { return jobs_; }
  /// Those that have answered.
  const std::vector<Address>& servers() const { return attendance_.present; }
  /// Why each of the others has not.
  const std::vector<Error>& absences() const { return attendance_.absences; }

  /// Whether all that is left of it here is the word of where it went.
  static bool has_moved(const msg::JobInfo& job) {
    return !job.moved_to.empty() && !job.running && job.checkpoints == 0;
  }
  /// How many copies of parts its newest checkpoint is short of. Nothing unless the job has
  /// replicas and a checkpoint, and is idle.
  std::optional<uint32_t> missing_copies(const msg::JobInfo& job) const;

 private:
  void add(const std::vector<msg::JobInfo>& list);

  const JobSource& source_;
  std::vector<std::filesystem::path> folders_;
  Attendance attendance_;
  std::map<std::string, msg::JobInfo> jobs_;
};

}  // namespace shardstep
