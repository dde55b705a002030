// Lets test_row_optimizers.py train a table on every Highway target that this host has, in memory
// and on disk: row-driver OPTIMIZER INPUT OUTPUT SCRATCH.
//
// INPUT has the stored "rows" [n, width] of the ids 0 to n - 1, "gradients" [steps, n, dim],
// "touched" [steps, n] as bool, and each hyperparameter as float64 [steps]. OUTPUT gets the stored
// rows as "TARGET/BUDGET".

#include <numeric>

#include <hwy/targets.h>

#include "server/embedding/table_set.h"
#include "storage/files/safetensors.h"

namespace shardstep {
namespace {

StoredTensor train(OptimizerKind optimizer, const StoredTensors& input,
                   const TableSet::Options& options) {
  const StoredTensor& gradients = input.at("gradients");
  const StoredTensor& rows = input.at("rows");
  const int64_t count = gradients.shape[1];
  const int64_t dim = gradients.shape[2];
  const TensorSpec table{
      .shape = {count, dim}, .kind = TensorKind::Sparse, .row_optimizer = optimizer};
  TableSet set({.tensors = {table}}, options);
  std::vector<int64_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  set.write_rows({0, all, {rows.data.at<float>(), rows.data.size() / sizeof(float)}});

  for (int64_t step = 0; step < gradients.shape[0]; ++step) {
    Hyperparameters settings;
    for (const auto& [name, values] : input) {
      if (values.dtype == DType::Float64) {
        set_hyperparameter(settings, name, values.data.at<double>()[step]);
      }
    }
    std::vector<int64_t> ids;
    std::vector<float> values;
    for (const int64_t id : all) {
      if (!input.at("touched").data.at<bool>()[step * count + id]) continue;
      const float* gradient = gradients.data.at<float>() + (step * count + id) * dim;
      ids.push_back(id);
      values.insert(values.end(), gradient, gradient + dim);
    }
    set.step(0, settings, step + 1, ids, values.data(), nullptr);
  }
  const Bytes trained = Bytes::copy_of(rows.data.data(), rows.data.size());
  set.read_rows(0, all, trained.at<float>());
  return {DType::Float32, rows.shape, trained};
}

}  // namespace
}  // namespace shardstep

int main(int argc, char** argv) {
  using namespace shardstep;
  if (argc != 5) return 64;
  const StoredTensors input = read_safetensors(argv[2]);
  StoredTensors output;
  for (const OptimizerKind optimizer : wire::EnumValuesOptimizerKind()) {
    if (std::string_view(argv[1]) != EnumNameOptimizerKind(optimizer)) continue;
    for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      for (const uint64_t budget : {0U, 1U << 30U}) {
        output[hwy::TargetName(target) + ("/" + std::to_string(budget))] =
            train(optimizer, input, {budget, argv[4]});
      }
    }
  }
  write_safetensors(argv[3], output);
}
