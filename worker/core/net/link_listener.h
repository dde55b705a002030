#pragma once

#include <string>

#include "common/base/clock.h"
#include "common/wire/message.h"

namespace shardstep {

/// Whom a ServerLink tells what has come from its server.
class LinkListener {
 public:
  virtual void on_connected(size_t link) = 0;
  /// The link broke, or an attempt to make it failed. `why` completes "the server ...".
  virtual void on_disconnected(size_t link, const std::string& why, Time now) = 0;
  virtual void on_message(size_t link, Message message, Time now) = 0;
  virtual void on_bad_message(size_t link, const Error& error, Time now) = 0;
  /// It cannot go on.
  virtual void abort(const Error& error, Time now) = 0;

 protected:
  ~LinkListener() = default;
};

}  // namespace shardstep
