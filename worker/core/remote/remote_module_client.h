#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "shardstep/options.h"
#include "worker/core/remote/call_message.h"
#include "worker/core/settings/settings.h"

namespace shardstep {

class RelayClient;

/// This process's side of one remote module, for both front ends. Requests return at once with the
/// number of the call, and the host takes them in order. Thread-safe.
class RemoteModuleClient {
 public:
  /// Called now and then during a wait. It may throw.
  using Interrupt = std::function<void()>;

  /// The process's RemoteModuleClient for this module, once the host has answered. It lasts until
  /// close(), so that the host does not take a module that was only dropped for the caller's
  /// leaving.
  static std::shared_ptr<RemoteModuleClient> find(const std::string& name, const Options& options,
                                                  const Interrupt& check_interrupt);
  /// For the end of the process.
  static void close_all();
  /// Throws UsageError if there are gradients for a module that is in no optimizer's model.
  static void check_none_forgotten();

  RemoteModuleClient(std::string name, const Options& options, Interrupt check_interrupt);
  RemoteModuleClient(const RemoteModuleClient&) = delete;
  RemoteModuleClient& operator=(const RemoteModuleClient&) = delete;
  ~RemoteModuleClient();

  const std::string& name() const { return name_; }
  /// The module's tensors and its optimizer. Null unless it is to be trained.
  const JobSpec* description() const { return description_.get(); }

  uint64_t forward(Value arguments, bool training, bool with_graph);
  /// `graph` is the number of a forward().
  uint64_t backward(uint64_t graph, Value gradients, bool keep_graph, bool accumulate);
  uint64_t gradients();
  uint64_t request(CallMessage call_message);

  bool is_answered(uint64_t call);
  /// Gives each answer once. Throws what the host did.
  CallMessage wait(uint64_t call);
  /// Nothing more is wanted of this call: neither its answer nor its graph.
  void release(uint64_t call);
  void zero_gradients(bool set_to_none);
  /// Leaves the host. Calling it again does nothing.
  void close();

  // For RemoteModules.
  /// Throws UsageError if a job is to train it and one does already.
  void set_in_job(bool in_job);
  void count_round();
  /// Frees the graphs. Throws UsageError if the gradients still hold those of the last step.
  void begin_step();
  void end_step();

 private:
  /// Throws once it is over, or in a forked child.
  std::unique_lock<std::mutex> enter();
  void end(const Error& error);
  bool is_forked() const;

  const std::string name_;
  const Interrupt check_interrupt_;
  const pid_t process_;
  std::unique_ptr<JobSpec> description_;
  /// Held while a call message is being sent, and taken before `mutex_`.
  std::mutex sending_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<uint64_t> pair_;
  std::optional<Error> ended_by_;
  bool closing_ = false;
  uint64_t calls_ = 0;
  /// The calls that have not been waited for or released.
  std::map<uint64_t, std::optional<CallMessage>> answers_;
  /// The calls whose graphs the host may have.
  std::set<uint64_t> graphs_;
  /// To go with the next call message.
  std::vector<uint64_t> released_;
  call_messages::Zeroing zeroing_ = call_messages::Zeroing::No;
  bool in_job_ = false;
  uint64_t rounds_ = 0;
  bool has_gradients_ = false;
  bool has_stepped_gradients_ = false;
  bool has_warned_ = false;

  /// Last, since its thread uses the rest.
  std::unique_ptr<RelayClient> relay_;
};

/// Settings for a host or a caller, which have no rank and no mode.
Settings remote_settings(Options options);

}  // namespace shardstep
