#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include <fmt/format.h>

#include "common/base/text.h"
#include "worker/core/net/network.h"
#include "worker/core/remote/remote_module_client.h"
#include "worker/core/remote/remote_module_weight_sync.h"

namespace shardstep {
namespace {

/// Answers the call messages of a module's callers, one at a time, on the thread that runs it.
class ModuleHost {
 public:
  ModuleHost(const std::string& name, ServedModuleAdapter& hosted, const Options& options,
             int64_t callers, int64_t max_graphs)
      : hosted_(hosted),
        training_(hosted.training()),
        settings_(remote_settings(options)),
        callers_(callers),
        max_graphs_(max_graphs),
        relay_(settings_, name, RelayClient::Role::kHost, [this](RelayClient::Mail mail) {
          {
            const std::lock_guard lock(mutex_);
            mail_.push_back(std::move(mail));
          }
          arrived_.notify_one();
        }) {}

  void run() {
    while (came_ < callers_ || !guests_.empty()) {
      if (auto mail = next_mail()) std::visit([this](auto& each) { this->on(each); }, *mail);
      for (auto& [pair, guest] : guests_) answer_call_messages(pair, guest);
      hosted_.check_interrupt();
      watch_for_callers();
    }
    if (trouble_) throw PeerLostError(*trouble_);
  }

 private:
  /// A caller.
  struct Guest {
    std::string process;
    /// These wait for weights.
    std::deque<CallMessage> call_messages;
    std::map<uint64_t, ServedModuleAdapter::Graph> graphs;
    /// Set while it is in the job of `part_`.
    std::optional<uint32_t> slot;
    /// It has been in a job that did not close.
    bool unfinished = false;
  };

  std::optional<RelayClient::Mail> next_mail() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, kInterruptInterval, [this] { return !mail_.empty(); })) return {};
    std::optional<RelayClient::Mail> mail = std::move(mail_.front());
    mail_.pop_front();
    return mail;
  }

  void watch_for_callers() {
    constexpr std::chrono::seconds kLongIdle(30);
    if (!guests_.empty() && last_call_message_ && Clock::now() - *last_call_message_ >= kLongIdle) {
      last_call_message_.reset();
      say(fmt::format(
          "{} has had no call for {}. It is served until {} exits or calls close() on it.",
          relay_.label(), format_duration(kLongIdle), guests_.begin()->second.process));
    }
    if (!alone_since_ || came_ >= callers_) return;
    const Duration waited = Clock::now() - *alone_since_;
    if (waited < std::min(next_report_, settings_.timeout())) return;
    const std::string text =
        fmt::format("{} has had {} of {} callers, and has waited {} for the next.", relay_.label(),
                    came_, callers_, format_duration(waited));
    if (waited >= settings_.timeout()) {
      throw UnavailableError(
          text + " Check that they are running, with the same SHARDSTEP_SERVERS and job name.");
    }
    say(text);
    next_report_ += std::chrono::seconds(30);
  }

  void on(RelayClient::Offered& offered) {
    server_ids_ = std::move(offered.server_ids);
    if (guests_.empty()) alone_since_ = Clock::now();
  }

  void on(const msg::Paired& paired) {
    guests_[paired.pair].process = printable(paired.process);
    ++came_;
    alone_since_.reset();
  }

  void on(const msg::Unpaired& unpaired) {
    const auto entry = guests_.extract(unpaired.pair);
    if (!entry) return;
    hosted_.forget_caller(unpaired.pair);
    if (guests_.empty()) alone_since_ = Clock::now();
    if (unpaired.trouble.empty() && !entry.mapped().unfinished) return;
    const std::string text = fmt::format(
        "{}: its caller {} {}", relay_.label(), entry.mapped().process,
        unpaired.trouble.empty() ? "left a job that had not closed." : printable(unpaired.trouble));
    if (!guests_.empty() || came_ < callers_) say(text);
    if (!trouble_) trouble_ = text;
  }

  void on(RelayClient::Delivery& delivery) {
    last_call_message_ = Clock::now();
    const auto guest = guests_.find(delivery.pair);
    if (guest != guests_.end())
      guest->second.call_messages.push_back(std::move(delivery.call_message));
  }

  void on(RelayClient::FromShard& mail) {
    if (part_ && part_->on_message(mail.server_id, mail.message)) hosted_.share_buffers();
  }

  [[noreturn]] static void on(const Error& error) { throw_typed(error); }

  void answer_call_messages(uint64_t pair, Guest& guest) {
    for (; !guest.call_messages.empty(); guest.call_messages.pop_front()) {
      CallMessage& call_message = guest.call_messages.front();
      CallMessage reply;
      try {
        if (call_message.head.purpose == Purpose::Enlist) enlist(guest, call_message.head);
        if (guest.slot && !part_->has(call_message.head.rounds)) return;
        prepare(pair, guest, call_message.head);
        answer(guest, call_message, reply);
      } catch (const Error& error) {
        reply.head.failure = std::make_unique<msg::Failure>(
            msg::Failure{.code = error.exit_code(),
                         .text = fmt::format("{}: {}", relay_.label(), error.what())});
      }
      reply.head.call = call_message.head.call;
      relay_.send(pair, std::move(reply));
    }
  }

  void enlist(Guest& guest, const Head& request) {
    expect(training_ && request.job && request.slot < request.job->world_size,
           "a module is enlisted wrongly");
    if (!part_ || part_->epoch() != Epoch{request.epoch}) {
      const auto has_slot = [](const auto& entry) { return entry.second.slot.has_value(); };
      guest.slot.reset();
      if (part_ && !part_->is_over() && std::any_of(guests_.begin(), guests_.end(), has_slot))
        throw UsageError("another job is training it.");
      for (const uint64_t id : request.job->server_ids) {
        if (std::find(server_ids_.begin(), server_ids_.end(), id) != server_ids_.end()) continue;
        throw MismatchError("its host lacks one of the job's servers. Give both the same list.");
      }
      for (auto& [pair, other] : guests_) other.slot.reset();
      if (std::exchange(job_, request.job->name) != request.job->name) scheduled_steps_ = 0;
      part_ = std::make_unique<RemoteModuleWeightSync>(request, *training_, settings_, relay_);
    }
    guest.slot = request.slot;
    guest.unfinished = true;
  }

  void prepare(uint64_t pair, Guest& guest, const Head& head) {
    for (const uint64_t graph : head.released_graphs) guest.graphs.erase(graph);
    if (present_ != pair) {
      hosted_.switch_caller(guests_.contains(present_) ? std::optional(present_) : std::nullopt,
                            pair);
      present_ = pair;
    }
    for (; guest.slot && scheduled_steps_ < head.steps; ++scheduled_steps_)
      hosted_.advance_schedule();
    if (head.zeroing != call_messages::Zeroing::No)
      hosted_.zero_gradients(head.zeroing == call_messages::Zeroing::ToNone);
  }

  void answer(Guest& guest, CallMessage& call_message, CallMessage& reply) {
    const Head& head = call_message.head;
    switch (head.purpose) {
      case Purpose::Describe:
        reply.head.job = describe();
        return;
      case Purpose::Forward:
        reply.value = forward(guest, head, std::move(call_message.value));
        return;
      case Purpose::Backward:
        reply.value = backward(guest, head, std::move(call_message.value));
        return;
      case Purpose::Gradients:
        reply.value = hosted_.gradients();
        return;
      case Purpose::Enlist:
        return;
      case Purpose::Push:
        reply.head.commit = std::make_unique<msg::Commit>(push(guest, head));
        return;
      case Purpose::Dismiss:
        guest.slot.reset();
        guest.unfinished = false;
        return;
    }
    throw ProtocolError("it is asked for something that this release does not know.");
  }

  std::unique_ptr<JobSpec> describe() const {
    if (!training_) return nullptr;
    auto job = std::make_unique<JobSpec>(
        JobSpec{.tensors = training_->tensors, .optimizer = training_->optimizer});
    const ParameterGroups groups = training_->model.groups();
    for (size_t i = 0; i < job->tensors.size(); ++i) {
      TensorKind& kind = job->tensors[i].kind;
      if (kind == TensorKind::Parameter && groups.of_tensor[i] < 0) kind = TensorKind::Frozen;
    }
    return job;
  }

  Value forward(Guest& guest, const Head& head, Value arguments) {
    if (head.with_graph && std::ssize(guest.graphs) >= max_graphs_) {
      throw UsageError(fmt::format(
          "it keeps {} graphs for this caller, which is its max_graphs. Call it under no_grad, or "
          "let go of outputs that will have no backward pass.",
          max_graphs_));
    }
    auto [result, graph] = hosted_.forward(std::move(arguments), head.training, head.with_graph);
    if (result.requires_grad()) guest.graphs[head.call] = std::move(graph);
    return std::move(result);
  }

  Value backward(Guest& guest, const Head& head, Value gradients) {
    const auto kept = guest.graphs.find(head.graph);
    if (kept == guest.graphs.end()) {
      throw UsageError(
          "the graph of this call is gone. A step frees it, and so does a backward pass without "
          "retain_graph.");
    }
    const ServedModuleAdapter::Graph graph = kept->second;
    if (!head.with_graph) guest.graphs.erase(kept);
    return hosted_.backward(graph, std::move(gradients), head.with_graph, head.accumulate);
  }

  msg::Commit push(const Guest& guest, const Head& head) {
    if (!guest.slot) throw PeerLostError("its job is over.");
    RemoteModuleClient::check_none_forgotten();
    return part_->push(head.operation, *guest.slot, head.rounds);
  }

  ServedModuleAdapter& hosted_;
  const std::optional<ServedModuleAdapter::Training> training_;
  const Settings settings_;
  const int64_t callers_;
  const int64_t max_graphs_;

  std::vector<uint64_t> server_ids_;
  std::map<uint64_t, Guest> guests_;
  /// The caller whose gradients and buffers are in the module.
  uint64_t present_ = 0;
  int64_t came_ = 0;
  std::optional<Time> alone_since_;
  std::optional<Time> last_call_message_;
  Duration next_report_ = std::chrono::seconds(10);
  std::optional<std::string> trouble_;
  /// The latest job, and how many of its steps the schedule has followed.
  std::string job_;
  uint64_t scheduled_steps_ = 0;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<RelayClient::Mail> mail_;
  RelayClient relay_;
  std::unique_ptr<RemoteModuleWeightSync> part_;
};

}  // namespace

void serve(const std::string& name, ServedModuleAdapter& hosted, const Options& options,
           int64_t callers, int64_t max_graphs) {
  if (callers < 1 || max_graphs < 1) {
    throw UsageError(fmt::format("callers is {} and max_graphs is {}. Each must be 1 or more.",
                                 callers, max_graphs));
  }
  if (const auto training = hosted.training()) {
    for (const TensorSpec& tensor : training->tensors) {
      if (!has_rows(tensor)) continue;
      throw UsageError(fmt::format("{} is {}, and a remote module trains only dense parameters.",
                                   quote(tensor.name), kind_phrase(tensor.kind)));
    }
  }
  ModuleHost(name, hosted, options, callers, max_graphs).run();
}

UsageError cannot_travel(const std::string& what) {
  return UsageError(fmt::format(
      "{} cannot travel to or from a remote module. Dense tensors, None, numbers, text and bytes "
      "can, in tuples, lists and dicts.",
      what));
}

UsageError graph_spans_calls() {
  return UsageError(
      "its result depends on the argument of an earlier call, which no gradient can reach from "
      "here. "
      "Return such state and pass it in again, or detach it.");
}

UsageError no_second_derivative(const std::string& module) {
  return UsageError(
      fmt::format("create_graph is not supported across the remote module {}.", quote(module)));
}

UsageError optimizer_has_state(const std::string& module) {
  return UsageError(fmt::format(
      "the optimizer of {} has state, which would be lost. Serve it with a new one; a job's "
      "checkpoint has the state of its remote modules.",
      quote(module)));
}

}  // namespace shardstep
