// An elastic job in C++: kill any worker or server, or change their number, and the digest is the
// same. Without --slots it is a fixed job, which resumes at its place in the data.
//
//     build/bin/shardstep run --workers 2 --slots 4 --max-restarts 9 -- build/bin/example-elastic

#include <cstdint>
#include <iostream>
#include <vector>

#include <shardstep/distributed_optimizer.h>
#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

/// Points of a square, and whether each is inside a circle.
struct Points {
  explicit Points(int64_t count)
      : places(torch::rand({count, 2}) * 2 - 1),
        labels((places.norm(2, 1) < 0.8).to(torch::kLong)) {}

  std::optional<size_t> size() const { return labels.numel(); }
  torch::data::Example<> get_batch(const std::vector<size_t>& indices) const {
    const torch::Tensor rows = torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
    return {places.index_select(0, rows), labels.index_select(0, rows)};
  }

  torch::Tensor places;
  torch::Tensor labels;
};

nn::Sequential make_model() {
  nn::Sequential model(nn::Linear(2, 64), nn::ReLU(), nn::Linear(64, 64), nn::ReLU(),
                       nn::Linear(64, 2));
  return model;
}

double accuracy(nn::Sequential& model, const torch::Tensor& places, const torch::Tensor& labels) {
  const torch::NoGradGuard no_grad;
  return model->forward(places).argmax(1).eq(labels).to(torch::kDouble).mean().item<double>();
}

}  // namespace

int main() try {
  // Equal bits need the same threads and seed on every worker: any may start the job.
  torch::set_num_threads(1);
  torch::manual_seed(0);
  const Points training(4096);
  const Points held_out(1000);
  nn::Sequential model = make_model();
  shardstep::DistributedOptimizer optimizer(*model, torch::optim::AdamW(model->parameters(), 0.01),
                                            {.ema_decay = 0.95});
  shardstep::Job& job = optimizer.job();

  const std::vector<torch::Tensor> places = held_out.places.split(128);
  const std::vector<torch::Tensor> labels = held_out.labels.split(128);
  shardstep::SlotHooks hooks;
  hooks.validation.batches = static_cast<int64_t>(places.size());
  hooks.validation.evaluate = [&](int64_t i) {
    job.mean(accuracy(model, places[i], labels[i]), static_cast<double>(labels[i].numel()),
             "accuracy");
  };
  hooks.after_step = [&](int64_t /*steps*/) {
    if (!job.epoch_ended()) return;
    std::cout << "epoch " << job.epoch() << ": loss " << job.means().at("loss") << ", accuracy "
              << job.validation().at("accuracy") << '\n'
              << std::flush;
  };

  for (const auto& batch : job.loader(training, 32, shardstep::Epochs{4}, hooks)) {
    optimizer.zero_grad();
    const torch::Tensor loss =
        nn::functional::cross_entropy(model->forward(batch.data), batch.target);
    job.mean(loss.item<double>());
    loss.backward();
    optimizer.step();
  }

  nn::Sequential averaged = make_model();
  for (const auto& [name, value] : optimizer.ema_state_dict())
    averaged->named_parameters()[name].set_data(value);
  optimizer.close();
  std::cout << "accuracy of the average: " << accuracy(averaged, held_out.places, held_out.labels)
            << "\nweight digest: " << job.digest() << '\n';
  return 0;
} catch (const shardstep::Error& error) {
  std::cerr << error.what() << '\n';
  return error.exit_code();
}
