#include "server/embedding/spill_store.h"

#include <future>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "server/embedding/spill_database.h"
#include "storage/files/errors.h"

namespace shardstep {
namespace {

constexpr size_t kBatchBytes = size_t{1} << 20U;
/// Fewer rows are written sooner than a thread starts.
constexpr size_t kRowsToHandOver = 64;
constexpr size_t kBytesPerEstimate = size_t{4} << 20U;

class Overlay : public SpillStore::Cursor {
 public:
  Overlay(std::unique_ptr<Cursor> over, std::unique_ptr<Cursor> under)
      : over_{std::move(over)}, under_{std::move(under)} {}

  bool next() override {
    for (Side* side : {&over_, &under_}) {
      if (std::exchange(side->taken, false) && !side->cursor->next()) side->cursor.reset();
    }
    if (!over_.cursor && !under_.cursor) return false;
    over_.taken = over_.cursor && (!under_.cursor || over_.cursor->id <= under_.cursor->id);
    under_.taken = under_.cursor && (!over_.cursor || under_.cursor->id <= over_.cursor->id);
    const Cursor& source = over_.taken ? *over_.cursor : *under_.cursor;
    id = source.id;
    row = source.row;
    return true;
  }

 private:
  struct Side {
    /// Null once it has ended.
    std::unique_ptr<Cursor> cursor;
    bool taken = true;
  };
  Side over_;
  Side under_;
};

/// By id.
using UnwrittenRows = std::map<int64_t, std::string>;

class UnwrittenCursor : public SpillStore::Cursor {
 public:
  explicit UnwrittenCursor(const UnwrittenRows& rows) : next_(rows.begin()), end_(rows.end()) {}

  bool next() override {
    if (next_ == end_) return false;
    id = next_->first;
    row = next_->second.data();
    ++next_;
    return true;
  }

 private:
  UnwrittenRows::const_iterator next_;
  UnwrittenRows::const_iterator end_;
};

/// The rows that the database did not take, over those that it has.
class UnwrittenView : public SpillStore::View {
 public:
  /// `written` is null if the database could not be opened.
  UnwrittenView(UnwrittenRows rows, std::unique_ptr<View> written)
      : rows_(std::move(rows)), written_(std::move(written)) {}

  std::unique_ptr<SpillStore::Cursor> cursor() const override {
    auto unwritten = std::make_unique<UnwrittenCursor>(rows_);
    if (!written_) return unwritten;
    return overlay(std::move(unwritten), written_->cursor());
  }

 private:
  UnwrittenRows rows_;
  std::unique_ptr<View> written_;
};

}  // namespace

struct SpillStore::State {
  std::filesystem::path scratch;
  LiveSpaces live;
  std::optional<SpillDatabase> database;
  std::optional<std::string> failure;
  uint64_t index_bytes = 0;
  size_t written_since_estimate = 0;

  RowBatch filling;
  /// Sorted. Until `writer` is done, the database may lack these rows. A failure leaves
  /// both batches as they are.
  RowBatch writing;
  std::future<void> writer;

  void start_write() {
    if (!database) database.emplace(scratch, live);
    if ((written_since_estimate += filling.bytes()) >= kBytesPerEstimate) {
      index_bytes = database->index_bytes();
      written_since_estimate = 0;
    }
    filling.sort();
    finish_write();
    std::swap(filling, writing);
    if (writing.size() < kRowsToHandOver) {
      database->write(writing);
    } else {
      writer = std::async(std::launch::async, [this] { database->write(writing); });
    }
  }

  void finish_write() {
    if (writer.valid()) writer.get();
    writing.clear();
  }

  void or_fail(void (State::*action)()) {
    try {
      (this->*action)();
    } catch (const std::exception& error) {
      failure = error.what();
      throw;
    }
  }
};

SpillStore::SpillStore(std::filesystem::path scratch) : state_(std::make_unique<State>()) {
  ScratchFolder::wipe_leftovers(scratch);
  state_->scratch = std::move(scratch);
}

SpillStore::~SpillStore() = default;

std::shared_ptr<const SpillStore::Space> SpillStore::make_space(size_t row_bytes) {
  LiveSpaces& live = state_->live;
  std::unique_lock lock(live.mutex);
  const uint64_t number = live.next++;
  live.numbers.insert(number);
  lock.unlock();
  return {new Space{number, row_bytes}, [&live](const Space* space) {
            const std::lock_guard held(live.mutex);
            live.numbers.erase(space->number);
            delete space;
          }};
}

void SpillStore::put(const Space& space, int64_t id, const float* row) {
  state_->filling.add(space.number, id, {reinterpret_cast<const char*>(row), space.row_bytes});
  if (state_->filling.bytes() >= kBatchBytes) flush();
}

void SpillStore::flush() {
  check();
  if (state_->filling.size() > 0) state_->or_fail(&State::start_write);
}

void SpillStore::settle() {
  flush();
  state_->or_fail(&State::finish_write);
}

void SpillStore::check() const {
  if (state_->failure) throw IoError(*state_->failure);
}

void SpillStore::get(const Space& space, std::span<const int64_t> ids, const OnRow& on_row) const {
  std::vector<int64_t> rest;
  std::vector<size_t> places;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (const auto row = state_->writing.find(space.number, ids[i])) {
      on_row(i, row->data());
    } else {
      rest.push_back(ids[i]);
      places.push_back(i);
    }
  }
  get_settled(space, rest, [&](size_t i, const void* row) { on_row(places[i], row); });
}

void SpillStore::get_settled(const Space& space, std::span<const int64_t> ids,
                             const OnRow& on_row) const {
  state_->database->get(space, ids, on_row);
}

std::unique_ptr<SpillStore::View> SpillStore::view(std::shared_ptr<const Space> space) {
  State& s = *state_;
  try {
    settle();
  } catch (const IoError&) {
    UnwrittenRows rows;
    for (const RowBatch* batch : {&s.writing, &s.filling}) {
      batch->for_each([&](uint64_t number, int64_t id, std::string_view row) {
        if (number == space->number) rows[id] = row;
      });
    }
    return std::make_unique<UnwrittenView>(std::move(rows),
                                           s.database ? s.database->view(space) : nullptr);
  }
  return s.database->view(std::move(space));
}

uint64_t SpillStore::index_bytes() const { return state_->index_bytes; }

std::unique_ptr<SpillStore::Cursor> overlay(std::unique_ptr<SpillStore::Cursor> over,
                                            std::unique_ptr<SpillStore::Cursor> under) {
  return std::make_unique<Overlay>(std::move(over), std::move(under));
}

}  // namespace shardstep
