#include "deploy/cli/doctor/host_checks.h"

#include <sys/resource.h>

#include <filesystem>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/memory/segment.h"
#include "common/net/shm_link.h"
#include "common/os/posix.h"

namespace shardstep {
namespace {

constexpr uint64_t kMebibyte = uint64_t{1} << 20U;

Finding check_open_files(size_t servers) {
  // A worker's share has room for torch and a DataLoader, and for four connections to each server.
  const uint64_t for_worker = 256 + 32 * servers;
  // The default of --max-connections, and what a server keeps for its own files.
  constexpr uint64_t kForServer = 16'384 + 2'048;
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  Finding finding = {.check = "descriptors",
                     .detail = fmt::format("a worker may open {} files, and a server {}",
                                           files.rlim_cur, files.rlim_max)};
  if (files.rlim_max < std::max(for_worker, kForServer)) {
    finding.remedy = fmt::format(
        "Raise the hard limit to {} or more: `nofile` in /etc/security/limits.conf, LimitNOFILE "
        "in a systemd unit, or --ulimit for a container.",
        std::max(for_worker, kForServer));
  } else if (files.rlim_cur < for_worker) {
    finding.remedy = fmt::format("Run `ulimit -n {}` before you start a worker.", for_worker);
  }
  if (!finding.remedy.empty()) finding.level = Finding::Level::kWarning;
  return finding;
}

Finding check_shared_memory() {
  Finding finding = {.check = "shared memory",
                     .detail = "workers and servers on this host can share memory"};
  try {
    const auto segment = SharedSegment::create(64 * kMebibyte);
    segment->commit(segment->memory().first(kMebibyte));
    const ShmListener listener;
    if (!ShmLink::knock(listener.name(), random_id()))
      throw UnavailableError("a Unix socket on this host cannot be reached.");
  } catch (const Error& error) {
    finding.level = Finding::Level::kWarning;
    finding.detail = error.what();
    finding.remedy =
        "Processes on this host will use TCP, which is slower. Lift any limit on file sizes "
        "(`ulimit -f unlimited`), and let the sandbox allow memfd_create and Unix sockets.";
  }
  return finding;
}

Finding check_dev_shm() {
  constexpr uint64_t kEnoughForBatches = 256 * kMebibyte;
  std::error_code error;
  const uint64_t free = std::filesystem::space("/dev/shm", error).available;
  Finding finding = {.check = "/dev/shm",
                     .detail = error ? error.message() : format_bytes(free) + " free"};
  if (error || free < kEnoughForBatches) {
    finding.level = Finding::Level::kWarning;
    finding.remedy =
        "Shardstep does not use it, but a DataLoader's processes do. Give it more, as with "
        "--shm-size for a container, or load with num_workers=0.";
  }
  return finding;
}

}  // namespace

void check_host(size_t servers, const OnFinding& report) {
  report({.check = "resources",
          .detail = fmt::format("{} cores and {} of memory", usable_cores(),
                                format_bytes(usable_memory()))});
  report(check_open_files(servers));
  report(check_shared_memory());
  report(check_dev_shm());
}

}  // namespace shardstep
