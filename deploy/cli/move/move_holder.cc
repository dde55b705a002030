#include "deploy/cli/move/move_holder.h"

namespace shardstep {

MoveHolder::MoveHolder(const std::vector<Address>& servers, const Access& access, msg::Hold hold)
    : hold_(std::move(hold)) {
  for (const Address& server : servers)
    servers_.push_back(std::make_unique<ServerConnection>(server, access));
}

void MoveHolder::keep_renewing() {
  thread_ = std::thread([this] {
    std::unique_lock lock(mutex_);
    while (!woken_.wait_for(lock, std::chrono::seconds(1), [this] { return is_over_; }))
      tell_all(wire::HoldAction::Renew);
  });
}

MoveHolder::~MoveHolder() {
  {
    const std::lock_guard lock(mutex_);
    is_over_ = true;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
  tell_all(wire::HoldAction::Release);
}

void MoveHolder::tell_all(wire::HoldAction action) {
  hold_.action = action;
  std::erase_if(servers_, [&](const std::unique_ptr<ServerConnection>& server) {
    try {
      server->ask<msg::Polled>(hold_);
      return false;
    } catch (const Error&) {
      return true;
    }
  });
}

}  // namespace shardstep
