// An MLP and a CNN, on a folder of IDX files.

#include <torch/nn.h>

#include "worker/torch/trainer/idx.h"
#include "worker/torch/trainer/task.h"

namespace shardstep::trainer {
namespace {

namespace nn = torch::nn;

/// As [count, channels, height, width] bytes.
Examples to_examples(LabelledImages& set) {
  const auto to_tensor = [](IdxFile& file) {
    return torch::from_blob(file.values.data(), file.shape, torch::kUInt8).clone();
  };
  const at::Tensor images = to_tensor(set.images);
  return {images.dim() == 3 ? images.unsqueeze(1) : images.permute({0, 3, 1, 2}),
          to_tensor(set.labels)};
}

void add_mlp(nn::Sequential& layers, const Flags& flags, at::IntArrayRef image, int64_t classes) {
  int64_t features = c10::multiply_integers(image);
  layers->push_back(nn::Flatten());
  for (int64_t layer = 0; layer < flags.layers; ++layer) {
    layers->push_back(nn::Linear(std::exchange(features, flags.width), flags.width));
    layers->push_back(nn::ReLU());
  }
  layers->push_back(nn::Linear(features, classes));
}

void add_cnn(nn::Sequential& layers, const Flags& flags, at::IntArrayRef image, int64_t classes) {
  int64_t channels = image[0];
  for (const int64_t next : {16, 32}) {
    layers->push_back(nn::Conv2d(
        nn::Conv2dOptions(std::exchange(channels, next), next, 3).padding(1).bias(false)));
    layers->push_back(nn::BatchNorm2d(next));
    layers->push_back(nn::ReLU());
    layers->push_back(nn::MaxPool2d(nn::MaxPool2dOptions(2).ceil_mode(true)));
  }
  layers->push_back(nn::Flatten());
  layers->push_back(
      nn::Linear(channels * ((image[1] + 3) / 4) * ((image[2] + 3) / 4), flags.width));
  layers->push_back(nn::ReLU());
  layers->push_back(nn::Linear(flags.width, classes));
}

}  // namespace

Task image_task(const Flags& flags) {
  ImageFolder folder = read_image_folder(flags.data);
  Task task{.train = to_examples(folder.train)};
  if (folder.test) task.test = to_examples(*folder.test);

  nn::Sequential layers;
  const auto add_layers = flags.model == "mlp" ? add_mlp : add_cnn;
  add_layers(layers, flags, task.train.inputs.sizes().slice(1),
             task.train.targets.max().item<int64_t>() + 1);
  task.set_model(layers.ptr());
  task.forward = [forward = task.forward](const at::Tensor& bytes) {
    // Pooling is several times faster on the CPU with the channels last.
    return forward(bytes.to(torch::kFloat, false, true, at::MemoryFormat::ChannelsLast).div_(255));
  };
  return task;
}

}  // namespace shardstep::trainer
