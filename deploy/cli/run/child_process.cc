#include "deploy/cli/run/child_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include <fmt/format.h>

#include "common/base/text.h"
#include "common/os/signals.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

constexpr size_t kReadBytes = size_t{64} << 10U;
/// Output without line ends is handed on in pieces of about this size.
constexpr size_t kLongestLine = size_t{1} << 20U;

/// Runs in the forked child, and returns only if exec fails. The parent's other threads only write
/// output, so they hold no lock that this needs.
void become(const std::vector<std::string>& command, const Environment& extra, pid_t parent,
            const std::array<Pipe, 2>& output) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);

  for (const int signal : {SIGINT, SIGQUIT}) static_cast<void>(std::signal(signal, SIG_DFL));
  for (const int signal : kIgnoredSignals) static_cast<void>(std::signal(signal, SIG_DFL));
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);

  // Outside the terminal's foreground group, reading it would stop the process without a word.
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(output[0].write_end.get(), STDOUT_FILENO);
  dup2(output[1].write_end.get(), STDERR_FILENO);

  for (const auto& [name, value] : extra) setenv(name.c_str(), value.c_str(), 1);
  std::vector<std::string> words = command;
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv[0], argv.data());
}

}  // namespace

Pipe::Pipe() {
  std::array<int, 2> ends{-1, -1};
  const bool made = pipe2(ends.data(), O_CLOEXEC) == 0;
  read_end = Descriptor(made ? ends[0] : -1, "make a pipe");
  write_end = Descriptor(ends[1], "make a pipe");
}

ChildProcess::ChildProcess(std::string label, const std::vector<std::string>& command,
                           const Environment& extra, OnLine on_line)
    : label_(std::move(label)), on_line_(std::move(on_line)) {
  std::array<Pipe, 2> output;
  Pipe failure;
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) throw UnavailableError(fmt::format("cannot start {}: {}.", label_, errno_text()));
  if (pid_ == 0) {
    become(command, extra, parent, output);
    const int error = errno;
    _exit(write(failure.write_end.get(), &error, sizeof error) > 0 ? 1 : 2);
  }
  failure.write_end = Descriptor();
  if (int error = 0; read(failure.read_end.get(), &error, sizeof error) > 0) {
    errno = error;
    throw UsageError(fmt::format("cannot run {}: {}.", quote(command[0]), errno_text()));
  }
  for (size_t i = 0; i < output.size(); ++i) {
    streams_[i].pipe = std::move(output[i].read_end);
    fcntl(streams_[i].pipe.get(), F_SETFL, O_NONBLOCK);
  }
}

void ChildProcess::signal(int signal) const {
  if (running_ || is_stopping()) kill(-pid_, signal);
  for (const ProcessInfo& process : stopping_) {
    if (process.group != pid_ && process.is_alive()) kill(process.pid, signal);
  }
}

void ChildProcess::signal_if_handled(int signal) const {
  for (const ProcessInfo& process : find_recipients(pid_, signal)) {
    // With a trap on EXIT, bash catches every fatal signal, and then dies of it.
    const bool would_die = process.is_shell() && process.handles(SIGSYS);
    if (process.handles(signal) && !would_die) kill(process.pid, signal);
  }
}

void ChildProcess::ask_to_stop(int signal) {
  const std::vector<ProcessInfo> recipients = find_recipients(pid_, signal);
  const auto is_script = [&](const ProcessInfo& process) {
    return process.handles(signal) && !process.is_shell();
  };
  const bool to_group = std::ranges::none_of(recipients, is_script);
  if (to_group && !recipients.empty()) kill(-pid_, signal);
  stop_signal_ = signal;
  for (const ProcessInfo& process : recipients) {
    // The tee in `python train.py | tee log` must go on reading. It ends when its input does.
    if (!to_group && !is_script(process) && process.reads_a_pipe()) continue;
    if (!to_group || process.group != pid_) kill(process.pid, signal);
    if (process.handles(signal)) stopping_.push_back(process);
  }
}

void ChildProcess::check_stopping() {
  if (!is_stopping()) return;
  std::erase_if(stopping_, [](const ProcessInfo& process) { return !process.is_alive(); });
  if (is_stopping()) return;
  // A wrapper may have handled the signal by exiting, and not have told its script.
  for (const ProcessInfo& process : find_recipients(pid_, stop_signal_)) {
    if (!process.handles(stop_signal_) || process.is_shell()) continue;
    kill(process.pid, stop_signal_);
    stopping_.push_back(process);
  }
}

std::vector<int> ChildProcess::fds() const {
  std::vector<int> fds;
  for (const Stream& stream : streams_) {
    if (stream.pipe) fds.push_back(stream.pipe.get());
  }
  return fds;
}

void ChildProcess::read_output() {
  for (const int number : {STDOUT_FILENO, STDERR_FILENO}) {
    Stream& stream = streams_[number - 1];
    if (!stream.pipe) continue;
    std::array<char, kReadBytes> buffer;  // A pipe holds no more than this.
    const ssize_t size = read(stream.pipe.get(), buffer.data(), buffer.size());
    if (size < 0) continue;
    if (size == 0) stream.pipe = Descriptor();
    stream.unfinished.append(buffer.data(), size);
    hand_on_lines(number, size == 0 || stream.unfinished.size() > kLongestLine);
  }
}

void ChildProcess::finish_output() {
  read_output();
  for (const int number : {STDOUT_FILENO, STDERR_FILENO}) hand_on_lines(number, true);
}

// A carriage return ends a line too, or a progress bar would show nothing until it was full.
void ChildProcess::hand_on_lines(int stream, bool to_the_end) {
  std::string& text = streams_[stream - 1].unfinished;
  size_t begin = 0;
  for (size_t end = 0; (end = text.find_first_of("\r\n", begin)) != std::string::npos;) {
    if (end > begin || text[end] == '\n') {
      on_line_(stream, std::string_view(text).substr(begin, end - begin));
    }
    begin = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
  }
  text.erase(0, begin);
  if (to_the_end && !text.empty()) on_line_(stream, std::exchange(text, {}));
}

int exit_code_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace shardstep
