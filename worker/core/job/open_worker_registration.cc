#include "worker/core/job/open_worker_registration.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

struct List {
  std::mutex mutex;
  std::set<const OpenWorkerRegistration*> entries;
  std::atomic<uint64_t> generation = 0;
  /// By place().
  std::map<std::string, LastModel> last_models;
};

// Never destroyed, since optimizers may outlive static objects. A forked child starts a new one.
List& list() {
  static List* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new List(); });
    return new List();
  }();
  return *current;
}

}  // namespace

template <typename Test>
bool OpenWorkerRegistration::any_other(Test test) const {
  const std::lock_guard lock(list().mutex);
  return std::any_of(
      list().entries.begin(), list().entries.end(),
      [&](const OpenWorkerRegistration* other) { return other != this && test(*other); });
}

std::string OpenWorkerRegistration::place() const {
  std::string text;
  for (const Address& server : settings_.servers) text += server.str() + ",";
  return fmt::format("{} {} {}", text, settings_.rank, settings_.job);
}

OpenWorkerRegistration::OpenWorkerRegistration(const Settings& settings,
                                               const std::atomic<int64_t>& steps)
    : settings_(settings), steps_(steps) {
  if (any_other(
          [own = place()](const OpenWorkerRegistration& other) { return other.place() == own; })) {
    throw UsageError(fmt::format(
        "this process already has an optimizer in job {}. close() that one first, or give each its "
        "own name=.",
        quote(settings.job)));
  }
  const std::lock_guard lock(list().mutex);
  list().entries.insert(this);
  born_ = ++list().generation;
}

void OpenWorkerRegistration::leave() {
  const std::lock_guard lock(list().mutex);
  list().generation += list().entries.erase(this);
}

void OpenWorkerRegistration::set_trained(std::set<const void*> parameters) {
  const std::lock_guard lock(list().mutex);
  trained_ = std::move(parameters);
  ++list().generation;
}

void OpenWorkerRegistration::set_offered(std::set<const void*> parameters) {
  const std::lock_guard lock(list().mutex);
  offered_ = std::move(parameters);
}

bool OpenWorkerRegistration::is_to_average(const void* parameter) const {
  return !any_other([&](const OpenWorkerRegistration& other) {
    return other.trained_.contains(parameter) ||
           (other.born_ < born_ && other.offered_.contains(parameter));
  });
}

uint64_t OpenWorkerRegistration::generation() { return list().generation; }

bool OpenWorkerRegistration::another_trains(const void* parameter) const {
  return any_other(
      [&](const OpenWorkerRegistration& other) { return other.trained_.contains(parameter); });
}

std::vector<std::pair<std::string, int64_t>> OpenWorkerRegistration::siblings() const {
  std::vector<std::pair<std::string, int64_t>> found;
  const std::lock_guard lock(list().mutex);
  for (const OpenWorkerRegistration* other : list().entries) {
    const Settings& its = other->settings_;
    if (other != this && its.run == settings_.run && its.rank == settings_.rank)
      found.emplace_back(its.job, other->steps_);
  }
  return found;
}

std::optional<LastModel> OpenWorkerRegistration::last_model() const {
  const std::lock_guard lock(list().mutex);
  const auto found = list().last_models.find(place());
  return found == list().last_models.end() ? std::nullopt : std::optional(found->second);
}

void OpenWorkerRegistration::set_last_model(std::optional<LastModel> model) const {
  const std::lock_guard lock(list().mutex);
  list().last_models.erase(place());
  if (model) list().last_models.emplace(place(), std::move(*model));
}

}  // namespace shardstep
