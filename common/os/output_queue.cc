#include "common/os/output_queue.h"

#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include "common/os/signals.h"

namespace shardstep {
namespace {

constexpr size_t kMostUnwritten = size_t{16} << 20U;
constexpr std::chrono::seconds kStalledAfter(5);

bool streams_share_a_file() {
  struct stat out {};
  struct stat err {};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

/// Returns how much of `text` is done with. That includes what could not be written.
size_t write_some_lines(int stream, std::string_view text) {
  // A pipe keeps this much together, even if other processes write to it too.
  std::string_view piece = text.substr(0, PIPE_BUF);
  if (const size_t end = piece.rfind('\n'); end != std::string_view::npos)
    piece = piece.substr(0, end + 1);
  const ssize_t count = ::write(stream, piece.data(), piece.size());
  if (count >= 0) return count;
  if (errno != EAGAIN && errno != EINTR) return piece.size();
  pollfd item{stream, POLLOUT};
  ::poll(&item, 1, -1);
  return 0;
}

}  // namespace

OutputQueue& OutputQueue::of(int stream) {
  static std::mutex mutex;
  static std::array<OutputQueue*, 2> queues{};
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); },
                     [] {
                       queues = {};
                       mutex.unlock();
                     });
  const std::lock_guard lock(mutex);
  if (queues[0] == nullptr) {
    queues[1] = new OutputQueue(STDERR_FILENO);
    queues[0] = streams_share_a_file() ? queues[1] : new OutputQueue(STDOUT_FILENO);
  }
  return *queues.at(stream - STDOUT_FILENO);
}

void OutputQueue::write(std::string_view lines) {
  const std::lock_guard lock(mutex_);
  if (!has_thread_) {
    start_background_thread("shardstep-log", [this] { run(); });
    has_thread_ = true;
  }
  if (unwritten_ == 0) last_progress_ = Clock::now();
  if (dropped_lines_ > 0 || unwritten_ >= kMostUnwritten) {
    dropped_lines_ += std::count(lines.begin(), lines.end(), '\n');
  } else {
    waiting_ += lines;
    unwritten_ += lines.size();
  }
  has_work_.notify_one();
}

bool OutputQueue::flush(Time deadline) {
  std::unique_lock lock(mutex_);
  return drained_.wait_until(lock, deadline,
                             [this] { return unwritten_ == 0 && dropped_lines_ == 0; });
}

void OutputQueue::flush_unless_stalled(Duration patience) {
  std::unique_lock lock(mutex_);
  const Time deadline = last_progress_ + patience;
  lock.unlock();
  flush(deadline);
}

bool OutputQueue::is_congested() {
  const std::lock_guard lock(mutex_);
  return unwritten_ >= kMostUnwritten / 2 && Clock::now() < last_progress_ + kStalledAfter;
}

void OutputQueue::set_note_format(NoteFormat format) {
  const std::lock_guard lock(mutex_);
  note_format_ = std::move(format);
}

void OutputQueue::run() {
  std::unique_lock lock(mutex_);
  for (;;) {
    has_work_.wait(lock, [this] { return !waiting_.empty() || dropped_lines_ > 0; });
    std::string batch = std::exchange(waiting_, {});
    if (dropped_lines_ > 0) {
      batch += note_format_(fmt::format("{} lines were dropped here, because nothing read them.",
                                        std::exchange(dropped_lines_, 0)));
      unwritten_ = batch.size();
    }
    for (std::string_view rest = batch; !rest.empty();) {
      lock.unlock();
      const size_t done = write_some_lines(stream_, rest);
      rest.remove_prefix(done);
      lock.lock();
      unwritten_ -= done;
      if (done > 0) last_progress_ = Clock::now();
    }
    drained_.notify_all();
  }
}

bool flush_output(Time deadline) {
  const bool flushed = OutputQueue::of(STDOUT_FILENO).flush(deadline);
  return OutputQueue::of(STDERR_FILENO).flush(deadline) && flushed;
}

}  // namespace shardstep
