#pragma once

#include <map>
#include <memory>
#include <string>

namespace shardstep {

/// The role of this key, if it is still going.
template <typename Key, typename Role>
Role* find_role(const std::map<Key, std::unique_ptr<Role>>& roles, const Key& key) {
  const auto found = roles.find(key);
  const bool live = found != roles.end() && !found->second->finished();
  return live ? found->second.get() : nullptr;
}

/// Any of that job that is still going.
template <typename Key, typename Role>
Role* role_of_job(const std::map<Key, std::unique_ptr<Role>>& roles, const std::string& job) {
  for (const auto& [key, role] : roles) {
    if (role->spec().name == job && !role->finished()) return role.get();
  }
  return nullptr;
}

}  // namespace shardstep
