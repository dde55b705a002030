#include "server/embedding/table_set.h"

#include <algorithm>
#include <map>
#include <vector>

#include <fmt/format.h>

#include "server/embedding/table.h"
#include "shardstep/error.h"

namespace shardstep {
namespace {

/// A map's slots are 32 bits wide.
constexpr size_t kMostSlots = size_t{1} << 31U;

/// RocksDB's indexes grow with the rows on disk. Past this size they count against the budget.
constexpr uint64_t kFreeIndexBytes = uint64_t{16} << 20U;

/// What snapshots need after the set is gone.
struct Storage {
  Storage(const TableSet::Options& options, size_t maps)
      : memory(options.memory_bytes, maps), disk(options.scratch) {}

  RowMemory memory;
  SpillStore disk;
  RowMemory::Charge disk_index{memory.used};
};

}  // namespace

struct TableSet::State {
  std::shared_ptr<Storage> storage;
  std::map<uint32_t, Table> tables;
  /// One CLOCK goes round them all, so that memory goes to the tables that use it.
  std::vector<RowMap*> maps;
  size_t hand = 0;
  bool keeping = false;

  Table& table(uint32_t tensor) {
    storage->disk.check();
    const auto found = tables.find(tensor);
    if (found == tables.end()) throw UsageError(fmt::format("tensor {} has no rows.", tensor));
    return found->second;
  }

  /// Evicts until the rows are within the budget, or none is left.
  void trim() {
    const RowMemory& memory = storage->memory;
    storage->disk_index.set(std::max(storage->disk.index_bytes(), kFreeIndexBytes) -
                            kFreeIndexBytes);
    const auto holds_rows = [](const RowMap* map) { return map->in_memory() > 0; };
    while (memory.used > memory.budget()) {
      if (maps[hand]->sweep()) continue;
      hand = (hand + 1) % maps.size();
      if (hand == 0 && std::none_of(maps.begin(), maps.end(), holds_rows)) break;
    }
  }

  /// Calls `work` with each piece of `ids` and the place where it starts.
  template <typename Work>
  void in_pieces(Table& table, std::span<const int64_t> ids, Work work) {
    for (size_t at = 0; at < ids.size(); at += table.piece_rows()) {
      work(ids.subspan(at, std::min(table.piece_rows(), ids.size() - at)), at);
      for (RowMap* map : {&table.rows(), &table.undo()}) {
        while (map->in_memory() > kMostSlots) map->sweep();
      }
      trim();
      storage->disk.flush();
    }
  }

  void read(Table& table, std::span<const int64_t> ids, size_t floats, float* out) {
    in_pieces(table, ids, [&](std::span<const int64_t> piece, size_t at) {
      table.read(piece, floats, out + at * floats);
    });
  }
};

TableSet::TableSet(const JobSpec& spec, const Options& options)
    : state_(std::make_shared<State>()) {
  const size_t count = std::count_if(spec.tensors.begin(), spec.tensors.end(), has_rows);
  const auto storage = state_->storage = std::make_shared<Storage>(options, 2 * count);
  for (uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    const TensorSpec& described = spec.tensors[tensor];
    if (!has_rows(described)) continue;
    if (described.shape.empty() || described.shape.back() < 1) {
      throw UsageError(fmt::format("the rows of \"{}\" have no columns.", described.name));
    }
    if (!steps_rows(described.row_optimizer)) {
      throw UsageError(fmt::format(
          "{} cannot update the rows of \"{}\". Use SGD, Adagrad, RowwiseAdagrad or SparseAdam.",
          EnumNameOptimizerKind(described.row_optimizer), described.name));
    }
    Table& table =
        state_->tables.try_emplace(tensor, tensor, described, storage->memory, storage->disk)
            .first->second;
    state_->maps.insert(state_->maps.end(), {&table.rows(), &table.undo()});
  }
}

TableSet::~TableSet() = default;

void TableSet::read_weights(uint32_t tensor, std::span<const int64_t> ids, float* out) {
  Table& table = state_->table(tensor);
  state_->read(table, ids, table.dim(), out);
}

void TableSet::read_rows(uint32_t tensor, std::span<const int64_t> ids, float* out) {
  Table& table = state_->table(tensor);
  state_->read(table, ids, table.width(), out);
}

void TableSet::write_rows(const RowSpan& rows) {
  Table& table = state_->table(rows.tensor);
  if (rows.values.size() != rows.ids.size() * table.width()) {
    throw UsageError(fmt::format("{} rows of \"{}\" take {} floats, and {} were given.",
                                 rows.ids.size(), table.spec().name,
                                 rows.ids.size() * table.width(), rows.values.size()));
  }
  state_->in_pieces(table, rows.ids, [&](std::span<const int64_t> piece, size_t at) {
    table.write(piece, &rows.values[at * table.width()], state_->keeping);
  });
}

void TableSet::step(uint32_t tensor, const Hyperparameters& settings, uint64_t count,
                    std::span<const int64_t> ids, const float* gradients, float* out) {
  Table& table = state_->table(tensor);
  const RowRule rule = make_row_rule(table.spec().row_optimizer, settings, count);
  state_->in_pieces(table, ids, [&](std::span<const int64_t> piece, size_t at) {
    const size_t offset = at * table.dim();
    table.step(rule, piece, gradients + offset, state_->keeping, out ? out + offset : nullptr);
  });
}

void TableSet::prepare_for_growth() { state_->storage->memory.prepare_for_growth(); }

void TableSet::keep_version() {
  for (auto& [tensor, table] : state_->tables) table.undo().clear();
  state_->keeping = true;
}

void TableSet::revert() {
  state_->storage->disk.check();
  for (auto& [tensor, table] : state_->tables) {
    const std::shared_ptr<RowMapSnapshot> log = table.undo().freeze();
    for (const auto cursor = log->cursor(); cursor->next();) {
      table.restore(cursor->id, cursor->row);
      state_->trim();
      state_->storage->disk.flush();
    }
  }
}

std::unique_ptr<RowSnapshot> TableSet::snapshot(bool kept) {
  std::vector<TableSnapshot> frozen;
  frozen.reserve(state_->tables.size());
  for (auto& [tensor, table] : state_->tables) frozen.push_back(table.freeze(kept));
  return make_snapshot(state_->storage, std::move(frozen));
}

TableSet::Counters TableSet::counters() const {
  Counters counters{.memory_bytes = state_->storage->memory.used};
  for (auto& [tensor, table] : state_->tables) {
    counters.hits += table.rows().hits();
    counters.misses += table.rows().misses();
    counters.rows += table.rows().size();
  }
  return counters;
}

}  // namespace shardstep
