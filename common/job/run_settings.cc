#include "common/job/run_settings.h"

#include <map>
#include <sstream>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"

namespace shardstep {
namespace {

std::map<std::string, std::string> settings_of(const JobSpec& spec) {
  std::map<std::string, std::string> settings = {
      {"seed", fmt::to_string(spec.seed)},
      {"ema_decay", spec.ema_decay == 0 ? "unset" : fmt::to_string(spec.ema_decay)},
      {"wire", std::string(wire_name(spec))},
      {"max_staleness", spec.max_staleness < 0 ? "unset" : fmt::to_string(spec.max_staleness)},
      {"scale_by_staleness", fmt::to_string(spec.scale_by_staleness)}};
  if (spec.mode != Mode::Local) return settings;
  settings.insert({{"local_steps", fmt::to_string(spec.local_steps)},
                   {"fragments", fmt::to_string(spec.fragments)},
                   {"outer_lr", fmt::to_string(spec.outer_lr)},
                   {"outer_momentum", fmt::to_string(spec.outer_momentum)}});
  return settings;
}

}  // namespace

std::string describe_settings(const JobSpec& spec) {
  std::vector<std::string> words;
  for (const auto& [name, value] : settings_of(spec))
    words.push_back(fmt::format("{}={}", name, value));
  return fmt::to_string(fmt::join(words, " "));
}

std::string changed_settings(const std::string& stored, const JobSpec& spec) {
  const auto settings = settings_of(spec);
  std::vector<std::string> changes;
  std::istringstream words(stored);
  for (std::string name, was; std::getline(words >> std::ws, name, '=') && words >> was;) {
    const auto now = settings.find(name);
    if (now == settings.end() || now->second == was) continue;
    changes.push_back(fmt::format("{} was {} and is now {}", name, printable(was), now->second));
  }
  return fmt::to_string(fmt::join(changes, "; "));
}

std::string how_to_start_afresh(const JobSpec& spec) {
  return fmt::format(
      "To start afresh, choose another job name, or remove {} with `shardstep jobs delete`.",
      job_label(spec));
}

}  // namespace shardstep
