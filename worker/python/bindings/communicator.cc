#include "worker/python/bindings/communicator.h"

#include <unistd.h>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "worker/core/collective/communicator.h"
#include "worker/python/bindings/python_model.h"

namespace shardstep {
namespace {

/// For a contiguous torch.Tensor of any dtype, or None.
TensorView memory_of(nb::handle tensor, uintptr_t stream) {
  if (tensor.is_none()) return {};
  return {.owner = share(nb::borrow(tensor)),
          .data = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
          .device = nb::cast<int>(tensor.attr("get_device")()),
          .stream = reinterpret_cast<void*>(stream)};  // NOLINT(performance-no-int-to-ptr)
}

class PythonCommunicator {
 public:
  explicit PythonCommunicator(const Options& options) {
    const WithoutGil released;
    core_ = std::make_unique<Communicator>(options, check_python_signals);
  }
  PythonCommunicator(const PythonCommunicator&) = delete;
  PythonCommunicator& operator=(const PythonCommunicator&) = delete;
  ~PythonCommunicator() {
    // A forked child has the sockets but not their threads, and must leave all alone.
    if (getpid() != process_) static_cast<void>(core_.release());
  }

  /// `call` is a shardstep._connection.Transfer.
  void start(Communicator::Id id, nb::handle call, uintptr_t stream, double timeout) const {
    const auto dtype = dtype_named(nb::cast<std::string>(call.attr("dtype")));
    const auto patience = std::chrono::duration<double>(std::min<double>(timeout, UINT32_MAX));
    Collective collective{
        .header = {.group = id.first,
                   .sequence = id.second,
                   .members = nb::cast<std::vector<uint32_t>>(call.attr("members")),
                   .what = nb::cast<std::string>(call.attr("what")),
                   .combiner = nb::cast<Combiner>(call.attr("combiner")),
                   .dtype = dtype.value()},
        .input = memory_of(call.attr("input"), stream),
        .output = memory_of(call.attr("output"), stream),
        .residual = memory_of(call.attr("residual"), 0),
        .bytes = nb::cast<uint64_t>(call.attr("nbytes")),
        .inputs = nb::cast<uint32_t>(call.attr("inputs")),
        .timeout = std::chrono::duration_cast<Duration>(patience)};
    core_->start(std::move(collective));
  }

  std::optional<Communicator::Id> next_finished() const {
    const WithoutGil released;
    return core_->next_finished();
  }

  bool has_codec() const { return core_->has_codec(); }
  void leave() const { core_->leave(); }

 private:
  const pid_t process_ = getpid();
  std::unique_ptr<Communicator> core_;
};

}  // namespace

void define_communicator(nb::module_& module) {
  nb::enum_<Combiner> combiners(module, "Combiner");
  for (const Combiner combiner : wire::EnumValuesCombiner())
    combiners.value(EnumNameCombiner(combiner), combiner);
  module.def("job_and_timeout", [](const Options& options) {
    const Settings settings(options);
    return std::pair(settings.job, seconds(settings.timeout()));
  });
  nb::class_<PythonCommunicator>(module, "Communicator")
      .def(nb::init<const Options&>())
      .def("has_codec", &PythonCommunicator::has_codec)
      .def("start", &PythonCommunicator::start)
      .def("next_finished", &PythonCommunicator::next_finished)
      .def("leave", &PythonCommunicator::leave);
}

}  // namespace shardstep
