#include "server/runtime/log.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>
#include <nlohmann/json.hpp>

#include "common/base/text.h"
#include "common/os/output_queue.h"
#include "common/os/posix.h"

namespace shardstep {
namespace {

class JsonText final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& entry, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    const std::string text = nlohmann::json(std::string(entry.payload.begin(), entry.payload.end()))
                                 .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    out.append(text.data(), text.data() + text.size());
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonText>();
  }
};

std::string log_line(spdlog::formatter& formatter, const spdlog::details::log_msg& entry) {
  spdlog::memory_buf_t line;
  formatter.format(entry, line);
  return {line.data(), line.size()};
}

class QueueSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& entry) override {
    OutputQueue::of(STDERR_FILENO).write(log_line(*formatter_, entry));
  }
  void flush_() override {}
};

}  // namespace

void start_log(bool as_json, const std::string& level) {
  spdlog::set_default_logger(spdlog::create<QueueSink>("server"));
  spdlog::set_level(spdlog::level::from_str(level));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<JsonText>('J').set_pattern(
      as_json ? R"({"time":"%Y-%m-%dT%T.%e%z","level":"%l","message":%J})" : "%Y-%m-%d %T %l: %v");
  const std::shared_ptr<spdlog::formatter> for_notes = formatter->clone();
  OutputQueue::of(STDERR_FILENO).set_note_format([for_notes](const std::string& text) {
    return log_line(*for_notes, {"server", spdlog::level::warn, text});
  });
  spdlog::set_formatter(std::move(formatter));
}

void ThrottledLog::warn(const std::string& text) {
  constexpr std::chrono::seconds kPeriod(10);
  constexpr int kLinesInPeriod = 50;
  if (const Time now = Clock::now(); now >= period_end_) {
    period_end_ = now + kPeriod;
    count_ = 0;
  }
  if (count_ == kLinesInPeriod) return;
  spdlog::warn("{}", text);
  if (++count_ == kLinesInPeriod) {
    spdlog::warn("for up to {} more like that are only counted", format_duration(kPeriod));
  }
}

// One datagram, as sd_notify(3) describes for programs that do without libsystemd.
void notify_service_manager(std::string_view state) {
  const auto name = environment("NOTIFY_SOCKET");
  if (!name) return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name->copy(&address.sun_path[0], sizeof address.sun_path);
  if (address.sun_path[0] == '@') address.sun_path[0] = '\0';
  const Descriptor sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "make a socket");
  if (sendto(sender.get(), state.data(), state.size(), MSG_NOSIGNAL | MSG_DONTWAIT,
             reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + length) < 0) {
    spdlog::warn("cannot reach NOTIFY_SOCKET: {}.", errno_text());
  }
}

}  // namespace shardstep
