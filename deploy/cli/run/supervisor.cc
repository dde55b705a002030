#include "deploy/cli/run/supervisor.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/text.h"
#include "common/os/output_queue.h"
#include "common/os/signals.h"
#include "shardstep/error.h"
#include "storage/checkpoint/catalog.h"

namespace shardstep {
namespace {

using namespace std::chrono_literals;

/// After a failure, the time that the other workers have to say what they saw and exit.
constexpr Duration kTimeToReport = 3s;
/// Servers get the shutdown timeout for saving, but no less than this.
constexpr double kLeastSecondsToSave = 24;
/// After that, a server's time to say that it has failed.
constexpr Duration kTimeToGiveUp = 6s;
/// One Ctrl-C can arrive several times: through the group, and from each wrapper that passes it on.
constexpr Duration kSignalEcho = 500ms;
constexpr Duration kLastFlush = 2s;
constexpr Duration kStartReports = 10s;

Duration from_seconds(double value) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(value));
}

double seconds_to_save(const RunPlan& plan) {
  return std::max(plan.shutdown_timeout, kLeastSecondsToSave);
}

void write_line(int stream, std::string_view label, std::string_view line) {
  OutputQueue::of(stream).write(fmt::format("[{}] {}\n", label, line));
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

/// A key is for some other cluster. A token serves these servers as well as any.
Environment without_keys() { return {{"SHARDSTEP_KEY", ""}, {"SHARDSTEP_KEY_FILE", ""}}; }

/// These would only happen again, or were asked for.
bool is_permanent(int exit_code) {
  const auto code = static_cast<ExitCode>(exit_code);
  return code == ExitCode::kUsage || code == ExitCode::kBadData || code == ExitCode::kProtocol ||
         code == ExitCode::kAccess || code == ExitCode::kMismatch || code == ExitCode::kStopped;
}

}  // namespace

void announce(std::string_view text) {
  write_line(STDERR_FILENO, "shardstep", text);
  OutputQueue::of(STDERR_FILENO).flush_unless_stalled(100ms);
}

Supervisor::Supervisor(RunPlan plan, const SignalQueue& signals)
    : plan_(std::move(plan)), signals_(signals), addresses_(plan_.servers) {
  for (unsigned i = 0; i < plan_.servers; ++i) posts_.push_back({true, i});
  for (unsigned i = 0; i < plan_.workers; ++i) posts_.push_back({false, i});
}

int Supervisor::run(int lifeline) {
  try {
    supervise(lifeline);
  } catch (...) {
    flush_output(Clock::now() + kLastFlush);
    throw;
  }
  if (!abandoned_) drain_output(lifeline);
  return failure_.value_or(has_finisher_ ? 0 : casualty_.value_or(0));
}

void Supervisor::supervise(int lifeline) {
  next_start_report_ = Clock::now() + kStartReports;
  for (unsigned i = 0; i < plan_.servers; ++i) start(posts_[i]);
  while (!abandoned_ && std::any_of(posts_.begin(), posts_.end(), std::mem_fn(&Post::is_active))) {
    wait_for_activity(lifeline);
    for (const Post& post : posts_) {
      if (!post.child) continue;
      post.child->check_stopping();
      if (!is_held_back(post)) post.child->read_output();
    }
    while (const auto signal = signals_.take()) on_signal(*signal);
    advance();
  }
}

void Supervisor::drain_output(int lifeline) {
  for (const Post& post : posts_) {
    if (post.child) post.child->finish_output();
  }
  kill_descendants();
  while (!interrupted_at_ && !flush_output(Clock::now() + 100ms)) {
    if (pollfd item{lifeline, POLLIN}; ::poll(&item, 1, 0) > 0) return;
    while (const auto signal = signals_.take()) {
      if (*signal != SIGCHLD && !asks_for_checkpoint(*signal)) interrupted_at_ = Clock::now();
    }
  }
  flush_output(Clock::now() + kLastFlush);
}

bool Supervisor::is_held_back(const Post& post) const {
  return !post.is_server && !interrupted_at_ &&
         (OutputQueue::of(STDOUT_FILENO).is_congested() ||
          OutputQueue::of(STDERR_FILENO).is_congested());
}

void Supervisor::start(Post& post) { post.is_server ? start_server(post) : start_worker(post); }

void Supervisor::start_server(Post& post) {
  const std::string label = fmt::format("server {}", post.number);
  std::string& address = addresses_[post.number];
  std::vector<std::string> command = {
      beside_this_program("shardstep-server"),
      "--listen=" + (address.empty() ? "127.0.0.1:0" : address),
      "--data-dir=" + server_dir(plan_.data_dir, post.number).string(),
      fmt::format("--shutdown-timeout={}", seconds_to_save(plan_)),
      "--threads=" + cores_for_each(plan_.servers)};
  if (plan_.table_memory) command.push_back("--table-memory=" + *plan_.table_memory);
  if (plan_.http && post.number == 0) command.push_back("--http=" + *plan_.http);
  post.is_listening = false;
  const auto on_line = [label, &address, &post](int, std::string_view line) {
    constexpr std::string_view kReady = "listening on ";
    if (line.starts_with(kReady)) {
      address = line.substr(kReady.size());
      post.is_listening = true;
    }
    write_line(STDERR_FILENO, label, line);
  };
  post.child = std::make_unique<ChildProcess>(label, command, without_keys(), on_line);
}

void Supervisor::start_worker(Post& post) {
  Environment variables = {{"SHARDSTEP_SERVERS", fmt::to_string(fmt::join(addresses_, ","))},
                           {"SHARDSTEP_JOB", plan_.job},
                           {"RANK", std::to_string(post.number)},
                           {"LOCAL_RANK", std::to_string(post.number)},
                           {"WORLD_SIZE", std::to_string(plan_.workers)},
                           {"LOCAL_WORLD_SIZE", std::to_string(plan_.workers)},
                           {"MASTER_ADDR", "127.0.0.1"},
                           {"MASTER_PORT", std::to_string(master_port_)},
                           {"PYTHONUNBUFFERED", "1"}};
  variables.merge(without_keys());
  if (!environment("OMP_NUM_THREADS")) variables["OMP_NUM_THREADS"] = cores_for_each(plan_.workers);
  variables.insert(plan_.settings.begin(), plan_.settings.end());
  std::vector<std::string> command = plan_.command;
  command[0] = beside_this_program(command[0]);
  const std::string label = fmt::format("worker {}", post.number);
  post.child = std::make_unique<ChildProcess>(
      label, command, variables,
      [label](int stream, std::string_view line) { write_line(stream, label, line); });
}

void Supervisor::wait_for_activity(int lifeline) {
  std::vector<pollfd> items = {{lifeline, POLLIN}, {signals_.fd(), POLLIN}};
  bool has_timer = deadline_ || master_port_ == 0;
  for (const Post& post : posts_) {
    if (is_held_back(post)) {
      has_timer = true;
    } else if (post.child) {
      for (const int fd : post.child->fds()) items.push_back({fd, POLLIN});
    }
  }
  poll(items.data(), items.size(), has_timer ? 100 : -1);
  abandoned_ = items[0].revents != 0;
}

void Supervisor::on_signal(int signal) {
  if (signal == SIGCHLD) return reap();
  asks_for_checkpoint(signal) ? request_checkpoint(signal) : on_stop_signal(signal);
}

void Supervisor::request_checkpoint(int signal) const {
  // A job without replicas has a shard on the first server. One with them may have none there.
  for (unsigned i = 0; i < (plan_.replicas > 1 ? plan_.servers : 1); ++i) {
    if (posts_[i].is_listening) posts_[i].child->signal(signal);
  }
  for (const ChildProcess* worker : running(false)) worker->signal_if_handled(signal);
}

void Supervisor::on_stop_signal(int signal) {
  const Time now = Clock::now();
  if (interrupted_at_) {
    // Passing an echo on could break off the save that the first signal began.
    if (now < *interrupted_at_ + kSignalEcho) return;
    if (signal == SIGINT) announce("passing SIGKILL on to the workers");
    for (const ChildProcess* worker : running(false))
      signal == SIGINT ? worker->signal(SIGKILL) : worker->signal_if_handled(signal);
    return;
  }
  interrupted_at_ = now;
  // An interrupted run has failed even if its workers catch the signal and exit with 0.
  if (!failure_) failure_ = 128 + signal;
  if (next_signal_ == SIGKILL) return;  // They have been asked already.
  const bool is_usual = signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
  const int passed_on = is_usual ? signal : SIGTERM;
  announce(fmt::format("passing {} on to the workers, which have {} s to exit",
                       signal_name(passed_on), plan_.shutdown_timeout));
  stop_workers(passed_on);
}

// Also those that have exited, since a wrapper may have left its script running.
void Supervisor::stop_workers(int signal) {
  for (const Post& post : posts_) {
    if (!post.is_server && post.child) post.child->ask_to_stop(signal);
  }
  next_signal_ = SIGKILL;
  deadline_ = Clock::now() + from_seconds(plan_.shutdown_timeout);
}

void Supervisor::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    for (Post& post : posts_) {
      if (post.running() && post.child->pid() == pid) on_exit(post, status);
    }
  }
}

void Supervisor::on_exit(Post& post, int status) {
  ChildProcess& child = *post.child;
  const pid_t group = child.pid();
  child.set_exited();
  child.finish_output();
  const int code = exit_code_of(status);
  has_finisher_ = has_finisher_ || (!post.is_server && code == 0);
  if (post.is_server ? stopping_servers_ && (code == 0 || code == 128 + SIGTERM) : code == 0)
    return;
  announce(WIFSIGNALED(status) ? fmt::format("{} was killed by signal {} ({})", child.label(),
                                             WTERMSIG(status), strsignal(WTERMSIG(status)))
                               : fmt::format("{} exited with code {}", child.label(), code));
  if (!failure_ && !stopping_servers_ && !is_permanent(code)) {
    if (post.restarts < plan_.max_restarts) {
      announce(fmt::format("restarting {}, for time {} of {}", child.label(), ++post.restarts,
                           plan_.max_restarts));
      kill(-group, SIGKILL);  // Whatever it has left behind.
      return start(post);
    }
    if (!post.is_server && (plan_.is_open() || resilience().outlives_a_worker)) {
      casualty_ = code;
      return;
    }
  }
  if (post.is_server && !failure_ && !stopping_servers_ && goes_on_without(child)) return;
  // Those who lose a peer exit with "run me again", and may do so before that peer has exited.
  constexpr int kRunAgain = static_cast<int>(ExitCode::kRunAgain);
  if (failure_ == kRunAgain && code != 0 && next_signal_ == SIGTERM) failure_ = code;
  fail(code == 0 ? kRunAgain : code);
}

Resilience Supervisor::resilience() const {
  std::vector<std::string> servers;
  for (unsigned i = 0; i < plan_.servers; ++i) {
    if (posts_[i].running() && posts_[i].is_listening) servers.push_back(addresses_[i]);
  }
  return ask_resilience(servers);
}

bool Supervisor::goes_on_without(const ChildProcess& server) const {
  // The workers are started only once every server has an address.
  if (master_port_ == 0 || (plan_.replicas == 1 && !resilience().outlives_a_server)) return false;
  const size_t left = running(true).size();
  const size_t majority = plan_.servers / 2 + 1;
  announce(left >= majority
               ? fmt::format("warning: the run goes on without {}. It has {} of its {} servers, "
                             "and needs {}",
                             server.label(), left, plan_.servers, majority)
               : fmt::format("the run cannot go on without {}: it needs {} of its {} servers",
                             server.label(), majority, plan_.servers));
  return left >= majority;
}

void Supervisor::fail(int code) {
  if (failure_) return;
  failure_ = code;
  if (!stopping_servers_) deadline_ = Clock::now() + kTimeToReport;
}

void Supervisor::advance() {
  const Time now = Clock::now();
  if (master_port_ == 0 && !failure_) {
    const auto late = std::find(addresses_.begin(), addresses_.end(), "");
    if (late == addresses_.end()) {
      master_port_ = free_port();
      for (size_t i = plan_.servers; i < posts_.size(); ++i) start(posts_[i]);
    } else if (now >= next_start_report_) {
      announce(fmt::format("waiting for server {} to listen", late - addresses_.begin()));
      next_start_report_ = now + kStartReports;
    }
    return;
  }
  // A scheduler that signals every process may end a wrapper first, while its script is saving.
  if (failure_ && next_signal_ == SIGTERM && running(false).empty()) stop_workers(SIGTERM);
  if (running(false).empty() && !stopping_servers_) {
    stopping_servers_ = true;
    for (const ChildProcess* server : running(true)) server->signal(SIGTERM);
    next_signal_ = SIGKILL;
    deadline_ = now + from_seconds(seconds_to_save(plan_)) + kTimeToGiveUp;
  }
  if (!deadline_ || now < *deadline_) return;
  for (const ChildProcess* child : running(stopping_servers_)) {
    announce(fmt::format(
        "sending {} to {}{}", signal_name(next_signal_), child->label(),
        next_signal_ == SIGKILL ? ", whose time is up. --shutdown-timeout gives it more." : ""));
    if (next_signal_ == SIGKILL) child->signal(SIGKILL);
  }
  deadline_ = now + kStartReports;
  if (next_signal_ == SIGTERM) stop_workers(SIGTERM);
}

std::vector<ChildProcess*> Supervisor::running(bool servers) const {
  std::vector<ChildProcess*> children;
  for (const Post& post : posts_) {
    if (post.is_server == servers && post.is_active()) children.push_back(post.child.get());
  }
  return children;
}

}  // namespace shardstep
