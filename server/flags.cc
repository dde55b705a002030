#include "server/flags.h"

#include <iterator>
#include <sstream>

#include <CLI/CLI.hpp>

#include "common/text.h"

namespace shardstep {
namespace {

/// CLI11's reader of TOML, with underscores for dashes and a byte order mark allowed.
class ConfigFile final : public CLI::ConfigTOML {
 public:
  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    const std::string text(std::istreambuf_iterator<char>(input), {});
    if (text.find('\0') != std::string::npos)
      throw CLI::ConfigError("the config file is not UTF-8 text");
    std::istringstream trimmed{std::string(trim(text))};
    std::vector<CLI::ConfigItem> items = CLI::ConfigTOML::from_config(trimmed);
    for (CLI::ConfigItem& item : items) std::replace(item.name.begin(), item.name.end(), '_', '-');
    return items;
  }
};

}  // namespace

void ServerFlags::add_to(CLI::App& app) {
  const CLI::AsSizeValue size(false);
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", listen, "HOST:PORT. Port 0 picks a free one; host * is all IPv4");
  app.add_option("--data-dir", data_dir, "This server's own folder, made if missing")->required();
  app.add_option("--threads", threads, "Threads that run the optimizer")
      ->check(CLI::Range(1, 1024));
  app.set_config("--config", "", "A TOML file whose keys are these flags' names");
  app.config_formatter(std::make_shared<ConfigFile>());
  app.allow_config_extras(CLI::config_extras_mode::error);

  app.option_defaults()->group("Limits");
  app.add_option("--memory", memory, "What all jobs may reserve, as 16GiB")
      ->transform(size)
      ->default_str("all");
  app.add_option(
         "--table-memory", table_memory,
         "For each job's embedding rows; the rest go to disk (default: a quarter of what is free)")
      ->transform(size);
  app.add_option("--shared-memory", shared_memory,
                 "For weights that workers of this host read; 0 is TCP only (default: --memory)")
      ->transform(size);
  app.add_option("--max-jobs", max_jobs, "Jobs in memory at once")->check(CLI::Range(1, 16'384));
  app.add_option("--max-connections", max_connections, "Connections at once")
      ->check(CLI::Range(1, 1 << 24));

  app.option_defaults()->group("Access");
  app.add_option("--token-file", token_file,
                 "Admit those who have this token [SHARDSTEP_TOKEN_FILE]");
  app.add_option("--key-file", key_file,
                 "Encrypt, and admit this server.key's clients [SHARDSTEP_KEY_FILE]");
  app.add_flag("--insecure", insecure, "Listen beyond loopback with neither");

  app.option_defaults()->group("Watching");
  app.add_option("--http", http, "HOST:PORT for probes, metrics, the status and its page");
  app.add_option("--http-token-file", http_token_file,
                 "A token that can only watch [SHARDSTEP_HTTP_TOKEN_FILE]");
  app.add_option("--log-format", log_format)->check(CLI::IsMember({"plain", "json"}));
  app.add_option("--log-level", log_level)->check(CLI::IsMember({"info", "warning", "error"}));
}

}  // namespace shardstep
