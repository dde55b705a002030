#pragma once

#include <map>
#include <vector>

#include "worker/core/embedding/fetched_rows.h"
#include "worker/core/embedding/row_packing.h"
#include "worker/core/session/reconnecting_session.h"

namespace shardstep {

/// A worker's dealings with rows: those of its tables that it reads, and the gradients of all that
/// it pushes. It keeps no row past the step that could change it.
class RowClient {
 public:
  /// `spec` must outlive it.
  explicit RowClient(const JobSpec& spec);

  /// Empty lists for a job with rows, else none.
  OutgoingRows nothing() const;

  /// Fills `out` with a row for each id, asking the shards for those that fetch() has not brought.
  void read(ReconnectingSession& sessions, uint32_t table, std::span<const int64_t> ids,
            float* out);
  /// Brings rows of any tables in one round trip, in place of those that it brought before.
  void fetch(ReconnectingSession& sessions, WantedRows wanted);
  /// Has the next step bring these rows, as it leaves them.
  void prefetch(WantedRows wanted) { prefetch_ = make_lookups(spec_, std::move(wanted), true); }
  Lookups take_prefetch() { return std::exchange(prefetch_, {}); }
  void receive(const RowBlock& block) { receiving_->add(block); }
  /// The servers' rows are about to change.
  void expire() { fetched_.clear(); }

  void add_gradient(uint32_t table, RowGradient gradient);
  /// Backward has left a Sparse tensor's gradient at this version.
  void fingerprint(uint32_t tensor, int64_t version) { fingerprints_[tensor] = version; }
  /// Of one table, or of all tensors.
  void forget_gradients(std::optional<uint32_t> table = std::nullopt);
  /// Forgets the gradients of backward passes that came before the last forward pass.
  void forget_earlier_gradients();
  /// The gradients of tables and Sparse tensors. It enters them in `commit`. Throws UsageError for
  /// one that was edited after backward.
  OutgoingRows pack_gradients(ModelAdapter& model, msg::Commit& commit) const;

 private:
  struct Gradient {
    uint32_t table;
    /// The value of `reads_` when it came.
    uint64_t reads;
    RowGradient rows;
  };

  void look_up(ReconnectingSession& sessions, WantedRows wanted, FetchedRows& into);

  const JobSpec& spec_;
  /// The tensors that have rows.
  std::vector<uint32_t> tensors_;
  FetchedRows fetched_;
  FetchedRows* receiving_ = &fetched_;
  Lookups prefetch_;
  uint64_t reads_ = 0;
  std::vector<Gradient> gradients_;
  std::map<uint32_t, int64_t> fingerprints_;
};

}  // namespace shardstep
