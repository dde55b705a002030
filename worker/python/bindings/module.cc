// shardstep._core: the worker core for Python. shardstep/_core.pyi has the types.

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "worker/core/device/device.h"
#include "worker/core/worker_core.h"
#include "worker/python/bindings/communicator.h"
#include "worker/python/bindings/python_model.h"
#include "worker/python/bindings/remote.h"

namespace shardstep {
namespace {

class PythonWorkerCore {
 public:
  PythonWorkerCore(const Options& options, std::string_view optimizer, nb::object model)
      : model_(std::move(model)) {
    const WithoutGil released;
    core_ = std::make_unique<WorkerCore>(options, model_.manifest(), optimizer_named(optimizer),
                                         model_);
  }

  WorkerCore& core() const { return *core_; }

  void before_gradient(uint32_t tensor, nb::handle parameter, nb::handle /*increment*/) const {
    const TensorView gradient = model_.view(parameter.attr("grad"), tensor);
    const WithoutGil released;
    core_->before_gradient(tensor, gradient);
  }

  void on_gradient(uint32_t tensor, nb::handle parameter) const {
    TensorView gradient = model_.view(parameter.attr("grad"), tensor);
    const WithoutGil released;
    core_->on_gradient(tensor, std::move(gradient));
  }

  std::vector<uint64_t> read_state(const nb::callable& create) const {
    const WithoutGil released;
    return core_->read_state([&](uint32_t tensor, size_t array) {
      const nb::gil_scoped_acquire gil;
      return model_.view(create(tensor, array), tensor);
    });
  }

  void read_ema(const nb::callable& create) const {
    const WithoutGil released;
    core_->read_ema([&](uint32_t tensor, size_t /*array*/) {
      const nb::gil_scoped_acquire gil;
      return model_.view(create(tensor), tensor);
    });
  }

  void write_state(std::vector<uint64_t> steps, const nb::list& arrays) const {
    OptimizerState state(model_.manifest().size());
    state.steps = std::move(steps);
    for (size_t i = 0; i < arrays.size(); ++i) state.arrays.at(i) = model_.views(arrays[i]);
    const WithoutGil released;
    core_->write_state(state);
  }

  void register_state(const std::string& name, nb::callable save, nb::callable load) {
    // The core's copies of the functions may go without the GIL, so they only borrow these.
    const nb::handle saver = callables_.emplace_back(std::move(save));
    const nb::handle loader = callables_.emplace_back(std::move(load));
    const WithoutGil released;
    core_->register_state(
        name,
        [saver] {
          const nb::gil_scoped_acquire gil;
          const auto state = nb::cast<nb::bytes>(saver());
          return std::string(state.c_str(), state.size());
        },
        [loader](const std::string& state) {
          const nb::gil_scoped_acquire gil;
          loader(nb::bytes(state.data(), state.size()));
        });
  }

  std::optional<std::pair<int64_t, int>> next_slot(int64_t total_steps, nb::handle advance) const {
    std::function<void(bool)> hook;
    if (!advance.is_none()) {
      hook = [advance](bool skipped) {
        const nb::gil_scoped_acquire gil;
        advance(skipped);
      };
    }
    const WithoutGil released;
    const auto slot = core_->next_slot(total_steps, hook);
    return slot ? std::optional(std::pair(slot->step, slot->slot)) : std::nullopt;
  }

  void read_rows(uint32_t table, nb::handle ids, nb::handle out) const {
    const TensorView wanted = model_.plain_view(ids);
    const TensorView rows = model_.plain_view(out);
    const WithoutGil released;
    core_->read_rows(table, ids_in(wanted), static_cast<float*>(rows.data));
  }

  void fetch_rows(const nb::dict& ids, bool ahead) const {
    WantedRows wanted;
    for (const auto [table, of_table] : ids) {
      const TensorView view = model_.plain_view(of_table);
      wanted[nb::cast<uint32_t>(table)].assign(ids_in(view).begin(), ids_in(view).end());
    }
    const WithoutGil released;
    ahead ? core_->prefetch_rows(std::move(wanted)) : core_->fetch_rows(std::move(wanted));
  }

  void on_row_gradient(uint32_t table, nb::handle ids, nb::handle values) const {
    RowGradient gradient{model_.plain_view(ids), model_.plain_view(values)};
    const WithoutGil released;
    core_->on_row_gradient(table, std::move(gradient));
  }

 private:
  static std::span<const int64_t> ids_in(const TensorView& view) {
    return {static_cast<const int64_t*>(view.data), view.elements};
  }

  PythonModel model_;
  std::vector<nb::callable> callables_;
  std::unique_ptr<WorkerCore> core_;
};

/// A WorkerCore's method as one of PythonWorkerCore.
template <typename Result, typename... Arguments>
auto forward(Result (WorkerCore::*method)(Arguments...)) {
  return [method](const PythonWorkerCore& self, Arguments... arguments) {
    const WithoutGil released;
    return (self.core().*method)(arguments...);
  };
}

/// The same for one that neither waits nor locks.
template <typename Result, typename... Arguments>
auto forward(Result (WorkerCore::*method)(Arguments...) const) {
  return [method](const PythonWorkerCore& self, Arguments... arguments) {
    return (self.core().*method)(arguments...);
  };
}

void translate_error(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      const nb::object type =
          nb::module_::import_("shardstep._errors").attr("type_for")(error.exit_code());
      PyErr_SetString(type.ptr(), error.what());
    } catch (nb::python_error& interruption) {
      // A signal's handler ran in that call. Ctrl-C reaches a worker and its server together.
      interruption.restore();
    }
  }
}

void define(nb::module_& module) {
  // An optimizer that is alive at exit is the user's business, and no leak of ours.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);

  module.attr("version") = SHARDSTEP_VERSION;
  module.def("rank", rank);
  module.def("world_size", world_size);
  module.def("choose_workers", choose_workers);
  module.def("has_local_steps",
             [](const Options& options) { return Settings(options).mode == Mode::Local; });
  module.def("state_array_names", [](std::string_view optimizer) {
    return state_array_names(optimizer_named(optimizer));
  });

  module.def("check_table", [](nb::handle table) { describe_python_table(table); });
  module.def("bad_ids", words_of(bad_ids));
  module.def("unbound_table", words_of(unbound_table));
  module.def("table_in_use", words_of(table_in_use));
  module.def("unsupported_embedding_option", words_of(unsupported_embedding_option));

  nb::class_<Options> options(module, "Options");
  options.def(nb::init());
  const auto field = [&](const char* name, auto member) {
    options.def_rw(name, member, nb::for_setter(nb::arg().none()));
  };
  field("name", &Options::name);
  field("servers", &Options::servers);
  field("job", &Options::job);
  field("rank", &Options::rank);
  field("world_size", &Options::world_size);
  field("timeout", &Options::timeout);
  field("chunk_bytes", &Options::chunk_bytes);
  field("broadcast_buffers", &Options::broadcast_buffers);
  field("local_frozen", &Options::local_frozen);
  field("step_on", &Options::step_on);
  field("resume", &Options::resume);
  field("checkpoint_every", &Options::checkpoint_every);
  field("checkpoint_seconds", &Options::checkpoint_seconds);
  field("checkpoint_keep", &Options::checkpoint_keep);
  field("mode", &Options::mode);
  field("max_staleness", &Options::max_staleness);
  field("scale_by_staleness", &Options::scale_by_staleness);
  field("slots", &Options::slots);
  field("seed", &Options::seed);
  field("token_file", &Options::token_file);
  field("key_file", &Options::key_file);
  field("shared_memory", &Options::shared_memory);
  field("connections", &Options::connections);
  field("wire", &Options::wire);
  field("host_sums", &Options::host_sums);
  field("ema_decay", &Options::ema_decay);
  field("worker_name", &Options::worker_name);
  field("grace", &Options::grace);
  field("local_steps", &Options::local_steps);
  field("outer_lr", &Options::outer_lr);
  field("outer_momentum", &Options::outer_momentum);
  field("replicas", &Options::replicas);
  field("fragments", &Options::fragments);
  field("delay", &Options::delay);

  nb::class_<LoopPlan>(module, "LoopPlan")
      .def(nb::init())
      .def_rw("length", &LoopPlan::length)
      .def_rw("counts_epochs", &LoopPlan::counts_epochs)
      .def_rw("batch_size", &LoopPlan::batch_size)
      .def_rw("examples", &LoopPlan::examples)
      .def_rw("shuffle", &LoopPlan::shuffle)
      .def_rw("stream", &LoopPlan::stream)
      .def_rw("validation_batches", &LoopPlan::validation_batches)
      .def_rw("validate_every", &LoopPlan::validate_every)
      .def_rw("has_after_step", &LoopPlan::has_after_step);
  nb::enum_<LoopTask>(module, "LoopTask")
      .value("GRADIENT", LoopTask::kGradient)
      .value("VALIDATION", LoopTask::kValidation)
      .value("AFTER_STEP", LoopTask::kAfterStep);

  nb::class_<PythonWorkerCore>(module, "WorkerCore")
      .def(nb::init<const Options&, std::string_view, nb::object>())
      .def_prop_ro("name", forward(&WorkerCore::name))
      .def_prop_ro("rank", forward(&WorkerCore::rank))
      .def_prop_ro("world_size", forward(&WorkerCore::world_size))
      .def_prop_ro("step_on", forward(&WorkerCore::step_on))
      .def_prop_ro("step", forward(&WorkerCore::step))
      .def_prop_ro("resumed", forward(&WorkerCore::resumed))
      .def_prop_ro("is_new", forward(&WorkerCore::is_new))
      .def_prop_ro("is_elastic", forward(&WorkerCore::is_elastic))
      .def_prop_ro("is_in_hook", forward(&WorkerCore::is_in_hook))
      .def_prop_ro("is_fixed", forward(&WorkerCore::is_fixed))
      .def_prop_ro("slot_count", forward(&WorkerCore::slot_count))
      .def_prop_ro("skipped", forward(&WorkerCore::skipped))
      .def_prop_ro("grad_norm", forward(&WorkerCore::grad_norm))
      .def("digest", forward(&WorkerCore::digest))
      .def("join", forward(&WorkerCore::join))
      .def("push_weights", forward(&WorkerCore::push_weights))
      .def("checkpoint", forward(&WorkerCore::checkpoint))
      .def("register_state", &PythonWorkerCore::register_state)
      .def("staleness", forward(&WorkerCore::staleness))
      .def("require_whole", forward(&WorkerCore::require_whole))
      .def("slot_seed", forward(&WorkerCore::slot_seed))
      .def("validation_seed", forward(&WorkerCore::validation_seed))
      .def("begin_loop", forward(&WorkerCore::begin_loop))
      .def("task", forward(&WorkerCore::task))
      .def("opens_step",
           [](const PythonWorkerCore& self, int64_t step, int slot) {
             return self.core().opens_step({step, slot});
           })
      .def("end_epoch_with", forward(&WorkerCore::end_epoch_with))
      .def("lease_pattern", forward(&WorkerCore::lease_pattern))
      .def("weights_serial", forward(&WorkerCore::weights_serial))
      .def("set_load_time", forward(&WorkerCore::set_load_time), nb::arg().none())
      .def("add_to_mean", forward(&WorkerCore::add_to_mean))
      .def("means", forward(&WorkerCore::means))
      .def("validation", forward(&WorkerCore::validation))
      .def("epoch", forward(&WorkerCore::epoch))
      .def("epoch_ended", forward(&WorkerCore::epoch_ended))
      .def("next_slot", &PythonWorkerCore::next_slot, nb::arg(), nb::arg().none())
      .def("begin_slot", forward(&WorkerCore::begin_slot))
      .def("leave_slots", forward(&WorkerCore::leave_slots))
      .def("batch_indices",
           [](const PythonWorkerCore& self, int64_t examples, int64_t batch_size, bool shuffle,
              int64_t step, int slot) {
             const WithoutGil released;
             return self.core().batch_indices(examples, batch_size, shuffle, {step, slot});
           })
      .def("read_rows", &PythonWorkerCore::read_rows)
      .def("fetch_rows", &PythonWorkerCore::fetch_rows)
      .def("on_row_gradient", &PythonWorkerCore::on_row_gradient)
      .def("on_sparse_gradient", forward(&WorkerCore::on_sparse_gradient))
      .def("forget_row_gradients", forward(&WorkerCore::forget_row_gradients))
      .def("before_gradient", &PythonWorkerCore::before_gradient, nb::arg(), nb::arg(),
           nb::arg().none())
      .def("on_gradient", &PythonWorkerCore::on_gradient)
      .def("hold_gradients", forward(&WorkerCore::hold_gradients))
      .def("forget_gradients", forward(&WorkerCore::forget_gradients))
      .def("has_run_backward", forward(&WorkerCore::has_run_backward))
      .def("on_group_added", forward(&WorkerCore::on_group_added))
      .def("disown_resumption", forward(&WorkerCore::disown_resumption))
      .def("clip", forward(&WorkerCore::clip))
      .def("unscale", forward(&WorkerCore::unscale))
      .def("take_step", forward(&WorkerCore::take_step), nb::arg("samples").none())
      .def("allow_overlap", forward(&WorkerCore::allow_overlap))
      .def("need", forward(&WorkerCore::need))
      .def("finish_step", forward(&WorkerCore::finish_step))
      .def("average_gradients", forward(&WorkerCore::average_gradients), nb::arg("samples").none())
      .def("send_gradients", forward(&WorkerCore::send_gradients))
      .def("receive_gradients", forward(&WorkerCore::receive_gradients))
      .def("begin_local_step", forward(&WorkerCore::begin_local_step))
      .def("prepare_gradients", forward(&WorkerCore::prepare_gradients), nb::arg("samples").none())
      .def("end_local_step", forward(&WorkerCore::end_local_step))
      .def("set_island_size", forward(&WorkerCore::set_island_size))
      .def("read_state", &PythonWorkerCore::read_state)
      .def("read_ema", &PythonWorkerCore::read_ema)
      .def("write_state", &PythonWorkerCore::write_state)
      .def("close", forward(&WorkerCore::close))
      .def("drop", forward(&WorkerCore::drop))
      .def("abandon", forward(&WorkerCore::abandon));
  module.def("why_no_cuda", &why_no_cuda);
  define_communicator(module);
  define_remote(module);
}

}  // namespace
}  // namespace shardstep

NB_MODULE(_core, module) { shardstep::define(module); }
