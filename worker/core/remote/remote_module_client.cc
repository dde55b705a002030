#include "worker/core/remote/remote_module_client.h"

#include <pthread.h>
#include <unistd.h>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/net/network.h"
#include "worker/core/remote/relay_client.h"

namespace shardstep {
namespace {

struct OpenClients {
  std::mutex mutex;
  /// By servers, job and name.
  std::map<std::vector<std::string>, std::shared_ptr<RemoteModuleClient>> by_place;
};

// Never destroyed, since modules may outlive static objects. A forked child starts anew.
OpenClients& open_callers() {
  static OpenClients* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new OpenClients(); });
    static_cast<void>(std::atexit(RemoteModuleClient::close_all));
    return new OpenClients();
  }();
  return *current;
}

std::vector<std::shared_ptr<RemoteModuleClient>> list_callers() {
  const std::lock_guard lock(open_callers().mutex);
  std::vector<std::shared_ptr<RemoteModuleClient>> all;
  for (const auto& [place, caller] : open_callers().by_place) all.push_back(caller);
  return all;
}

/// As error_from_peer(), but a traceback keeps its lines.
Error error_from_host(const msg::Failure& failure) {
  std::string text;
  for (size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = failure.text.find('\n', begin);
    text += (begin == 0 ? "" : "\n") + printable(failure.text.substr(begin, end - begin));
  }
  return {static_cast<ExitCode>(failure.code), text};
}

}  // namespace

Settings remote_settings(Options options) {
  options.rank = 0;
  options.world_size = 1;
  return Settings(options);
}

std::shared_ptr<RemoteModuleClient> RemoteModuleClient::find(const std::string& name,
                                                             const Options& options,
                                                             const Interrupt& check_interrupt) {
  const Settings settings = remote_settings(options);
  std::vector<std::string> place = {settings.run, name};
  for (const Address& server : settings.servers) place.push_back(server.str());
  OpenClients& callers = open_callers();
  const auto existing = [&]() -> std::shared_ptr<RemoteModuleClient> {
    std::erase_if(callers.by_place, [](const auto& entry) {
      const std::lock_guard lock(entry.second->mutex_);
      return entry.second->ended_by_.has_value();
    });
    const auto found = callers.by_place.find(place);
    return found == callers.by_place.end() ? nullptr : found->second;
  };
  std::unique_lock lock(callers.mutex);
  if (auto caller = existing()) return caller;
  lock.unlock();
  auto made = std::make_shared<RemoteModuleClient>(name, options, check_interrupt);
  lock.lock();
  if (auto caller = existing()) return caller;  // Another thread was quicker.
  return callers.by_place[place] = std::move(made);
}

void RemoteModuleClient::close_all() {
  for (const auto& caller : list_callers()) caller->close();
}

void RemoteModuleClient::check_none_forgotten() {
  for (const auto& caller : list_callers()) {
    const std::lock_guard lock(caller->mutex_);
    if (!caller->description_ || !caller->has_gradients_ || caller->in_job_ || caller->ended_by_)
      continue;
    throw UsageError(fmt::format(
        "the remote module {} has gradients and its host has an optimizer, but it is not in the "
        "model of a DistributedOptimizer, so nothing would step it. Make it a submodule.",
        quote(caller->name_)));
  }
}

RemoteModuleClient::RemoteModuleClient(std::string name, const Options& options,
                                       Interrupt check_interrupt)
    : name_(std::move(name)), check_interrupt_(std::move(check_interrupt)), process_(getpid()) {
  // Its host is at every server, so callers share the work of relaying between them.
  Settings settings = remote_settings(options);
  settings.servers = {settings.servers[random_id() % settings.servers.size()]};
  const std::string host = fmt::format("job {}: the host of {}", quote(settings.run), quote(name_));
  relay_ = std::make_unique<RelayClient>(
      std::move(settings), name_, RelayClient::Role::kCaller, [this, host](RelayClient::Mail mail) {
        {
          const std::lock_guard lock(mutex_);
          if (auto* delivery = std::get_if<RelayClient::Delivery>(&mail)) {
            const auto wanted = answers_.find(delivery->call_message.head.call);
            if (wanted != answers_.end()) wanted->second = std::move(delivery->call_message);
          } else if (const auto* paired = std::get_if<msg::Paired>(&mail)) {
            pair_ = paired->pair;
          } else if (const auto* unpaired = std::get_if<msg::Unpaired>(&mail)) {
            const std::string& trouble = unpaired->trouble;
            end(PeerLostError(host + " " +
                              (trouble.empty() ? "has dropped this caller." : printable(trouble))));
          } else if (const auto* error = std::get_if<Error>(&mail)) {
            end(*error);
          }
        }
        changed_.notify_all();
      });
  for (auto lock = enter(); !pair_; lock = enter()) {
    changed_.wait_for(lock, kInterruptInterval);
    lock.unlock();
    check_interrupt_();
  }
  description_ = std::move(wait(request(CallMessage(Purpose::Describe))).head.job);
}

RemoteModuleClient::~RemoteModuleClient() {
  close();
  if (is_forked()) static_cast<void>(relay_.release());  // It has the sockets but not the thread.
}

bool RemoteModuleClient::is_forked() const { return getpid() != process_; }

std::unique_lock<std::mutex> RemoteModuleClient::enter() {
  if (is_forked()) {
    throw UsageError(
        fmt::format("the remote module {} was made in another process, before a fork. "
                    "Make it inside the process that calls it.",
                    quote(name_)));
  }
  std::unique_lock lock(mutex_);
  if (ended_by_) throw_typed(*ended_by_);
  return lock;
}

void RemoteModuleClient::end(const Error& error) {
  if (ended_by_) return;
  ended_by_ = closing_ ? UsageError("the remote module " + quote(name_) + " is closed.") : error;
}

void RemoteModuleClient::close() {
  if (is_forked()) return;
  std::unique_lock lock(mutex_);
  if (ended_by_ || !pair_ || std::exchange(closing_, true)) return;
  relay_->leave(*pair_);
  // Or the host might see only a closed connection.
  changed_.wait_for(lock, std::chrono::seconds(2), [this] { return ended_by_.has_value(); });
  end(UsageError(""));
  relay_->stop();
}

// ---- Calls ----

uint64_t RemoteModuleClient::request(CallMessage call_message) {
  enter();
  const std::lock_guard sending(sending_);
  auto lock = enter();
  Head& head = call_message.head;
  const uint64_t call = head.call = ++calls_;
  head.rounds = rounds_;
  head.released_graphs = std::exchange(released_, {});
  head.zeroing = std::exchange(zeroing_, call_messages::Zeroing::No);
  answers_[call];
  if (head.purpose == Purpose::Forward && head.with_graph) graphs_.insert(call);
  if (head.purpose == Purpose::Backward && !head.with_graph) graphs_.erase(head.graph);
  has_gradients_ = has_gradients_ || head.accumulate;
  if (head.accumulate && description_ && !in_job_ && !std::exchange(has_warned_, true)) {
    say(relay_->label() +
        " has an optimizer and is getting gradients, but it is in the model of no "
        "DistributedOptimizer, so nothing steps it.");
  }
  const uint64_t pair = pair_.value_or(0);
  lock.unlock();
  relay_->send(pair, std::move(call_message));
  return call;
}

uint64_t RemoteModuleClient::forward(Value arguments, bool training, bool with_graph) {
  CallMessage call_message(Purpose::Forward, std::move(arguments));
  call_message.head.training = training;
  call_message.head.with_graph = with_graph;
  return request(std::move(call_message));
}

uint64_t RemoteModuleClient::backward(uint64_t graph, Value gradients, bool keep_graph,
                                      bool accumulate) {
  CallMessage call_message(Purpose::Backward, std::move(gradients));
  call_message.head.graph = graph;
  call_message.head.with_graph = keep_graph;
  call_message.head.accumulate = accumulate;
  return request(std::move(call_message));
}

uint64_t RemoteModuleClient::gradients() { return request(CallMessage(Purpose::Gradients)); }

bool RemoteModuleClient::is_answered(uint64_t call) {
  if (is_forked()) return true;
  const std::lock_guard lock(mutex_);
  const auto answer = answers_.find(call);
  return ended_by_ || answer == answers_.end() || answer->second;
}

CallMessage RemoteModuleClient::wait(uint64_t call) {
  if (is_forked()) enter();
  const Time began = Clock::now();
  for (Time next_report = began + std::chrono::seconds(10);; check_interrupt_()) {
    std::unique_lock lock(mutex_);
    const auto is_over = [&] { return !answers_.contains(call) || answers_.at(call) || ended_by_; };
    if (changed_.wait_for(lock, kInterruptInterval, is_over)) {
      auto entry = answers_.extract(call);
      if (!entry) throw UsageError("a call of " + quote(name_) + " is waited for twice.");
      std::optional<CallMessage>& answer = entry.mapped();
      if (!answer) throw_typed(ended_by_.value_or(UsageError("")));
      if (answer->head.failure) throw_typed(error_from_host(*answer->head.failure));
      return std::move(*answer);
    }
    if (const Time now = Clock::now(); now >= next_report) {
      next_report = now + std::chrono::seconds(30);
      say(fmt::format("{} has not answered for {}. Its host is alive, and busy.", relay_->label(),
                      format_duration(now - began)));
    }
  }
}

void RemoteModuleClient::release(uint64_t call) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  answers_.erase(call);
  if (graphs_.erase(call) > 0) released_.push_back(call);
}

void RemoteModuleClient::zero_gradients(bool set_to_none) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (zeroing_ != call_messages::Zeroing::ToNone)
    zeroing_ = set_to_none ? call_messages::Zeroing::ToNone : call_messages::Zeroing::ToZero;
  has_gradients_ = has_stepped_gradients_ = false;
}

// ---- In a job ----

void RemoteModuleClient::set_in_job(bool in_job) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (in_job && in_job_) {
    throw UsageError(
        fmt::format("the remote module {} is in the model of another optimizer. "
                    "close() that one first.",
                    quote(name_)));
  }
  in_job_ = in_job;
  rounds_ = 0;
}

void RemoteModuleClient::count_round() {
  const std::lock_guard lock(mutex_);
  ++rounds_;
}

void RemoteModuleClient::begin_step() {
  const auto lock = enter();
  if (description_ && has_stepped_gradients_) {
    throw UsageError(fmt::format(
        "the gradients of the remote module {} have not been zeroed since the last step. Call "
        "zero_grad() on the DistributedOptimizer or on the model.",
        quote(name_)));
  }
  released_.insert(released_.end(), graphs_.begin(), graphs_.end());
  graphs_.clear();
}

void RemoteModuleClient::end_step() {
  const std::lock_guard lock(mutex_);
  has_stepped_gradients_ = has_gradients_;
}

}  // namespace shardstep
