#include "server/store/row_engine.h"

#include <algorithm>
#include <cmath>

#include "server/optim/kernels.h"
#include "server/protocol/decision.h"

namespace shardstep {
namespace {

/// Past this many ids, the oldest changes are forgotten. A worker that far behind gets every row.
constexpr uint64_t kLoggedIds = uint64_t{1} << 21U;

struct Term {
  int64_t id;
  const float* gradient;
};

/// By id, and for one id in slot order.
std::vector<Term> terms_of(const RowUpdate& update, uint32_t tensor) {
  const auto by_id = [](const Term& a, const Term& b) { return a.id < b.id; };
  std::vector<Term> terms;
  for (const std::vector<RowBlock>& slot : update.inputs) {
    for (const RowBlock& block : slot) {
      if (block.tensor() != tensor) continue;
      for (size_t i = 0; i < block.size(); ++i) terms.push_back({block.ids()[i], block.row(i)});
    }
  }
  std::stable_sort(terms.begin(), terms.end(), by_id);
  return terms;
}

}  // namespace

TableSet& RowEngine::tables() {
  return tables_ ? *tables_ : tables_.emplace(*layout_.spec, options_);
}

void RowEngine::sum(RowUpdate& update, bool measure) const {
  const msg::Decision& decision = update.plan->decision;
  const auto& tensors = layout_.spec->tensors;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (!has_rows(tensors[tensor]) || settings_for(decision, tensor) == nullptr) continue;
    const std::vector<Term> terms = terms_of(update, tensor);
    std::vector<int64_t> ids;
    for (const Term& term : terms) {
      if (ids.empty() || ids.back() != term.id) ids.push_back(term.id);
    }
    const RowBlock sums(tensor, row_dim(tensors[tensor]), ids);
    std::vector<const float*> gradients;
    auto term = terms.begin();
    for (size_t i = 0; i < ids.size(); ++i) {
      for (gradients.clear(); term != terms.end() && term->id == ids[i]; ++term) {
        gradients.push_back(term->gradient);
      }
      kernels::sum({gradients, decision.slot_scale, decision.unscale}, sums.row(i), sums.dim());
    }
    if (!std::isfinite(kernels::sum_of_squares(sums.values().data(), sums.values().size()))) {
      throw not_finite(tensors[tensor]);
    }
    // Row by row, so that the norm does not depend on the number of shards.
    for (size_t i = 0; measure && i < ids.size(); ++i) {
      update.squares.add(kernels::sum_of_squares(sums.row(i), sums.dim()));
    }
    update.sums.emplace(tensor, sums);
  }
  update.inputs.clear();
}

void RowEngine::step(const RowUpdate& update, float clip_factor, uint64_t clock) {
  for (const auto& [tensor, sums] : update.sums) {
    if (clip_factor != 1) {
      for (float& value : sums.values()) value *= clip_factor;
    }
    tables().step(tensor, *settings_for(update.plan->decision, tensor),
                  update.index.steps[tensor] + 1, sums.ids(), sums.values().data(), nullptr);
    if (layout_.spec->tensors[tensor].kind == TensorKind::Sparse) log(clock, sums);
  }
  tables().prepare_for_growth();
}

void RowEngine::log(uint64_t clock, const RowBlock& changed) {
  log_.push_back({clock, changed.tensor(), {changed.ids().begin(), changed.ids().end()}});
  constexpr size_t kEntryCost = 8;
  logged_ids_ += changed.size() + kEntryCost;
  while (logged_ids_ > kLoggedIds && log_.front().clock != clock) {
    log_begins_ = log_.front().clock;
    logged_ids_ -= log_.front().ids.size() + kEntryCost;
    log_.pop_front();
  }
}

void RowEngine::set(const RowUpdate& update, uint64_t clock) {
  const msg::Decision& decision = update.plan->decision;
  const bool sets_state = decision.operation == Operation::SetState;
  for (const RowBlock& block : update.inputs.at(0))
    overwrite(block, sets_state ? decision.array : -1);
  if (!sets_state) {
    log_.clear();
    logged_ids_ = 0;
    log_begins_ = clock;
    return;
  }
  const auto& tensors = layout_.spec->tensors;
  for (uint32_t tensor = 0; tensor < tensors.size() && decision.array == 0; ++tensor) {
    if (tensors[tensor].kind != TensorKind::Sparse) continue;
    const uint8_t dropped = update.index.arrays[tensor] & ~decision.index->arrays[tensor];
    for (size_t array = 0; array < kStateArrays; ++array) {
      if (!has_array(dropped, array)) continue;
      in_blocks(all_ids(tensor), row_dim(tensors[tensor]), [&](std::span<const int64_t> ids) {
        const RowBlock fresh(tensor, row_dim(tensors[tensor]), ids);
        std::fill(fresh.values().begin(), fresh.values().end(),
                  tensors[tensor].initial_accumulator);
        overwrite(fresh, static_cast<int>(array));
      });
    }
  }
}

void RowEngine::overwrite(const RowBlock& block, int array) {
  const size_t width = row_width(layout_.spec->tensors[block.tensor()]);
  const size_t offset = (array + 1) * block.dim();
  expect(offset + block.dim() <= width, "rows are for a state array that does not exist");
  std::vector<float> rows(block.size() * width);
  tables().read_rows(block.tensor(), block.ids(), rows.data());
  for (size_t i = 0; i < block.size(); ++i) {
    std::copy_n(block.row(i), block.dim(), &rows[i * width + offset]);
  }
  tables().write_rows({block.tensor(), block.ids(), rows});
}

void RowEngine::read(uint32_t tensor, std::span<const int64_t> ids, int array,
                     std::vector<RowBlock>& out) {
  const size_t dim = row_dim(layout_.spec->tensors[tensor]);
  const size_t width = row_width(layout_.spec->tensors[tensor]);
  const size_t offset = (array + 1) * dim;
  if (offset + dim > width) return;
  in_blocks(ids, dim, [&](std::span<const int64_t> some) {
    const RowBlock& block = out.emplace_back(tensor, dim, some);
    if (array < 0) return tables().read_weights(tensor, some, block.values().data());
    std::vector<float> rows(some.size() * width);
    tables().read_rows(tensor, some, rows.data());
    for (size_t i = 0; i < some.size(); ++i)
      std::copy_n(&rows[i * width + offset], dim, block.row(i));
  });
}

void RowEngine::read_changed(std::optional<uint64_t> since, std::vector<RowBlock>& out) {
  const auto& tensors = layout_.spec->tensors;
  for (uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    if (tensors[tensor].kind != TensorKind::Sparse) continue;
    if (!since || *since < log_begins_) {
      read(tensor, all_ids(tensor), -1, out);
      continue;
    }
    std::vector<int64_t> ids;
    for (auto change = log_.rbegin(); change != log_.rend() && change->clock > *since; ++change) {
      if (change->tensor == tensor) ids.insert(ids.end(), change->ids.begin(), change->ids.end());
    }
    if (!std::is_sorted(ids.begin(), ids.end())) std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    read(tensor, ids, -1, out);
  }
}

std::vector<int64_t> RowEngine::all_ids(uint32_t tensor) const {
  std::vector<int64_t> ids;
  for (int64_t id = 0; id < layout_.spec->tensors[tensor].shape[0]; ++id) {
    if (shard_of_row(id, layout_.spec->addresses.size()) == layout_.shard) ids.push_back(id);
  }
  return ids;
}

}  // namespace shardstep
