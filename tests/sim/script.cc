#include "tests/sim/script.h"

#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "worker/core/model/job_checks.h"
#include "worker/core/worker_core.h"

namespace shardstep::sim {
namespace {

constexpr std::chrono::milliseconds kLongestCompute(5);

std::span<float> floats(const TensorView& view) {
  return {static_cast<float*>(view.data), view.elements};
}

/// Some parameters, a buffer that counts the steps, and perhaps a table.
class ToyModel final : public ModelAdapter {
 public:
  ToyModel(const Plan& plan, std::function<void(uint32_t)> listener)
      : on_written(std::move(listener)) {
    for (uint32_t i = 0; i <= plan.tensors; ++i) {
      const bool is_buffer = i == plan.tensors;
      const int64_t size = is_buffer ? 1 : Judge::kElements;
      manifest.push_back({.name = std::to_string(i),
                          .shape = {size},
                          .kind = is_buffer ? TensorKind::Buffer : TensorKind::Parameter});
      tensors.push_back(make_host_tensor(DType::Float32, size));
    }
    if (plan.has_table) manifest.push_back(describe_table("table", 1, "sgd", 0, 0));
    grads.resize(manifest.size());
  }

  std::vector<TensorView> values() override { return tensors; }
  std::vector<TensorView> gradients() override { return grads; }
  ParameterGroups groups() override {
    ParameterGroups all{.settings = {settings}, .of_tensor = std::vector<int32_t>(manifest.size())};
    all.of_tensor[tensors.size() - 1] = -1;
    return all;
  }
  void set_group(size_t, const Hyperparameters& given) override { settings = given; }
  void mark_written(std::span<const uint32_t> written) override {
    for (const uint32_t tensor : written) on_written(tensor);
  }
  void begin_slot(uint64_t) override {}
  std::vector<StateTensor> optimizer_state() override {
    const auto size = static_cast<int64_t>(state.elements);
    return {{{.name = "state", .shape = {size}, .kind = TensorKind::State}, state}};
  }
  void load_optimizer_state(std::span<const TensorSpec>, const FillState& fill) override {
    fill(0, state);
  }
  // The script gives no cause for these.
  TensorView create_gradient(uint32_t) override { throw Violation("a gradient was created"); }
  void scale_gradients(double) override { throw Violation("gradients were scaled"); }
  RowGradient sparse_gradient(uint32_t) override {
    throw Violation("a sparse gradient was asked for");
  }
  void write_rows(const RowBlock&) override { throw Violation("sparse rows were written"); }

  std::vector<TensorSpec> manifest;
  std::vector<TensorView> tensors;
  std::vector<TensorView> grads;
  Hyperparameters settings{.lr = 1};
  std::function<void(uint32_t)> on_written;
  /// Of an optimizer on the workers. It goes in several runs, and always equals the weights.
  TensorView state = make_host_tensor(DType::Float32, 3 * kBlockElements);
};

Options options_for(const Plan& plan, uint32_t rank) {
  std::string servers;
  for (uint32_t i = 1; i <= plan.servers; ++i) servers += fmt::format("server:{},", i);
  Options options{
      .servers = servers,
      .job = "job",
      .rank = rank,
      .world_size = plan.workers,
      .timeout = seconds(kTimeout),
      .chunk_bytes = limits::kMinChunkBytes,
      .resume = "allow",
      .checkpoint_every = plan.checkpoint_every,
      .checkpoint_keep = 1 + plan.seed % 2,
      .mode = plan.mode == Mode::Async ? "async" : "sync",
      .max_staleness = plan.max_staleness,
      .slots = plan.mode == Mode::Elastic ? std::optional<int>(plan.slots) : std::nullopt,
      .ema_decay = plan.has_ema ? std::optional(0.5) : std::nullopt,
      .replicas = plan.replicas};
  if (plan.mode != Mode::Local) return options;
  options.mode = "local";
  options.slots = plan.slots;
  options.wire = plan.wire;
  options.grace = 0.25;
  options.local_steps = plan.local_steps;
  options.fragments = plan.fragments;
  options.delay = plan.delay;
  options.outer_lr = 1;
  options.outer_momentum = 0;
  return options;
}

class Script {
 public:
  Script(const Plan& plan, uint32_t rank, Network& network, Judge& judge,
         const std::function<uint64_t()>& connections)
      : plan_(plan),
        network_(network),
        judge_(judge),
        connections_(connections),
        model_(plan, [this](uint32_t tensor) { on_global_weights(tensor); }),
        job_(options_for(plan, rank), model_.manifest,
             plan.steps_on_workers || plan.mode == Mode::Local ? OptimizerKind::OnWorkers
                                                               : OptimizerKind::SGD,
             model_, network) {
    if (job_.is_new()) job_.write_state(OptimizerState(model_.manifest.size()));
  }

  void run() {
    if (plan_.mode == Mode::Async) return push_freely();
    if (plan_.mode == Mode::Local) return step_locally();
    if (plan_.mode == Mode::Elastic || plan_.has_hooks) loop_over_slots();
    while (job_.step() < plan_.steps) compute(job_.step(), job_.rank());
    job_.close();
    check_weights(plan_.steps);
  }

 private:
  uint32_t table() const { return plan_.tensors + 1; }
  float& counter() { return floats(model_.tensors.back())[0]; }

  void loop_over_slots() {
    auto slots = job_.slots(plan_.steps, plan_.has_hooks ? hooks() : SlotHooks());
    if (plan_.loads_ahead) job_.set_load_time(seconds(kLongestCompute));
    for (const Slot& slot : slots) {
      judge_.require(!plan_.has_hooks || advances_ == slot.step,
                     "advance() has missed or repeated");
      job_.mean(static_cast<double>(slot.step + slot.slot));
      if (slot.slot == 0) check_ema(slot.step);
      compute(slot.step, slot.slot);
    }
    if (!plan_.has_hooks) return;
    const bool runs_hooks = plan_.mode == Mode::Elastic || job_.rank() == 0;
    judge_.require(advances_ == plan_.steps && (!runs_hooks || after_steps_ == plan_.steps),
                   "the last step has not been followed exactly once");
  }

  SlotHooks hooks() {
    constexpr int64_t kBatches = 5;
    constexpr int64_t kEvery = 3;
    for (int64_t* count : {&advances_, &after_steps_}) {
      job_.register_state(
          count == &advances_ ? "advances" : "after steps",
          [count] { return std::to_string(*count); },
          [count](const std::string& state) { *count = std::stoll(state); });
    }
    const auto after_step = [this](int64_t steps) {
      check_weights(steps);
      dawdle();
      judge_.require(++after_steps_ == steps, "after_step has missed a step, or repeated one");
      judge_.require(
          job_.means()["loss"] == static_cast<double>(steps - 1) + (plan_.slots - 1) / 2.0,
          "a mean has not counted each slot once");
      const bool is_validated = steps % kEvery == 0 || steps == plan_.steps;
      // Each batch gives its own power of two, so the sum tells which have counted.
      const double expected = static_cast<double>(steps * ((1 << kBatches) - 1)) / kBatches;
      judge_.require(job_.validation()["loss"] == (is_validated ? expected : 0),
                     "a validation has not counted each batch once");
    };
    const auto evaluate = [this](int64_t batch) {
      check_weights(job_.step());
      dawdle();
      job_.mean(static_cast<double>(job_.step() << batch));
    };
    return {.advance = [this](bool) { ++advances_; },
            .after_step = after_step,
            .validation = {.batches = kBatches, .evaluate = evaluate, .every = kEvery}};
  }

  void dawdle() { network_.sleep(Duration(network_.random() % Duration(kLongestCompute).count())); }

  /// Of the buffer that counts the steps.
  void check_ema(int64_t step) {
    if (!plan_.has_ema || step == 0) return;
    const uint64_t connection = connections_();
    std::vector<TensorView> averages(model_.tensors.size());
    job_.read_ema([&](uint32_t tensor, size_t) {
      return averages[tensor] = make_host_tensor(DType::Float32, model_.tensors[tensor].elements);
    });
    // A worker that has lost its slot may be sent a later step's.
    if (connection != connections_() || !averages.back()) return;
    const float average = floats(averages.back())[0];
    const float of_step = std::ceil(average);
    judge_.require(average == of_step - 1 + std::exp2(-of_step) && of_step >= step,
                   "the moving average has missed a step, or repeated one");
  }

  void check_weights(int64_t step) {
    judge_.on_step_seen(step);
    for (uint32_t i = 0; i < plan_.tensors; ++i)
      judge_.check_read(step, floats(model_.tensors[i]), "weights");
    if (plan_.steps_on_workers) judge_.check_read(step, floats(model_.state), "optimizer state");
    if (plan_.mode != Mode::Async && counter() != static_cast<float>(step)) {
      judge_.require(false, fmt::format("a worker has a wrong buffer at step {}", step));
    }
  }

  /// Takes a step with this gradient for every tensor, and `row_gradient` for each of `ids`.
  void backward_and_step(const std::function<void(std::span<float>)>& fill,
                         const std::vector<int64_t>& ids, float row_gradient) {
    job_.forget_gradients();
    for (uint32_t i = plan_.tensors; i-- > 0;) {
      model_.grads[i] = make_host_tensor(DType::Float32, Judge::kElements);
      fill(floats(model_.grads[i]));
      job_.on_gradient(i, model_.grads[i]);
      if (i < 2) dawdle();
    }
    if (plan_.has_table) {
      RowGradient rows{make_host_tensor(DType::Int64, ids.size()),
                       make_host_tensor(DType::Float32, ids.size())};
      std::copy(ids.begin(), ids.end(), static_cast<int64_t*>(rows.ids.data));
      std::fill_n(floats(rows.values).begin(), ids.size(), row_gradient);
      job_.on_row_gradient(table(), rows);
    }
    if (plan_.clips) job_.clip(1e30);
    plan_.steps_on_workers ? step_here() : void(job_.take_step(std::nullopt));
  }

  void step_here() {
    job_.send_gradients();
    job_.receive_gradients();
    job_.begin_local_step();
    job_.prepare_gradients(std::nullopt);
    for (uint32_t i = 0; i < plan_.tensors; ++i) {
      const std::span<float> weights = floats(model_.tensors[i]);
      std::ranges::transform(weights, floats(model_.grads[i]), weights.begin(), std::minus<>());
    }
    for (float& value : floats(model_.state)) value -= floats(model_.grads[0])[0];
    job_.end_local_step(false);
  }

  void compute(int64_t step, int slot) {
    check_weights(step);
    const std::vector<int64_t> ids = {INT64_MIN, -1, 0, 7};
    float increment = Judge::increment(step, slot, floats(model_.tensors[0])[0]);
    if (plan_.has_table) {
      std::vector<float> rows(ids.size());
      job_.read_rows(table(), ids, rows.data());
      // A slot whose lease is over may read a later step's rows, and must then count for nothing.
      for (const float row : rows) increment += row - floats(model_.tensors[0])[0];
    }
    ++counter();
    const float gradient = -increment * static_cast<float>(plan_.slots);
    backward_and_step([&](std::span<float> all) { std::fill(all.begin(), all.end(), gradient); },
                      ids, gradient);
  }

  /// Does all of a period's training at once. A merge of that with the next global weights is then
  /// those weights.
  void on_global_weights(uint32_t tensor) {
    if (plan_.mode != Mode::Local) return;
    const std::span<float> weights = floats(model_.tensors[tensor]);
    judge_.check_read(Judge::rounds_for(weights[0]).value_or(-1), weights, "global weights");
    for (float& weight : weights) weight = 2 * weight + 1;
  }

  void step_locally() {
    while (job_.step() < plan_.steps) {
      dawdle();
      job_.begin_local_step();
      job_.end_local_step(false);
      if (network_.random() % 16 == 0) job_.checkpoint();
    }
    job_.close();
    judge_.require(job_.step() >= plan_.steps, "a job has closed before its last step");
    for (uint32_t i = 0; i < plan_.tensors; ++i)
      judge_.require(floats(model_.tensors[i])[0] > 2, "a tensor was never synchronised");
  }

  void push_freely() {
    // This worker's, since it last joined.
    std::vector<size_t> applied;
    for (uint64_t connection = connections_(); job_.step() < plan_.steps;) {
      check_weights(0);
      const size_t push = judge_.next_push();
      model_.settings.eps = static_cast<double>(push);  // SGD ignores it, and the wire shows it.
      backward_and_step([&](std::span<float> all) { all[push] = -1; }, {static_cast<int64_t>(push)},
                        -1);
      if (!job_.skipped()) applied.push_back(push);
      if (std::exchange(connection, connections_()) != connections_()) applied.clear();
      if (network_.random() % 8 != 0) continue;
      job_.checkpoint();
      if (connection == connections_()) judge_.set_durable(applied);
    }
    for (const auto& [staleness, count] : job_.staleness()) {
      judge_.require(staleness <= plan_.max_staleness.value_or(INT32_MAX),
                     "the staleness bound was passed");
    }
    const std::set<size_t> durable = judge_.durable_pushes();
    job_.join();
    check_weights(0);
    for (uint32_t i = 0; i < plan_.tensors; ++i)
      judge_.check_has(durable, floats(model_.tensors[i]));
    if (plan_.has_table) {
      std::vector<int64_t> ids(128);
      std::iota(ids.begin(), ids.end(), 0);
      std::vector<float> rows(ids.size());
      job_.read_rows(table(), ids, rows.data());
      judge_.check_read(0, rows, "rows");
      judge_.check_has(durable, rows);
    }
    job_.close();
  }

  const Plan& plan_;
  Network& network_;
  Judge& judge_;
  const std::function<uint64_t()>& connections_;
  int64_t advances_ = 0;
  int64_t after_steps_ = 0;
  ToyModel model_;
  WorkerCore job_;
};

}  // namespace

void run_script(const Plan& plan, uint32_t rank, Network& network, Judge& judge,
                const std::function<uint64_t()>& connections) {
  Script(plan, rank, network, judge, connections).run();
}

}  // namespace shardstep::sim
