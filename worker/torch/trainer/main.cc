// shardstep-worker: a trainer for people who would rather not write one.

#include <CLI/CLI.hpp>

#include "common/os/program.h"
#include "worker/torch/trainer/flags.h"

int main(int argc, char** argv) {
  shardstep::trainer::Flags flags;
  CLI::App app("Trains a ready-made or TorchScript model as one worker of a Shardstep job.",
               "shardstep-worker");
  const CLI::Range positive(int64_t{1}, int64_t{1} << 40U, "1 or more");
  const CLI::Range size(int64_t{1}, int64_t{1} << 20U);
  const CLI::Range not_negative(0.0, 1e12, "0 or more");

  app.option_defaults()->group("Model");
  app.add_option("--model", flags.model, "mlp, cnn, gpt, or a TorchScript file")->required();
  app.add_option("--data", flags.data,
                 "mlp and cnn: a folder of IDX files. gpt: a text file. TorchScript: a safetensors "
                 "file with \"inputs\" and \"targets\"")
      ->required();
  app.option_defaults()->always_capture_default();
  app.add_option("--width", flags.width, "Hidden units")->check(size);
  app.add_option("--layers", flags.layers, "Hidden layers of mlp, blocks of gpt")->check(size);
  app.add_option("--heads", flags.heads, "Attention heads of gpt")->check(size);
  app.add_option("--context", flags.context, "Bytes of text that gpt sees")->check(size);

  app.option_defaults()->group("Training");
  app.add_option("--device", flags.device, "auto, cpu, cuda or cuda:N. LOCAL_RANK picks the GPU");
  app.add_flag("--autocast", flags.autocast, "Run forward in bfloat16, over float32 weights");
  auto* epochs = app.add_option("--epochs", flags.epochs, "Passes over the data")->check(size);
  app.add_option("--steps", flags.steps, "Steps, in place of --epochs")
      ->check(positive)
      ->excludes(epochs);
  app.add_option("--batch-size", flags.batch_size, "Examples per worker and step")->check(size);
  app.add_option("--seed", flags.seed, "For the initial weights, data order and dropout");
  app.add_option("--optimizer", flags.optimizer)
      ->transform(CLI::IsMember({"sgd", "adam", "adamw", "adagrad", "rmsprop"}, CLI::ignore_case));
  app.add_option("--lr", flags.lr, "Learning rate")->check(not_negative);
  app.add_option("--weight-decay", flags.weight_decay)->check(not_negative);
  app.add_option("--momentum", flags.momentum, "For sgd and rmsprop")->check(not_negative);
  app.add_option("--schedule", flags.schedule, "The rate after the warm-up")
      ->check(CLI::IsMember({"constant", "cosine"}));
  app.add_option("--warmup", flags.warmup, "Steps over which the rate rises")->check(not_negative);
  app.add_option("--clip", flags.clip, "Largest gradient norm; 0 is no limit")->check(not_negative);

  app.option_defaults()->group("Output")->always_capture_default(false);
  app.add_option("--eval-every", flags.eval_every, "Steps between evaluations (default: an epoch)")
      ->check(positive);
  app.add_option("--log-every", flags.log_every, "Steps between progress lines (default: 5 s)")
      ->check(positive);
  app.add_option("--metrics", flags.metrics, "A file that rank 0 appends JSON lines to");
  app.add_option("--out", flags.out, "A safetensors file for the final weights");

  app.option_defaults()->group("Job (shardstep run sets these through the environment)");
  shardstep::Options& options = flags.options;
  app.add_option("--servers", options.servers, "host:port,host:port [SHARDSTEP_SERVERS]");
  app.add_option("--job", options.job, "The job's name [SHARDSTEP_JOB]");
  app.add_option("--rank", options.rank, "[RANK]");
  app.add_option("--world-size", options.world_size, "[WORLD_SIZE]");
  app.add_option("--timeout", options.timeout, "Seconds [SHARDSTEP_TIMEOUT]");
  app.add_option("--mode", options.mode, "sync, async for Hogwild, or local [SHARDSTEP_MODE]");
  app.add_option("--max-staleness", options.max_staleness, "For async [SHARDSTEP_MAX_STALENESS]");
  app.add_flag("--scale-by-staleness", options.scale_by_staleness,
               "For async: lower stale updates' rate");
  app.add_option("--slots", options.slots, "Batches per step of an elastic job [SHARDSTEP_SLOTS]");
  app.add_option("--resume", options.resume, "allow, never or must [SHARDSTEP_RESUME]");
  app.add_option("--checkpoint-every", options.checkpoint_every,
                 "Steps [SHARDSTEP_CHECKPOINT_EVERY]");
  app.add_option("--checkpoint-seconds", options.checkpoint_seconds,
                 "[SHARDSTEP_CHECKPOINT_SECONDS]");
  app.add_option("--checkpoint-keep", options.checkpoint_keep, "[SHARDSTEP_CHECKPOINT_KEEP]");

  return shardstep::run_program(app, argc, argv, [&] {
    options.seed = flags.seed;
    shardstep::trainer::train(flags);
    return 0;
  });
}
