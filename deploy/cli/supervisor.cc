#include "deploy/cli/supervisor.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/text.h"
#include "shardstep/error.h"
#include "storage/catalog.h"

namespace shardstep {
namespace {

using namespace std::chrono_literals;

/// After a failure, the time that the other workers have to say what they saw and exit.
constexpr Duration kTimeToReport = 3s;
/// Between asking a process to stop and killing it.
constexpr Duration kTimeToStop = 30s;
constexpr Duration kStartReports = 10s;

/// A reader that has gone away is no reason to stop training, so errors are ignored.
void write_line(int stream, std::string_view label, std::string_view line) {
  const std::string text = fmt::format("[{}] {}\n", label, line);
  std::FILE* file = stream == STDOUT_FILENO ? stdout : stderr;
  static_cast<void>(std::fwrite(text.data(), 1, text.size(), file));
}

/// Programs that are installed together find one another without PATH.
std::string beside_this_program(const std::string& name) {
  const auto path = std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
  return name.starts_with("shardstep") && exists(path) ? path.string() : name;
}

uint16_t free_port() {
  const Descriptor probe(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket");
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(probe.get(), generic, size) != 0 || getsockname(probe.get(), generic, &size) != 0) {
    throw UnavailableError(fmt::format("cannot find a free port: {}.", errno_text()));
  }
  return ntohs(address.sin_port);
}

/// Workers compute while servers idle and the other way round, so each side shares all the cores.
std::string cores_for_each(unsigned processes) {
  return std::to_string(std::max(1U, usable_cores() / processes));
}

bool any_running(const std::deque<Child>& children) {
  return std::any_of(children.begin(), children.end(), [](auto& child) { return child.running(); });
}

}  // namespace

void announce(std::string_view text) { write_line(STDERR_FILENO, "shardstep", text); }

int Supervisor::run(int lifeline) {
  next_start_report_ = Clock::now() + kStartReports;
  start_servers();
  while (!abandoned_ && (any_running(servers_) || any_running(workers_))) {
    wait_for_activity(lifeline);
    for (Child* child : children()) child->read_output();
    while (const auto signal = signals_.take()) on_signal(*signal);
    advance();
  }
  return failure_.value_or(0);
}

void Supervisor::start_servers() {
  addresses_.resize(plan_.servers);
  for (unsigned i = 0; i < plan_.servers; ++i) {
    const std::string label = fmt::format("server {}", i);
    const std::vector<std::string> command = {
        beside_this_program("shardstep-server"), "--listen=127.0.0.1:0",
        "--data-dir=" + server_dir(plan_.data_dir, i).string(),
        "--threads=" + cores_for_each(plan_.servers)};
    servers_.emplace_back(label, command, Environment(), [=, this](int, std::string_view line) {
      constexpr std::string_view kReady = "listening on ";
      if (line.starts_with(kReady)) addresses_[i] = line.substr(kReady.size());
      write_line(STDERR_FILENO, label, line);
    });
  }
}

void Supervisor::start_workers() {
  Environment shared = {{"SHARDSTEP_SERVERS", fmt::to_string(fmt::join(addresses_, ","))},
                        {"SHARDSTEP_JOB", plan_.job},
                        {"WORLD_SIZE", std::to_string(plan_.workers)},
                        {"LOCAL_WORLD_SIZE", std::to_string(plan_.workers)},
                        {"MASTER_ADDR", "127.0.0.1"},
                        {"MASTER_PORT", std::to_string(free_port())},
                        {"PYTHONUNBUFFERED", "1"}};
  if (!environment("OMP_NUM_THREADS")) shared["OMP_NUM_THREADS"] = cores_for_each(plan_.workers);
  if (plan_.checkpoint_every) {
    shared["SHARDSTEP_CHECKPOINT_EVERY"] = std::to_string(*plan_.checkpoint_every);
  }
  std::vector<std::string> command = plan_.command;
  command[0] = beside_this_program(command[0]);
  for (unsigned rank = 0; rank < plan_.workers; ++rank) {
    shared["RANK"] = shared["LOCAL_RANK"] = std::to_string(rank);
    const std::string label = fmt::format("worker {}", rank);
    workers_.emplace_back(label, command, shared, [label](int stream, std::string_view line) {
      write_line(stream, label, line);
    });
  }
}

void Supervisor::wait_for_activity(int lifeline) {
  std::vector<pollfd> items = {{lifeline, POLLIN}, {signals_.fd(), POLLIN}};
  for (const Child* child : children()) {
    for (const int fd : child->fds()) items.push_back({fd, POLLIN});
  }
  const bool has_timer = deadline_ || workers_.empty();
  poll(items.data(), items.size(), has_timer ? 100 : -1);
  abandoned_ = items[0].revents != 0;
}

void Supervisor::on_signal(int signal) {
  if (signal == SIGCHLD) return reap();
  if (signal == SIGUSR1) {
    // Every job has a shard on the first server.
    if (!workers_.empty()) servers_.front().signal(signal);
    for (const Child& worker : workers_) worker.signal_if_handled(signal);
    return;
  }
  if (signal != SIGUSR2) {
    // An interrupted run has failed even if its workers catch the signal and exit with 0.
    if (failure_ && signal == SIGINT) signal = SIGKILL;
    announce(fmt::format("passing SIG{} on to the workers", sigabbrev_np(signal)));
    fail(128 + signal, kTimeToStop);
    next_signal_ = SIGKILL;
  }
  for (const Child& worker : workers_) worker.signal(signal);
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    for (auto* group : {&servers_, &workers_}) {
      for (Child& child : *group) {
        if (child.running() && child.pid() == pid) on_exit(child, group == &servers_, status);
      }
    }
  }
}

void Supervisor::on_exit(Child& child, bool is_server, int status) {
  child.set_exited();
  child.finish_output();
  const int code = exit_code_of(status);
  if (is_server ? stopping_servers_ : code == 0) return;
  announce(WIFSIGNALED(status) ? fmt::format("{} was killed by signal {} ({})", child.label(),
                                             WTERMSIG(status), strsignal(WTERMSIG(status)))
                               : fmt::format("{} exited with code {}", child.label(), code));
  // Those who lose a peer exit with "run me again", and may do so before that peer has exited.
  constexpr int kRunAgain = static_cast<int>(ExitCode::kRunAgain);
  if (failure_ == kRunAgain && code != 0 && next_signal_ == SIGTERM) failure_ = code;
  fail(code == 0 ? kRunAgain : code, kTimeToReport);
}

void Supervisor::fail(int code, Duration grace) {
  if (failure_) return;
  failure_ = code;
  deadline_ = Clock::now() + grace;
}

void Supervisor::advance() {
  const Time now = Clock::now();
  if (workers_.empty() && !failure_) {
    const auto late = std::find(addresses_.begin(), addresses_.end(), "");
    if (late == addresses_.end()) return start_workers();
    if (now >= next_start_report_) {
      announce(fmt::format("waiting for server {} to listen", late - addresses_.begin()));
      next_start_report_ = now + kStartReports;
    }
    return;
  }
  if (!any_running(workers_) && !stopping_servers_) {
    stopping_servers_ = true;
    for (const Child& server : servers_) server.signal(SIGTERM);
    next_signal_ = SIGKILL;
    deadline_ = now + kTimeToStop;
  }
  if (!deadline_ || now < *deadline_) return;
  for (const Child& child : stopping_servers_ ? servers_ : workers_) {
    if (!child.running()) continue;
    announce(fmt::format("sending SIG{} to {}", sigabbrev_np(next_signal_), child.label()));
    child.signal(next_signal_);
  }
  next_signal_ = SIGKILL;
  deadline_ = now + kTimeToStop;
}

std::vector<Child*> Supervisor::children() {
  std::vector<Child*> all;
  for (Child& server : servers_) all.push_back(&server);
  for (Child& worker : workers_) all.push_back(&worker);
  return all;
}

}  // namespace shardstep
