#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "worker/core/model/job_checks.h"
#include "worker/core/worker_core.h"

namespace shardstep {

/// What a ToyWorker trains.
struct Toy {
  Options options;
  /// Of each dense parameter.
  std::vector<int64_t> sizes = {5};
  OptimizerKind optimizer = OptimizerKind::SGD;
  Hyperparameters settings{.lr = 1};
  /// With each of these there is a tensor of that kind, under that optimizer.
  std::optional<OptimizerKind> sparse;
  std::optional<OptimizerKind> table;
};

/// A real WorkerCore with a model that needs no torch: dense parameters, a buffer and perhaps rows.
/// All start at 0.
class ToyWorker final : private ModelAdapter {
 public:
  static constexpr int64_t kRowCount = 6;
  static constexpr int64_t kDim = 2;

  explicit ToyWorker(const Toy& toy, Network& network = zmq_network())
      : settings_(toy.settings),
        dense_(toy.sizes.size()),
        manifest_(manifest_of(toy)),
        job_(toy.options, manifest_, toy.optimizer, *this, network) {
    if (job_.is_new()) job_.write_state(OptimizerState(manifest_.size()));
  }

  static std::vector<TensorSpec> manifest_of(const Toy& toy) {
    std::vector<TensorSpec> all;
    all.reserve(toy.sizes.size() + 3);
    for (const int64_t size : toy.sizes) {
      all.push_back({.name = "t" + std::to_string(all.size()), .shape = {size}});
    }
    all.push_back({.name = "buffer", .shape = {1}, .kind = TensorKind::Buffer});
    if (toy.sparse) {
      all.push_back({.name = "sparse",
                     .shape = {kRowCount, kDim},
                     .kind = TensorKind::Sparse,
                     .row_optimizer = *toy.sparse});
    }
    if (toy.table) {
      all.push_back(describe_table("table", kDim, "sgd", 0, 0));
      all.back().row_optimizer = *toy.table;
    }
    return all;
  }

  WorkerCore& job() { return job_; }

  /// Gives every dense element, and the rows `kIds`, this gradient.
  void backward(float gradient) {
    job_.forget_gradients();
    gradient_ = gradient;
    for (uint32_t i = 0; i < dense_; ++i) {
      gradients_[i] = filled(element_count(manifest_[i]), gradient);
      job_.on_gradient(i, gradients_[i]);
    }
    if (has_table()) job_.on_row_gradient(table(), sparse_gradient(table()));
  }

  /// For OptimizerKind::OnWorkers: averages the gradients, and subtracts them.
  void step_here() {
    job_.receive_gradients();
    job_.begin_local_step();
    job_.prepare_gradients(std::nullopt);
    for (size_t i = 0; i < dense_; ++i) {
      const std::span<float> weights = floats(values_[i]);
      std::ranges::transform(weights, floats(gradients_[i]), weights.begin(), std::minus<>());
    }
    job_.end_local_step(false);
  }

  /// Asks for the table's rows `kIds` to come with the next step.
  void prefetch() { job_.prefetch_rows({{table(), {kIds.begin(), kIds.end()}}}); }

  /// Every dense element, and then the table's rows `kIds`.
  std::vector<float> weights() {
    std::vector<float> all;
    for (size_t i = 0; i < dense_; ++i) {
      all.insert(all.end(), floats(values_[i]).begin(), floats(values_[i]).end());
    }
    if (!has_table()) return all;
    all.resize(all.size() + kIds.size() * kDim);
    job_.read_rows(table(), kIds, &all[all.size() - kIds.size() * kDim]);
    return all;
  }

 private:
  static constexpr std::array<int64_t, 4> kIds = {0, 1, 2, kRowCount - 1};

  static std::span<float> floats(const TensorView& view) {
    return {static_cast<float*>(view.data), view.elements};
  }
  static TensorView filled(uint64_t elements, float value) {
    TensorView view = make_host_tensor(DType::Float32, elements);
    std::fill_n(floats(view).begin(), elements, value);
    return view;
  }
  static std::vector<TensorView> zeros_for(const std::vector<TensorSpec>& manifest) {
    std::vector<TensorView> all;
    for (const TensorSpec& tensor : manifest) {
      if (tensor.kind != TensorKind::Table) all.push_back(filled(element_count(tensor), 0));
    }
    return all;
  }

  bool has_table() const { return manifest_.back().kind == TensorKind::Table; }
  uint32_t table() const { return manifest_.size() - 1; }

  std::vector<TensorView> values() override { return values_; }
  std::vector<TensorView> gradients() override { return gradients_; }
  ParameterGroups groups() override {
    ParameterGroups all{.settings = {settings_},
                        .of_tensor = std::vector<int32_t>(manifest_.size())};
    all.of_tensor[dense_] = -1;
    return all;
  }
  void set_group(size_t /*group*/, const Hyperparameters& given) override { settings_ = given; }
  TensorView create_gradient(uint32_t tensor) override {
    return gradients_[tensor] = filled(element_count(manifest_[tensor]), 0);
  }
  void scale_gradients(double factor) override {
    for (const TensorView& gradient : gradients_) {
      for (float& value : floats(gradient)) value *= static_cast<float>(factor);
    }
  }
  RowGradient sparse_gradient(uint32_t /*tensor*/) override {
    const TensorView ids = make_host_tensor(DType::Int64, kIds.size());
    std::copy(kIds.begin(), kIds.end(), static_cast<int64_t*>(ids.data));
    return {ids, filled(kIds.size() * kDim, gradient_)};
  }
  void write_rows(const RowBlock& rows) override {
    for (size_t i = 0; i < rows.size(); ++i) {
      std::copy_n(rows.row(i), kDim, &floats(values_[rows.tensor()])[rows.ids()[i] * kDim]);
    }
  }
  void mark_written(std::span<const uint32_t> /*tensors*/) override {}
  void begin_slot(uint64_t /*seed*/) override {}
  std::vector<StateTensor> optimizer_state() override {
    return {{{.name = "state", .shape = {kDim}, .kind = TensorKind::State}, filled(kDim, 1)}};
  }

  Hyperparameters settings_;
  size_t dense_;
  std::vector<TensorSpec> manifest_;
  std::vector<TensorView> values_ = zeros_for(manifest_);
  std::vector<TensorView> gradients_{manifest_.size()};
  float gradient_ = 0;
  WorkerCore job_;
};

}  // namespace shardstep
