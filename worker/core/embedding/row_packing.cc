#include "worker/core/embedding/row_packing.h"

#include <algorithm>

#include <fmt/format.h>

#include "common/base/text.h"

namespace shardstep {

bool pack_row_gradients(const JobSpec& spec, uint32_t tensor,
                        std::span<const RowGradient> gradients, OutgoingRows& out) {
  const TensorSpec& table = spec.tensors[tensor];
  const size_t dim = row_dim(table);
  using Term = std::pair<int64_t, const float*>;
  std::vector<std::vector<Term>> terms(out.size());
  for (const auto& [ids, values, version] : gradients) {
    if (values.elements != ids.elements * dim) {
      throw UsageError(fmt::format("the gradient of {} does not have rows of dimension {}.",
                                   quote(table.name), dim));
    }
    for (size_t i = 0; i < ids.elements; ++i) {
      const int64_t id = static_cast<const int64_t*>(ids.data)[i];
      terms[shard_of_row(id, out.size())].emplace_back(
          id, static_cast<const float*>(values.data) + i * dim);
    }
  }
  bool finite = true;
  for (size_t shard = 0; shard < out.size(); ++shard) {
    std::vector<Term>& own = terms[shard];
    const auto by_id = [](const Term& a, const Term& b) { return a.first < b.first; };
    if (!std::is_sorted(own.begin(), own.end(), by_id))
      std::stable_sort(own.begin(), own.end(), by_id);
    std::vector<int64_t> ids;
    for (const Term& term : own) {
      if (ids.empty() || ids.back() != term.first) ids.push_back(term.first);
    }
    auto term = own.begin();
    in_blocks(ids, dim, [&](std::span<const int64_t> some) {
      const RowBlock& block = out[shard].emplace_back(tensor, dim, some);
      for (size_t i = 0; i < some.size(); ++i) {
        float* sum = std::copy_n((term++)->second, dim, block.row(i)) - dim;
        for (; term != own.end() && term->first == some[i]; ++term) {
          std::transform(sum, sum + dim, term->second, sum, std::plus<>());
        }
      }
      finite = finite && all_finite(block.values());
    });
  }
  return finite;
}

void pack_all_rows(const JobSpec& spec, uint32_t tensor, const TensorView& values,
                   ChunkPacker& packer, OutgoingRows& out) {
  const size_t dim = row_dim(spec.tensors[tensor]);
  const TensorView on_host = packer.whole_on_host(values);
  std::vector<std::vector<int64_t>> ids(out.size());
  for (int64_t id = 0; id < spec.tensors[tensor].shape[0]; ++id)
    ids[shard_of_row(id, out.size())].push_back(id);
  for (size_t shard = 0; shard < out.size(); ++shard) {
    in_blocks(ids[shard], dim, [&](std::span<const int64_t> some) {
      const RowBlock& block = out[shard].emplace_back(tensor, dim, some);
      for (size_t i = 0; i < some.size(); ++i) {
        read_elements(on_host, some[i] * dim, dim, DType::Float32, block.row(i));
      }
    });
  }
}

}  // namespace shardstep
