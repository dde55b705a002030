#include "deploy/cli/run/process_tree.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include <fmt/format.h>

namespace shardstep {
namespace {

/// Empty if the process has gone.
std::filesystem::path proc_link(pid_t pid, std::string_view name) {
  std::error_code ignored;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/{}", pid, name), ignored);
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const ProcessInfo& process : list_processes()) {
    if (process.parent == parent) children.push_back(process.pid);
  }
  return children;
}

}  // namespace

std::optional<ProcessInfo> ProcessInfo::read(pid_t pid) {
  // The fields of proc_pid_stat(5), counted from the one after the name, which may be any text.
  enum Field { kState, kParent, kGroup, kStartTime = 19, kBlocked = 29, kCaught = 31 };
  std::ostringstream contents;
  contents << std::ifstream(fmt::format("/proc/{}/stat", pid)).rdbuf();
  const std::string text = contents.str();
  std::istringstream rest(text.substr(text.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(rest), {});
  if (fields.size() <= kCaught) return std::nullopt;
  return ProcessInfo{.pid = pid,
                     .parent = std::stoi(fields[kParent]),
                     .group = std::stoi(fields[kGroup]),
                     .has_exited = fields[kState] == "Z",
                     .start_time = std::stoull(fields[kStartTime]),
                     .handled = std::stoull(fields[kBlocked]) | std::stoull(fields[kCaught])};
}

bool ProcessInfo::is_alive() const {
  const auto now = read(pid);
  return now && now->start_time == start_time && !now->has_exited;
}

bool ProcessInfo::is_shell() const {
  constexpr std::array kShells = {"ash",   "bash", "busybox", "csh", "dash", "fish",
                                  "ksh93", "ksh",  "mksh",    "sh",  "tcsh", "zsh"};
  const std::string program = proc_link(pid, "exe").filename();
  return std::find(kShells.begin(), kShells.end(), program) != kShells.end();
}

bool ProcessInfo::reads_a_pipe() const {
  return proc_link(pid, "fd/0").string().starts_with("pipe:");
}

std::vector<ProcessInfo> list_processes() {
  std::vector<ProcessInfo> processes;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    if (name.find_first_not_of("0123456789") != std::string::npos) continue;
    if (const auto process = ProcessInfo::read(std::stoi(name))) processes.push_back(*process);
  }
  return processes;
}

std::vector<ProcessInfo> find_recipients(pid_t group, int signal) {
  std::vector<ProcessInfo> all = list_processes();
  std::erase_if(all, [](const ProcessInfo& process) { return process.has_exited; });
  std::vector<ProcessInfo> found;
  std::copy_if(all.begin(), all.end(), std::back_inserter(found),
               [&, self = getpid()](const ProcessInfo& process) {
                 return process.parent == self && process.group == group;
               });
  for (size_t i = 0; i < found.size(); ++i) {
    const ProcessInfo parent = found[i];
    if (parent.handles(signal) && !parent.is_shell()) continue;
    std::copy_if(all.begin(), all.end(), std::back_inserter(found),
                 [&](const ProcessInfo& process) { return process.parent == parent.pid; });
  }
  return found;
}

// Each death hands the dead process's children to this one, so the next pass finds them.
void kill_descendants() {
  for (auto children = children_of(getpid()); !children.empty(); children = children_of(getpid())) {
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
}

}  // namespace shardstep
