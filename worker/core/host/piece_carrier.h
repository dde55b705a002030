#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "common/wire/reduce.h"
#include "worker/core/host/host_mail.h"

namespace shardstep {

/// Sums a host's shares of collectives, as a state machine. Every rank hands each share to its
/// carrier, which adds them in rank order, sends the sum as its own share, and passes the result
/// on. The others send the shard empty shares, so it still sees who is in which call.
///
/// If a rank is absent from a piece, or in another call, each sends its own share after all.
class PieceCarrier {
 public:
  /// What this worker is to send the shard for a piece.
  struct Share {
    PieceKey key;
    Bytes payload;
    bool wants_result = false;
  };
  struct Effects {
    std::vector<Share> shares;
    std::vector<std::pair<PieceKey, Bytes>> results;
  };

  PieceCarrier(std::shared_ptr<HostMail> mail, size_t shards)
      : mail_(std::move(mail)), shards_(shards), absent_below_(mail_->host.size) {}

  static bool takes(const msg::Reduce& header) {
    return header.combiner == Combiner::Sum && header.dtype <= DType::Float64 &&
           header.members.empty();
  }

  void add(const msg::Reduce& header, Bytes payload);
  void abstain(const msg::Abstain& news);
  /// A shard has answered. Returns false if that is not yet the piece's result.
  bool on_result(const PieceKey& key, const Bytes& result);
  /// Takes a Reduce, Carried, Reduced or Abstain. Throws ProtocolError.
  void on_message(uint32_t from, Message message);
  /// Returns false if it still owed a result.
  [[nodiscard]] bool on_rank_gone(uint32_t rank);

  Effects take_effects() { return std::exchange(effects_, {}); }

 private:
  struct Part {
    msg::Reduce header;
    Bytes payload;
  };
  /// This worker's share of a piece that another carries.
  struct Handed {
    Part part;
    bool is_summed = false;
    /// It has then taken the place of the payload.
    bool has_result = false;
    /// The shard's and the carrier's.
    int answers = 0;
  };

  uint32_t carrier_of(const PieceKey& key) const;
  bool is_absent(uint32_t rank, const PieceKey& key) const;
  void on_absence(uint32_t rank, uint64_t below);
  void send_own(const PieceKey& key, Part part);
  void sum_if_ready(const PieceKey& key);
  void on_carried(uint32_t from, const msg::Carried& news);
  void count_answer(const PieceKey& key);

  std::shared_ptr<HostMail> mail_;
  size_t shards_;
  BytePool pool_;
  /// In rank order: the group below which each takes no part.
  std::vector<uint64_t> absent_below_;
  std::map<PieceKey, Handed> handed_;
  /// By rank, for the pieces that this worker carries.
  std::map<PieceKey, std::map<uint32_t, Part>> gathering_;
  std::set<PieceKey> summed_;
  Effects effects_;
};

}  // namespace shardstep
