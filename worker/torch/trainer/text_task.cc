// A small GPT over the bytes of any file, so that no encoding or vocabulary can be wrong.

#include <fmt/format.h>
#include <torch/nn.h>

#include "common/base/text.h"
#include "storage/files/files.h"
#include "worker/torch/trainer/task.h"

namespace shardstep::trainer {
namespace {

namespace nn = torch::nn;

constexpr int64_t kVocabulary = 256;

class Block : public nn::Module {
 public:
  Block(int64_t width, int64_t heads)
      : heads_(heads),
        attention_norm_(register_module("attention_norm", nn::LayerNorm(std::vector{width}))),
        query_key_value_(register_module("query_key_value", nn::Linear(width, 3 * width))),
        projection_(register_module("projection", nn::Linear(width, width))),
        mlp_(register_module(
            "mlp", nn::Sequential(nn::LayerNorm(std::vector{width}), nn::Linear(width, 4 * width),
                                  nn::GELU(), nn::Linear(4 * width, width)))) {}

  at::Tensor forward(const at::Tensor& input) {
    // [3, batch, head, position, feature]
    const at::Tensor parts = query_key_value_(attention_norm_(input))
                                 .unflatten(-1, {3, heads_, -1})
                                 .permute({2, 0, 3, 1, 4});
    const at::Tensor attended =
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0.0, /*is_causal=*/true);
    const at::Tensor mixed = input + projection_(attended.transpose(1, 2).flatten(2));
    return mixed + mlp_->forward(mixed);
  }

 private:
  int64_t heads_;
  nn::LayerNorm attention_norm_;
  nn::Linear query_key_value_;
  nn::Linear projection_;
  nn::Sequential mlp_;
};

class Gpt : public nn::Module {
 public:
  explicit Gpt(const Flags& flags)
      : tokens_(register_parameter("tokens", torch::randn({kVocabulary, flags.width}) * 0.02)),
        positions_(
            register_parameter("positions", torch::randn({flags.context, flags.width}) * 0.02)),
        blocks_(register_module("blocks", nn::Sequential())),
        norm_(register_module("norm", nn::LayerNorm(std::vector{flags.width}))) {
    for (int64_t i = 0; i < flags.layers; ++i) blocks_->push_back(Block(flags.width, flags.heads));
  }

  at::Tensor forward(const at::Tensor& bytes) {
    const at::Tensor embedded = at::embedding(tokens_, bytes.to(torch::kLong)) + positions_;
    return at::linear(norm_(blocks_->forward(embedded)), tokens_);  // The tied embedding.
  }

 private:
  at::Tensor tokens_;
  at::Tensor positions_;
  nn::Sequential blocks_;
  nn::LayerNorm norm_;
};

}  // namespace

Task text_task(const Flags& flags) {
  constexpr int64_t kHeldOutOneIn = 10;
  constexpr int64_t kMostHeldOut = 2048;
  if (flags.width % flags.heads != 0) {
    throw UsageError(
        fmt::format("--width {} is not a multiple of --heads {}.", flags.width, flags.heads));
  }
  const Bytes file = map_file(flags.data);
  const auto size = static_cast<int64_t>(file.size());
  if (size <= kHeldOutOneIn * flags.context) {
    throw DataError(fmt::format("{} has {} bytes, and --context {} needs more than {}.",
                                quote(flags.data), size, flags.context,
                                kHeldOutOneIn * flags.context));
  }
  const at::Tensor text = torch::from_blob(
      file.data(), {size}, [file](void*) {}, torch::kUInt8);
  const at::Tensor windows = text.unfold(0, flags.context + 1, flags.context);
  const auto examples = [&](int64_t begin, int64_t end) {
    const at::Tensor part = windows.slice(0, begin, end);
    return Examples{part.slice(1, 0, -1), part.slice(1, 1)};
  };
  const int64_t count = windows.size(0);
  const int64_t split = count - std::min(count / kHeldOutOneIn, kMostHeldOut);
  Task task{.train = examples(0, split), .test = examples(split, count)};
  task.set_model(std::make_shared<Gpt>(flags));
  return task;
}

}  // namespace shardstep::trainer
