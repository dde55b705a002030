#include "tests/fuzz/recorder.h"

#include <future>

#include "common/net/address.h"
#include "tests/fuzz/target.h"

namespace shardstep::fuzz {

class Recorder::RecordingHandle final : public ClientHandle {
 public:
  RecordingHandle(Recorder& recorder, size_t servers, Client own)
      : client(std::move(own)), rank(recorder.turns_.front()), recorder_(recorder) {
    for (size_t link = 0; link <= client.control_link(); ++link) {
      ends.push_back({static_cast<uint32_t>(link % servers), recorder.random()});
      client.on_connected(link);
    }
    recorder.lines_.push_back(this);
  }
  ~RecordingHandle() override {
    std::erase(recorder_.lines_, this);
    hang_up();
  }

  void post(Command command) override {
    if (!client.stopped()) command(client, recorder_.now());
  }
  std::optional<ClientEvent> next(Duration patience) override {
    if (patience == Duration() && events_.empty()) return std::nullopt;
    recorder_.wait_until([this] { return !events_.empty(); });
    ClientEvent event = std::move(events_.front());
    events_.pop_front();
    return event;
  }
  void join() override {
    recorder_.wait_until([this] { return client.stopped(); });
  }

  /// Returns false if the Client had nothing to send.
  bool flush() {
    Client::Effects effects = client.take_effects();
    for (ClientEvent& event : effects.events) events_.push_back(std::move(event));
    for (const auto& [link, message] : effects.sends) {
      if (ends.empty()) break;
      recorder_.send(Packet(ends[link], message));
    }
    for (const size_t link : effects.dials) {
      if (!ends.empty()) redial(link);
    }
    return !effects.sends.empty() || !effects.events.empty() || !effects.dials.empty();
  }

  void redial(size_t link) {
    const uint32_t server = parse_address(client.address_of(link)).port - 1U;
    const End old = std::exchange(ends.at(link), {server, recorder_.random()});
    recorder_.happen([old](Rig& rig) { rig.hang_up(old); });
    client.on_connected(link);
  }

  void hang_up() {
    for (const End end : std::exchange(ends, {})) {
      recorder_.happen([end](Rig& rig) { rig.hang_up(end); });
    }
  }

  Client client;
  int rank;
  /// By link.
  std::vector<End> ends;

 private:
  Recorder& recorder_;
  std::deque<ClientEvent> events_;
};

Recorder::Recorder() {
  rig_.relay = [this](const Packet& packet) {
    conversation_.packets[packet.type()].push_back(packet);
    rig_.deliver(packet);
  };
  rig_.on_answer = [this](End end, Message& message) {
    for (RecordingHandle* line : lines_) {
      const auto link = std::find(line->ends.begin(), line->ends.end(), end);
      if (link == line->ends.end()) continue;
      line->client.on_message(link - line->ends.begin(), Packet(end, message).decode(), now());
    }
  };
}

void Recorder::run(int workers, const std::function<void(int)>& script) {
  for (int rank = 0; rank < workers; ++rank) turns_.push_back(rank);
  std::vector<std::future<void>> threads;
  threads.reserve(workers);
  for (int rank = 0; rank < workers; ++rank) {
    threads.push_back(std::async(std::launch::async, [&, rank]() noexcept {
      await_turn(rank);
      script(rank);
      const std::lock_guard lock(mutex_);
      turns_.pop_front();
      turn_changed_.notify_all();
    }));
  }
}

void Recorder::send(const Packet& packet) {
  conversation_.events.emplace_back(packet);
  rig_.relay(packet);
  rig_.settle();
}

void Recorder::happen(const std::function<void(Rig&)>& event) {
  conversation_.events.emplace_back(event);
  event(rig_);
  rig_.settle();
}

void Recorder::cut() {
  pump();
  for (RecordingHandle* line : lines_) {
    if (line->rank != turns_.front()) continue;
    line->hang_up();
    line->client.on_disconnected(line->client.control_link(), "was cut off", now());
  }
}

std::unique_ptr<ClientHandle> Recorder::connect(const Settings& settings, Client client) {
  return std::make_unique<RecordingHandle>(*this, settings.servers.size(), std::move(client));
}

void Recorder::sleep(Duration duration) {
  wait_until([this, end = now() + duration] { return now() >= end; });
}

// Time passes only when every worker is waiting.
void Recorder::wait_until(const std::function<bool()>& condition) {
  for (pump(), pass_turn(); !condition(); pump(), pass_turn()) {
    if (++idle_turns_ <= turns_.size()) continue;
    idle_turns_ = 0;
    require(conversation_.events.size() < 10'000, "a script does not end: " + rig_.warnings());
    happen([](Rig& rig) { rig.wait(std::chrono::milliseconds(500)); });
    for (RecordingHandle* line : lines_) line->client.on_tick(now());
  }
  idle_turns_ = 0;
}

void Recorder::pump() {
  while (std::count_if(lines_.begin(), lines_.end(), std::mem_fn(&RecordingHandle::flush)) > 0)
    idle_turns_ = 0;
}

void Recorder::pass_turn() {
  const int rank = turns_.front();
  {
    const std::lock_guard lock(mutex_);
    turns_.pop_front();
    turns_.push_back(rank);
    turn_changed_.notify_all();
  }
  await_turn(rank);
}

void Recorder::await_turn(int rank) {
  std::unique_lock lock(mutex_);
  turn_changed_.wait(lock, [&] { return turns_.front() == rank; });
}

}  // namespace shardstep::fuzz
