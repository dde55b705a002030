#include "deploy/cli/doctor/python_checks.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "deploy/cli/run/child_process.h"

namespace shardstep {
namespace {

/// Nothing for any other line, such as one that a sitecustomize prints.
std::optional<Finding> parse_finding(std::string_view line) try {
  const auto fields = nlohmann::json::parse(line);
  const std::string level = fields.at("level");
  return Finding{.level = level == "ok"        ? Finding::Level::kOk
                          : level == "warning" ? Finding::Level::kWarning
                                               : Finding::Level::kFailure,
                 .check = fields.at("check"),
                 .detail = fields.at("detail"),
                 .remedy = fields.at("remedy")};
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

/// Returns its exit code.
int wait_for_python(ChildProcess& child) {
  constexpr std::chrono::seconds kReminder(20);
  Time reminder = Clock::now() + kReminder;
  int status = 0;
  while (waitpid(child.pid(), &status, WNOHANG) == 0) {
    std::vector<pollfd> pipes;
    for (const int fd : child.fds()) pipes.push_back({.fd = fd, .events = POLLIN, .revents = 0});
    ::poll(pipes.data(), pipes.size(), 100);
    child.read_output();
    if (Clock::now() < reminder) continue;
    fmt::print(stderr, "shardstep: waiting for {} to import torch and start CUDA\n", child.label());
    reminder += kReminder;
  }
  child.finish_output();
  return exit_code_of(status);
}

}  // namespace

void check_python(const std::string& python, const OnFinding& report) {
  const auto fail = [&](std::string detail, std::string_view remedy) {
    report({.level = Finding::Level::kFailure,
            .check = "python",
            .detail = std::move(detail),
            .remedy = fmt::format("{} --python names the workers' interpreter, and --no-python "
                                  "suits a host that runs only servers.",
                                  remedy)});
  };
  size_t findings = 0;
  std::string last_error;
  const auto on_line = [&](int stream, std::string_view line) {
    if (stream == STDERR_FILENO) {
      if (!trim(line).empty()) last_error = line;
    } else if (const auto finding = parse_finding(line)) {
      ++findings;
      report(*finding);
    }
  };
  try {
    ChildProcess child(quote(python), {python, "-m", "shardstep._doctor", SHARDSTEP_VERSION}, {},
                       on_line);
    const int code = wait_for_python(child);
    if (code == 0 && findings > 0) return;
    fail(fmt::format("{} cannot use Shardstep: {}", quote(python),
                     last_error.empty() ? fmt::format("it exited with {}", code) : last_error),
         "Install torch and this release of Shardstep there.");
  } catch (const UsageError& error) {
    fail(error.what(), "Activate the workers' environment.");
  }
}

}  // namespace shardstep
