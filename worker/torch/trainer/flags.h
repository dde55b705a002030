#pragma once

#include <cstdint>
#include <string>

#include "shardstep/options.h"

namespace shardstep::trainer {

/// shardstep-worker's command line. main.cc has the help for each.
struct Flags {
  std::string model;
  std::string data;
  int64_t width = 128;
  int64_t layers = 2;
  int64_t heads = 4;
  int64_t context = 64;

  std::string device = "auto";
  bool autocast = false;

  int64_t epochs = 1;
  /// 0: as many as the epochs take.
  int64_t steps = 0;
  int64_t batch_size = 64;
  uint64_t seed = 0;

  std::string optimizer = "adamw";
  double lr = 1e-3;
  double weight_decay = 0;
  double momentum = 0;
  std::string schedule = "constant";
  int64_t warmup = 0;
  /// 0: do not clip.
  double clip = 0;

  /// 0: after each epoch.
  int64_t eval_every = 0;
  /// 0: every few seconds.
  int64_t log_every = 0;
  std::string metrics;
  std::string out;

  Options options;
};

/// Trains, evaluates and saves.
void train(const Flags& flags);

}  // namespace shardstep::trainer
