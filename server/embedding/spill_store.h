#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace shardstep {

/// Rows in a scratch RocksDB, which is opened by the first write. Nothing in it survives a crash.
///
/// One thread may call it, but any may call get_settled() and use a view.
/// Calls throw as SpillDatabase's do. It must outlive its spaces, views and cursors.
///
/// Once a write has failed it takes no more, but loses nothing: the rows that it could not write
/// stay in memory, and views show them.
class SpillStore {
 public:
  explicit SpillStore(std::filesystem::path scratch);
  ~SpillStore();

  /// A range of keys for rows of one size. Once it is gone, compaction discards them.
  struct Space {
    uint64_t number;
    size_t row_bytes;
  };
  std::shared_ptr<const Space> make_space(size_t row_bytes);

  /// Copies the row into a batch. Reads do not see it before flush().
  void put(const Space& space, int64_t id, const float* row);
  /// Starts to write the batch in the background. A later call throws if that fails.
  void flush();
  /// Flushes, and waits for the write.
  void settle();
  /// Throws if a write has failed, after which it takes no more rows.
  void check() const;

  /// Gets a place in `ids` and the unaligned bytes of that row.
  using OnRow = std::function<void(size_t, const void*)>;
  /// Calls `on_row` for each row that exists. Something must have been flushed.
  void get(const Space& space, std::span<const int64_t> ids, const OnRow& on_row) const;
  /// The same for rows that have not been put since settle().
  void get_settled(const Space& space, std::span<const int64_t> ids, const OnRow& on_row) const;

  /// Walks rows in rising order of id.
  class Cursor {
   public:
    virtual ~Cursor() = default;
    /// Moves to the next row, or at first to the first. False at the end.
    virtual bool next() = 0;

    int64_t id = 0;
    /// Unaligned, and valid until next(). An undo log has null for a row that was not there.
    const void* row = nullptr;
  };

  /// The rows of a space at one moment.
  class View {
   public:
    virtual ~View() = default;
    /// The view must outlive it.
    virtual std::unique_ptr<Cursor> cursor() const = 0;
  };
  /// Something must have been put. It works whether or not writes do.
  std::unique_ptr<View> view(std::shared_ptr<const Space> space);

  /// A recent size of RocksDB's indexes and Bloom filters, which stay in memory.
  uint64_t index_bytes() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// The rows of both. Where both have an id, the row is that of `over`.
std::unique_ptr<SpillStore::Cursor> overlay(std::unique_ptr<SpillStore::Cursor> over,
                                            std::unique_ptr<SpillStore::Cursor> under);

}  // namespace shardstep
