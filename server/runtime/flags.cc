#include "server/runtime/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "common/base/text.h"
#include "common/os/program.h"
#include "server/runtime/config_file.h"

namespace shardstep {
namespace {

/// 10_000, as TOML and Python write it.
std::string without_digit_separators(std::string number) {
  const auto is_digit = [&](size_t i) { return number[i] >= '0' && number[i] <= '9'; };
  std::string plain;
  for (size_t i = 0; i < number.size(); ++i) {
    if (number[i] != '_' || i == 0 || !is_digit(i - 1) || !is_digit(i + 1)) plain += number[i];
  }
  return plain;
}

/// In bytes, if `text` is a whole number with a unit or without.
std::optional<std::string> whole_size(std::string text) try {
  return CLI::AsSizeValue(false)(text).empty() ? std::optional(text) : std::nullopt;
} catch (const CLI::ValidationError&) {
  return std::nullopt;
}

/// CLI11's sizes, and also those with a fraction or an exponent: 1.5GiB, 2e9.
std::string size_in_bytes(const std::string& given) {
  const std::string text = without_digit_separators(std::string(trim(given)));
  if (const auto bytes = whole_size(text)) return *bytes;

  double number = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), number);
  const std::string unit(trim(read.ptr));
  const bool is_word = std::ranges::all_of(unit, [](unsigned char c) { return std::isalpha(c); });
  if (const auto factor = whole_size("1" + unit); read.ec == std::errc() && is_word && factor) {
    const double bytes = number * std::stod(*factor);
    // 1.5 without a unit is surely not meant as bytes.
    if (bytes >= 0 && bytes < 0x1p64 && (*factor != "1" || bytes == std::floor(bytes)))
      return std::to_string(static_cast<uint64_t>(bytes));
  }
  throw CLI::ValidationError(fmt::format(
      "{} is not a size. Write a whole number of bytes, or a number and a unit, as in 512MiB or "
      "1.5GiB.",
      quote(given)));
}

}  // namespace

void ServerFlags::add_to(CLI::App& app) {
  const CLI::Validator size(
      [](std::string& text) {
        text = size_in_bytes(text);
        return std::string();
      },
      "SIZE");
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", listen, "HOST:PORT. Port 0 picks a free one; host * is all IPv4");
  app.add_option("--data-dir", data_dir, "This server's own folder, made if missing")->required();
  app.add_option("--threads", threads, "Threads that run the optimizer")
      ->transform(without_digit_separators)
      ->check(CLI::Range(1, 1024));
  app.add_option("--shutdown-timeout", shutdown_timeout,
                 "Seconds for saving every job, once a signal has asked it to stop")
      ->transform(plain_seconds);
  add_config_flag(app, warnings);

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
  app.add_option("--max-jobs", max_jobs, "Jobs in memory at once")
      ->transform(without_digit_separators)
      ->check(CLI::Range(1, 16'384));
  app.add_option("--max-connections", max_connections, "Connections at once")
      ->transform(without_digit_separators)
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
  app.add_option("--log-format", log_format)
      ->transform(CLI::IsMember({"plain", "json"}, CLI::ignore_case));
  app.add_option("--log-level", log_level)
      ->transform(CLI::IsMember({"info", "warning", "error"}, CLI::ignore_case));
}

}  // namespace shardstep
