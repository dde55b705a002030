#include "worker/core/neighbours.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>

#include <fmt/format.h>

#include "common/text.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

struct List {
  std::mutex mutex;
  std::set<const Neighbours*> entries;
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
bool Neighbours::any_other(Test test) const {
  const std::lock_guard lock(list().mutex);
  return std::any_of(list().entries.begin(), list().entries.end(),
                     [&](const Neighbours* other) { return other != this && test(*other); });
}

Neighbours::Neighbours(const Settings& settings) : settings_(settings) {
  if (any_other([&](const Neighbours& other) {
        return other.settings_.job == settings.job && other.settings_.rank == settings.rank &&
               other.settings_.servers == settings.servers;
      })) {
    throw UsageError(fmt::format(
        "this process already has an optimizer in job {}. close() that one first, or give each its "
        "own name=.",
        quote(settings.job)));
  }
  const std::lock_guard lock(list().mutex);
  list().entries.insert(this);
}

void Neighbours::leave() {
  const std::lock_guard lock(list().mutex);
  list().entries.erase(this);
}

void Neighbours::set_trained(std::set<const void*> parameters) {
  const std::lock_guard lock(list().mutex);
  trained_ = std::move(parameters);
}

bool Neighbours::another_trains(const void* parameter) const {
  return any_other([&](const Neighbours& other) { return other.trained_.contains(parameter); });
}

bool Neighbours::has_sibling() const {
  return any_other([&](const Neighbours& other) {
    return other.settings_.run == settings_.run && other.settings_.rank == settings_.rank;
  });
}

}  // namespace shardstep
