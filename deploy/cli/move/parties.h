#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/net/server_connection.h"
#include "deploy/cli/move/move.h"

namespace shardstep {

constexpr std::chrono::milliseconds kBetweenPolls(10);
constexpr std::chrono::seconds kBetweenMoveReports(10);

void report_move(const std::string& text);
std::vector<std::string> texts_of(const std::vector<Address>& servers);

/// A server of either list, or of both.
struct Party {
  Address address;
  std::unique_ptr<ServerConnection> connection;
  std::optional<uint32_t> old_place;
  std::optional<uint32_t> new_place;
  msg::Polled state;

  uint64_t generation() const { return state.record ? state.record->generation : 0; }
};

/// The servers of one move, and the ways to ask them.
class Parties {
 public:
  /// Connects. Only servers of the old list may be absent.
  Parties(const MoveRequest& request, const Access& access);

  /// Those of the old list come first, in its order.
  std::vector<Party>& all() { return parties_; }
  const std::vector<Party>& all() const { return parties_; }
  const std::vector<Address>& from() const { return from_; }
  const std::vector<Address>& to() const { return to_; }
  /// Why some old server is not among them.
  const std::optional<Error>& absence() const { return absence_; }
  const std::string& label() const { return label_; }
  const msg::Hold& hold() const { return hold_; }

  std::optional<msg::JobInfo> info_on(const Party& party) const;
  /// Waits until no server runs the job, and fills in each `state`. Returns how many workers it
  /// had.
  uint32_t hold_still();
  /// The newest serial that the picked parties have marked.
  uint64_t newest_on(const std::function<bool(const Party&)>& picks) const;

  /// Their errors say which side the job is on, so call begin_committing() before that may change.
  void tell(const Party& party, const Message& request) const;
  void amend(const Party& party, msg::Amend request) const;
  void begin_committing() { is_committing_ = true; }

 private:
  Party& party_at(const Address& address, const Access& access);

  std::string label_;
  std::vector<Address> from_;
  std::vector<Address> to_;
  msg::Hold hold_;
  std::vector<Party> parties_;
  std::optional<Error> absence_;
  bool is_committing_ = false;
};

}  // namespace shardstep
