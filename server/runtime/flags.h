#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/os/posix.h"

namespace CLI {
class App;
}

namespace shardstep {

/// shardstep-server's settings. docs/reference/commands.md describes them.
struct ServerFlags {
  std::string listen = "127.0.0.1:7100";
  std::string data_dir;
  unsigned threads = usable_cores();
  uint64_t memory = usable_memory();
  std::optional<uint64_t> table_memory;
  std::optional<uint64_t> shared_memory;
  size_t max_jobs = 256;
  size_t max_connections = 16'384;
  /// Schedulers commonly kill a process 30 s after they have asked it to stop.
  double shutdown_timeout = 24;
  std::optional<std::string> token_file;
  std::optional<std::string> key_file;
  bool insecure = false;
  std::optional<std::string> http;
  std::optional<std::string> http_token_file;
  std::string log_format = "plain";
  std::string log_level = "info";
  /// About the config file, for when the log has started.
  std::vector<std::string> warnings;

  /// Has `app` fill them in, from the command line and from the file that --config names.
  void add_to(CLI::App& app);
};

}  // namespace shardstep
