#include "worker/core/model/table_settings.h"

#include <map>

#include <fmt/format.h>

#include "common/base/text.h"
#include "shardstep/error.h"

namespace shardstep {

TensorSpec describe_table(const std::string& name, int64_t dim, const std::string& optimizer,
                          uint64_t seed, double init_std) {
  const std::map<std::string, OptimizerKind> kinds = {
      {"sgd", OptimizerKind::SGD},
      {"adagrad", OptimizerKind::Adagrad},
      {"rowwise_adagrad", OptimizerKind::RowwiseAdagrad},
      {"sparse_adam", OptimizerKind::SparseAdam}};
  const auto kind = kinds.find(optimizer);
  if (kind == kinds.end()) {
    throw UsageError(
        fmt::format("table {} has the optimizer {}, and it must be one of: sgd, adagrad, "
                    "rowwise_adagrad, sparse_adam.",
                    quote(name), quote(optimizer)));
  }
  if (dim < 1 || dim > limits::kRowElements) {
    throw UsageError(fmt::format("table {} has dim {}, and it must be from 1 to {}.", quote(name),
                                 dim, limits::kRowElements));
  }
  return {.name = name,
          .shape = {dim},
          .kind = TensorKind::Table,
          .row_optimizer = kind->second,
          .seed = seed,
          .init_std = static_cast<float>(init_std)};
}

}  // namespace shardstep
