#include "shardstep/embedding.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/variable.h>

#include "common/base/text.h"
#include "worker/core/model/job_checks.h"
#include "worker/core/worker_core.h"
#include "worker/torch/torch_model.h"

namespace shardstep {

Table::Table(std::string name, int64_t dim, TableOptions settings)
    : options(std::move(settings)), name_(std::move(name)), dim_(dim) {
  describe_table(name_, dim, options.optimizer, options.seed, options.init_std);
  if (options.eps < 0) options.eps = options.optimizer == "sparse_adam" ? 1e-8 : 1e-10;
}

at::Tensor Table::on_host(const at::Tensor& ids) const {
  if (*core_ == nullptr) throw unbound_table(name_);
  if (ids.scalar_type() != c10::kLong && ids.scalar_type() != c10::kInt) {
    throw bad_ids(name_, c10::toString(ids.scalar_type()));
  }
  return ids.to(c10::kCPU, c10::kLong).contiguous();
}

std::pair<at::Tensor, at::Tensor> Table::look_up(const at::Tensor& ids) {
  const auto [distinct, places] = at::_unique(on_host(ids), true, true);
  at::Tensor rows = at::empty({distinct.numel(), dim_}, c10::kFloat);
  (*core_)->read_rows(index_, {distinct.data_ptr<int64_t>(), static_cast<size_t>(distinct.numel())},
                      rows.data_ptr<float>());
  if (at::GradMode::is_enabled()) {
    // A copy, since autograd may keep the gradient and add to it later.
    rows.requires_grad_().register_hook(
        [core = core_, index = index_, distinct = distinct](const at::Tensor& gradient) {
          if (*core == nullptr) return;
          (*core)->on_row_gradient(
              index, {plain_view(distinct),
                      plain_view(gradient.detach().clone(c10::MemoryFormat::Contiguous))});
        });
  }
  return {places.to(ids.device()), rows.to(ids.device())};
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& ids) {
  const auto [places, rows] = look_up(ids);
  return at::embedding(rows, places);
}

EmbeddingBagImpl::EmbeddingBagImpl(std::string name, int64_t dim, TableOptions settings,
                                   const std::string& mode)
    : Table(std::move(name), dim, std::move(settings)) {
  constexpr std::array<std::string_view, 3> kModes = {"sum", "mean", "max"};  // In ATen's order.
  mode_ = std::find(kModes.begin(), kModes.end(), mode) - kModes.begin();
  if (mode_ == std::ssize(kModes)) {
    throw UsageError("table " + quote(table_name()) + " has the mode " + quote(mode) +
                     ". Use sum, mean or max.");
  }
}

at::Tensor EmbeddingBagImpl::forward(const at::Tensor& ids, const at::Tensor& offsets,
                                     const at::Tensor& per_sample_weights) {
  if (ids.dim() != (offsets.defined() ? 1 : 2)) {
    throw UsageError("the ids for table " + quote(table_name()) + " have shape " +
                     format_shape(ids.sizes()) + ". Give a matrix, or a vector with offsets.");
  }
  const auto [places, rows] = look_up(ids);
  const at::Tensor starts = offsets.defined()
                                ? offsets.to(c10::kLong)
                                : at::arange(ids.size(0), places.options()).mul(ids.size(1));
  const at::Tensor weights =
      per_sample_weights.defined() ? per_sample_weights.flatten() : at::Tensor();
  return std::get<0>(
      at::embedding_bag(rows, places.flatten(), starts, false, mode_, false, weights));
}

}  // namespace shardstep
