#include <cmath>

#include "storage/checkpoint/spread.h"
#include "tests/fuzz/recorder.h"
#include "tests/limits/toy_worker.h"

namespace shardstep::fuzz {
namespace {

constexpr int64_t kChunkElements = limits::kMinChunkBytes / sizeof(float);

/// It has a chunk on each server: one of a whole tensor, and one that is packed.
Toy toy_for(int rank, int workers) {
  return {.options = {.servers = "server:1,server:2",
                      .job = "job",
                      .rank = rank,
                      .world_size = workers,
                      .timeout = 2,
                      .chunk_bytes = limits::kMinChunkBytes,
                      .resume = "allow",
                      .checkpoint_every = 0,
                      .checkpoint_keep = 2,
                      .mode = "sync"},
          .sizes = {kChunkElements / 4, 5, 3},
          .settings = {.lr = 0.5, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-3, .alpha = 0.9}};
}

void add_state(ToyWorker& worker, size_t bytes) {
  worker.job().register_state(
      "state", [bytes] { return std::string(bytes, 's'); }, [](const std::string&) {});
}

void read_state(ToyWorker& worker, const Toy& toy) {
  worker.job().read_state([&](uint32_t tensor, size_t) {
    return make_host_tensor(DType::Float32, element_count(ToyWorker::manifest_of(toy)[tensor]));
  });
}

void train(ToyWorker& worker, float gradient = 1) {
  worker.weights();
  worker.backward(gradient);
  worker.job().take_step(std::nullopt);
}

void restart_servers(Rig& rig) {
  for (uint32_t server = 0; server < Rig::kServers; ++server) rig.restart(server);
}

void record_fixed(Recorder& recorder) {
  recorder.run(2, [&](int rank) {
    Toy toy = toy_for(rank, 2);
    toy.optimizer = OptimizerKind::Adam;
    ToyWorker worker(toy, recorder);
    add_state(worker, 270'000);  // Too large to go with every step.
    worker.backward(1);
    worker.job().average_gradients(3);
    worker.job().clip(0.5);
    worker.job().take_step(3);
    worker.backward(rank == 0 ? INFINITY : 1);
    worker.job().unscale(2);
    worker.job().take_step(std::nullopt);
    if (rank == 0) read_state(worker, toy);
    if (rank == 1) train(worker);
    worker.job().close();
  });
}

void record_fixed_rows(Recorder& recorder) {
  for (int run = 0; run < 2; ++run) {
    recorder.run(1, [&](int rank) {
      Toy toy = toy_for(rank, 1);
      toy.optimizer = OptimizerKind::Adagrad;
      toy.sparse = OptimizerKind::Adagrad;
      toy.table = OptimizerKind::RowwiseAdagrad;
      ToyWorker worker(toy, recorder);
      if (run == 0) {
        worker.prefetch();
        worker.backward(1);
        worker.job().clip(0.5);
        worker.job().take_step(std::nullopt);
      } else {
        read_state(worker, toy);
        worker.job().write_state(OptimizerState(ToyWorker::manifest_of(toy).size()));
        train(worker);
      }
      worker.job().close();
    });
    if (run == 0) recorder.happen(restart_servers);
  }
}

void record_on_workers(Recorder& recorder) {
  for (int run = 0; run < 2; ++run) {
    recorder.run(2, [&](int rank) {
      Toy toy = toy_for(rank, 2);
      toy.optimizer = OptimizerKind::OnWorkers;
      ToyWorker worker(toy, recorder);
      for (int step = 0; step <= rank; ++step) {
        worker.backward(1);
        worker.step_here();
        if (run == 1) worker.job().checkpoint();
      }
      worker.job().close();
    });
    if (run == 0) recorder.happen(restart_servers);
  }
}

void record_elastic(Recorder& recorder) {
  recorder.run(2, [&](int rank) {
    Toy toy = toy_for(rank, 2);
    toy.options.slots = 2;
    toy.table = OptimizerKind::SparseAdam;
    ToyWorker worker(toy, recorder);
    add_state(worker, 3);
    bool was_cut = rank == 0;
    for (const Slot& slot : worker.job().slots(3)) {
      if (slot.step > 0 && !std::exchange(was_cut, true)) recorder.cut();
      train(worker);
    }
    worker.job().close();
  });
}

void record_tasks(Recorder& recorder) {
  recorder.run(2, [&](int rank) {
    Toy toy = toy_for(rank, 2);
    toy.options.slots = 2;
    toy.options.ema_decay = 0.5;
    toy.options.worker_name = std::to_string(rank);
    ToyWorker worker(toy, recorder);
    WorkerCore& job = worker.job();
    const auto evaluate = [&](int64_t) {
      job.mean(1, 2, "accuracy");
      job.read_ema([&](uint32_t tensor, size_t) {
        return make_host_tensor(DType::Float32, element_count(ToyWorker::manifest_of(toy)[tensor]));
      });
    };
    auto slots = job.slots(2, {.after_step = [](int64_t) {}, .validation = {3, evaluate}});
    job.set_load_time(0.001);
    for (const Slot& slot : slots) {
      job.mean(slot.slot);
      train(worker);
    }
    job.close();
  });
  const End command{0, 900};
  const std::string folder = JobFolder(Rig::kDataDir, "job").path().filename();
  recorder.send({command, Message({}, msg::StopJob{.name = "job"})});
  recorder.send({command, Message({}, msg::ListFiles{.folder = folder})});
  recorder.send({command, Message({}, msg::ReadFile{.folder = folder,
                                                    .name = "00000001-step-0.shard-0-of-2.sst",
                                                    .size = 64})});
  recorder.happen([command](Rig& rig) { rig.hang_up(command); });
}

void record_async(Recorder& recorder) {
  recorder.run(2, [&](int rank) {
    Toy toy = toy_for(rank, 2);
    toy.options.mode = "async";
    toy.options.scale_by_staleness = true;
    toy.optimizer = OptimizerKind::SGD;
    toy.sparse = OptimizerKind::SGD;
    toy.table = OptimizerKind::Adagrad;
    ToyWorker worker(toy, recorder);
    train(worker);
    if (rank == 0) read_state(worker, toy);
    if (rank == 1) recorder.cut();
    train(worker);
    worker.job().join();
    worker.job().close();
  });
}

void record_quantized(Recorder& recorder) {
  for (const OptimizerKind optimizer : {OptimizerKind::Adam, OptimizerKind::OnWorkers}) {
    recorder.run(2, [&](int rank) {
      Toy toy = toy_for(rank, 2);
      toy.options.job = EnumNameOptimizerKind(optimizer);
      toy.options.wire = "int8";
      toy.optimizer = optimizer;
      ToyWorker worker(toy, recorder);
      for (int step = 0; step < 2; ++step) {
        worker.backward(1);
        optimizer == OptimizerKind::Adam ? void(worker.job().take_step(std::nullopt))
                                         : worker.step_here();
      }
      worker.job().close();
    });
  }
}

void record_local(Recorder& recorder) {
  recorder.run(2, [&](int rank) {
    Toy toy = toy_for(rank, 2);
    toy.options.mode = "local";
    toy.options.wire = "int4";
    toy.options.local_steps = 2;
    toy.options.fragments = 2;
    toy.options.delay = 1;
    toy.optimizer = OptimizerKind::OnWorkers;
    ToyWorker worker(toy, recorder);
    for (int step = 0; step < 3 + rank; ++step) {
      if (rank == 1 && step == 2) recorder.cut();
      worker.backward(1);
      worker.step_here();
    }
    worker.job().close();
  });
}

/// On one server, which is told to stop and is started again.
void record_bounded(Recorder& recorder) {
  for (int run = 0; run < 2; ++run) {
    recorder.run(2 - run, [&](int rank) {
      Toy toy = toy_for(rank, 2);
      toy.options.servers = "server:1";
      toy.options.mode = "async";
      toy.options.max_staleness = 1;
      toy.optimizer = OptimizerKind::RMSprop;
      toy.settings.momentum = 0.9;
      ToyWorker worker(toy, recorder);
      train(worker);
      if (rank == 1) worker.job().checkpoint();
      worker.job().join();
      worker.job().close();
    });
    if (run > 0) break;
    recorder.happen([](Rig& rig) { rig.shut_down(0); });
    recorder.happen(restart_servers);
  }
}

/// An import does not place values as the job does, so they move between the shards.
void record_imported(Recorder& recorder) {
  Toy toy = toy_for(0, 1);
  toy.sizes = {2 * kChunkElements, 3};
  recorder.happen([tensors = ToyWorker::manifest_of(toy)](Rig& rig) {
    PartHeader header{.name = {.serial = 1}, .spec = {.name = "job", .tensors = tensors}};
    header.imported = true;
    for (TensorSpec& tensor : header.spec.tensors) {
      tensor.kind = TensorKind::Buffer;
      tensor.dtype = DType::Float16;
    }
    const std::array folders = {JobFolder(Rig::kDataDir, "job", rig.disk(0).env()),
                                JobFolder(Rig::kDataDir, "job", rig.disk(1).env())};
    const auto zeros = [&](const auto& on_run, const auto& /*on_rows*/) {
      for (uint32_t i = 0; i < tensors.size(); ++i) {
        const std::string bytes(2 * element_count(tensors[i]), '\0');
        on_run({i, kWeights, 0, Bytes::copy_of(bytes.data(), bytes.size())});
      }
    };
    const CheckpointName name = spread(header, zeros, folders).name;
    for (const JobFolder& folder : folders) folder.mark(name);
  });
  recorder.run(1, [&](int /*rank*/) {
    ToyWorker worker(toy, recorder);
    train(worker);
    worker.job().close();
  });
}

/// The second run is elected from the folders, and the third from copies that were left in memory.
void record_replicated(Recorder& recorder) {
  for (int run = 0; run < 2; ++run) {
    recorder.run(1, [&](int rank) {
      Toy toy = toy_for(rank, 1);
      toy.options.slots = 1;
      toy.options.replicas = 2;
      toy.table = OptimizerKind::Adagrad;
      ToyWorker worker(toy, recorder);
      bool has_lost_server = run == 0;
      for (const Slot& slot : worker.job().slots(1 + 2 * run)) {
        if (slot.step == 2 && !std::exchange(has_lost_server, true)) {
          recorder.happen([](Rig& rig) { rig.restart(1); });
          recorder.cut();
        }
        train(worker);
      }
      worker.job().close();
    });
  }
}

/// What `shardstep jobs move` says to a server, here of a job that stays where it is.
void record_move(Recorder& recorder) {
  recorder.run(1, [&](int rank) {
    ToyWorker worker(toy_for(rank, 1), recorder);
    train(worker);
    worker.job().close();
  });
  const End command{0, 900};
  constexpr uint64_t kHold = 7;
  recorder.send({command, Message({}, msg::Hold{.job = "job", .id = kHold})});
  msg::WritePart part;
  part.name = boxed(wire::CheckpointRefT{.serial = 2, .step = 1, .shards = 1});
  part.job = "job";
  part.hold = kHold;
  recorder.send({command, Message({}, part, Bytes::copy_of("part", 4))});
  msg::Amend amend;
  amend.job = "job";
  amend.hold = kHold;
  amend.marks = {{.serial = 2, .step = 1, .shards = 2}};
  amend.record = boxed(JobRecord{
      .job = "job", .term = 1, .newest = 2, .servers = {"server:1", "server:2"}, .generation = 1});
  amend.prunes = true;
  recorder.send({command, Message({}, amend)});
  recorder.send(
      {command,
       Message({}, msg::Hold{.job = "job", .id = kHold, .action = wire::HoldAction::Release})});
}

/// A server reads no call message, so these need no real host or caller.
void record_remote(Recorder& recorder) {
  const End host{0, 900};
  const End caller{0, 901};
  constexpr uint64_t kPair = 2;
  const Bytes piece = Bytes::copy_of(std::string(32, 'p').data(), 32);
  recorder.send(
      {caller,
       Message({}, msg::Seek{.job = "job", .name = "t0", .timeout_ms = 2000, .process = "p"})});
  recorder.send({host, Message({}, msg::Offer{.job = "job", .name = "t0", .timeout_ms = 2000})});
  for (const End from : {caller, host, caller})
    recorder.send({from, Message({}, msg::Relay{.pair = kPair}, piece)});
  recorder.send({caller, Message({}, msg::Unpaired{.pair = kPair})});
  for (const End end : {caller, host}) recorder.happen([end](Rig& rig) { rig.hang_up(end); });
}

}  // namespace

const std::vector<Conversation>& conversations() {
  static const auto all = [] {
    std::vector<Conversation> made;
    for (const auto record :
         {record_fixed, record_fixed_rows, record_elastic, record_async, record_bounded,
          record_imported, record_remote, record_on_workers, record_tasks, record_quantized,
          record_local, record_replicated, record_move}) {
      Recorder recorder;
      record(recorder);
      made.push_back(recorder.take());
    }
    return made;
  }();
  return all;
}

}  // namespace shardstep::fuzz
