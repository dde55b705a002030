#include "worker/python/bindings/python_model.h"

#include <mutex>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "worker/core/model/job_checks.h"
#include "worker/python/bindings/remote.h"

namespace shardstep {
namespace {

struct ReleaseQueue {
  std::mutex mutex;
  std::vector<PyObject*> objects;
};

ReleaseQueue& release_queue() {
  // Never destroyed, since views may be released while the process exits.
  static auto* queue = new ReleaseQueue();
  return *queue;
}

std::string text_of(nb::handle object) { return nb::str(object).c_str(); }

}  // namespace

std::shared_ptr<void> share(nb::object object) {
  return {object.release().ptr(), [](PyObject* released) {
            const std::lock_guard lock(release_queue().mutex);
            release_queue().objects.push_back(released);
          }};
}

OptimizerKind optimizer_named(std::string_view name) {
  for (const OptimizerKind kind : wire::EnumValuesOptimizerKind()) {
    if (name == EnumNameOptimizerKind(kind)) return kind;
  }
  throw UsageError("there is no optimizer named " + std::string(name) + ".");
}

TensorSpec describe_python_table(nb::handle table) {
  return describe_table(
      nb::cast<std::string>(table.attr("name")), nb::cast<int64_t>(table.attr("dim")),
      nb::cast<std::string>(table.attr("optimizer")), nb::cast<uint64_t>(table.attr("seed")),
      nb::cast<double>(table.attr("init_std")));
}

void free_released_tensors() {
  std::vector<PyObject*> objects;
  // Only tried: a forked child may have inherited the lock from a thread that it does not have.
  if (const std::unique_lock lock(release_queue().mutex, std::try_to_lock); lock) {
    objects.swap(release_queue().objects);
  }
  for (PyObject* object : objects) nb::handle(object).dec_ref();
}

PythonModel::PythonModel(nb::object model) : model_(std::move(model)) {
  const nb::module_ torch = nb::module_::import_("torch");
  strided_ = torch.attr("strided");
  for (const DType dtype : wire::EnumValuesDType()) {
    dtypes_.push_back(torch.attr(std::string(dtype_name(dtype)).c_str()));
  }
  for (const nb::handle entry : model_.attr("entries")) {
    const nb::object tensor = entry.attr("tensor");
    auto names = nb::cast<std::vector<std::string>>(entry.attr("names"));
    const TensorKind kind = nb::cast<bool>(entry.attr("is_buffer"))        ? TensorKind::Buffer
                            : nb::cast<bool>(entry.attr("is_sparse"))      ? TensorKind::Sparse
                            : nb::cast<bool>(tensor.attr("requires_grad")) ? TensorKind::Parameter
                                                                           : TensorKind::Frozen;
    manifest_.push_back({.name = names.at(0),
                         .shape = nb::cast<std::vector<int64_t>>(tensor.attr("shape")),
                         .dtype = checked_dtype(tensor, names[0]),
                         .kind = kind,
                         .aliases = {names.begin() + 1, names.end()},
                         .transient = nb::cast<bool>(entry.attr("transient"))});
  }
  for (const nb::handle table : model_.attr("tables"))
    manifest_.push_back(describe_python_table(table));
}

DType PythonModel::checked_dtype(nb::handle tensor, const std::string& name) const {
  if (!tensor.attr(names_.layout).is(strided_)) throw unsupported_sparse(name);
  if (!nb::cast<bool>(tensor.attr(names_.is_cpu)) && !nb::cast<bool>(tensor.attr(names_.is_cuda))) {
    throw unsupported_device(name, text_of(tensor.attr("device")));
  }
  const nb::object dtype = tensor.attr(names_.dtype);
  for (size_t i = 0; i < dtypes_.size(); ++i) {
    if (dtype.is(dtypes_[i])) return static_cast<DType>(i);
  }
  throw unsupported_dtype(name, text_of(dtype));
}

TensorView PythonModel::view(nb::handle of, size_t tensor) const {
  return of.is_none() ? TensorView() : view_as(of, manifest_.at(tensor));
}

TensorView PythonModel::view_as(nb::handle of, const TensorSpec& spec) const {
  const DType dtype = checked_dtype(of, spec.name);
  // A buffer may have been rebound under inference_mode, and then has no version to read.
  const bool versioned = spec.kind != TensorKind::Buffer && spec.kind != TensorKind::State;
  TensorView view{
      .owner = share(of.attr(names_.storage)()),
      .data = PyLong_AsVoidPtr(of.attr(names_.data_ptr)().ptr()),
      .dtype = dtype,
      .elements = nb::cast<uint64_t>(of.attr(names_.numel)()),
      .version = versioned ? nb::cast<int64_t>(of.attr(names_.version)) : 0,
  };
  if (!nb::cast<bool>(of.attr(names_.is_contiguous)())) {
    view.shape = nb::cast<std::vector<int64_t>>(of.attr("shape"));
    view.strides = nb::cast<std::vector<int64_t>>(of.attr("stride")());
  }
  if (nb::cast<bool>(of.attr(names_.is_cuda))) {
    // In a hook this is the stream on which autograd made the gradient.
    view.device = nb::cast<int>(of.attr(names_.get_device)());
    view.stream = PyLong_AsVoidPtr(model_.attr(names_.current_stream)(view.device).ptr());
  }
  return view;
}

TensorView PythonModel::plain_view(nb::handle of) const {
  return {.owner = share(of.attr(names_.storage)()),
          .data = PyLong_AsVoidPtr(of.attr(names_.data_ptr)().ptr()),
          .dtype = checked_dtype(of, "rows"),
          .elements = nb::cast<uint64_t>(of.attr(names_.numel)())};
}

std::vector<TensorView> PythonModel::views(nb::handle list) const {
  std::vector<TensorView> result;
  result.reserve(manifest_.size());
  for (const nb::handle tensor : list) result.push_back(view(tensor, result.size()));
  return result;
}

std::vector<TensorView> PythonModel::values() {
  const nb::gil_scoped_acquire gil;
  const nb::object tensors = model_.attr("values")();
  if (tensors.is_none()) throw buffers_changed();
  return views(tensors);
}

std::vector<TensorView> PythonModel::gradients() {
  const nb::gil_scoped_acquire gil;
  return views(model_.attr("gradients")());
}

ParameterGroups PythonModel::groups() {
  const nb::gil_scoped_acquire gil;
  ParameterGroups groups{.of_tensor = std::vector<int32_t>(manifest_.size(), -1)};
  for (const nb::handle group : model_.attr("groups")()) {
    for (const auto tensor : nb::cast<std::vector<size_t>>(group.attr("members"))) {
      if (groups.of_tensor.at(tensor) >= 0) throw listed_twice(manifest_[tensor].name);
      groups.of_tensor[tensor] = static_cast<int32_t>(groups.settings.size());
    }
    Hyperparameters& settings = groups.settings.emplace_back();
    for (const auto [name, value] : nb::cast<nb::dict>(group.attr("settings"))) {
      const auto option = nb::cast<std::string>(name);
      const auto number = nb::cast<double>(value);
      if (!set_hyperparameter(settings, option, number) && number != 0) {
        throw UsageError("the servers do not support the optimizer option \"" + option +
                         "\". Leave it off, or pass step_on=\"workers\".");
      }
    }
  }
  groups.strays = nb::cast<std::vector<uint32_t>>(model_.attr("strays")());
  groups.scheduled = nb::cast<bool>(model_.attr("is_scheduled")());
  return groups;
}

void PythonModel::set_group(size_t group, const Hyperparameters& settings) {
  const nb::gil_scoped_acquire gil;
  const nb::dict values;
  for (const auto& [name, value] : fields_of(settings)) values[std::string(name).c_str()] = value;
  model_.attr("set_group")(group, values);
}

std::vector<RemoteSubmodule> PythonModel::remote_parts() {
  const nb::gil_scoped_acquire gil;
  std::vector<RemoteSubmodule> parts;
  for (const nb::handle part : model_.attr("remote_parts"))
    parts.push_back({nb::cast<std::string>(part[0]), nb::cast<PythonCaller&>(part[1]).core});
  return parts;
}

std::optional<std::string> PythonModel::replaced_parameter() {
  const nb::gil_scoped_acquire gil;
  return nb::cast<std::optional<std::string>>(model_.attr("replaced_parameter")());
}

std::string PythonModel::pack_resized_buffers() {
  const nb::gil_scoped_acquire gil;
  const auto packed = nb::cast<nb::bytes>(model_.attr("buffers").attr("pack_resized")());
  return {packed.c_str(), packed.size()};
}

void PythonModel::unpack_resized_buffers(const std::string& packed, bool rewind) {
  const nb::gil_scoped_acquire gil;
  model_.attr("buffers").attr("unpack_resized")(nb::bytes(packed.data(), packed.size()), rewind);
}

TensorView PythonModel::create_gradient(uint32_t tensor) {
  const nb::gil_scoped_acquire gil;
  return view(model_.attr("create_gradient")(tensor), tensor);
}

void PythonModel::scale_gradients(double factor) {
  const nb::gil_scoped_acquire gil;
  model_.attr("scale_gradients")(factor);
}

void PythonModel::mark_written(std::span<const uint32_t> tensors) {
  const nb::gil_scoped_acquire gil;
  model_.attr("mark_written")(std::vector(tensors.begin(), tensors.end()));
}

double PythonModel::gradient_norm() {
  const nb::gil_scoped_acquire gil;
  return nb::cast<double>(model_.attr("gradient_norm")());
}

std::vector<StateTensor> PythonModel::optimizer_state() {
  const nb::gil_scoped_acquire gil;
  std::vector<StateTensor> state;
  for (const nb::handle entry : model_.attr("snapshots").attr("save")()) {
    const nb::object tensor = entry.attr("tensor");
    TensorSpec spec{.name = nb::cast<std::string>(entry.attr("name")),
                    .shape = nb::cast<std::vector<int64_t>>(tensor.attr("shape")),
                    .kind = TensorKind::State,
                    .transient = nb::cast<bool>(entry.attr("transient"))};
    TensorView values = view_as(tensor, spec);
    spec.dtype = values.dtype;
    state.push_back({std::move(spec), std::move(values)});
  }
  return state;
}

void PythonModel::load_optimizer_state(std::span<const TensorSpec> tensors, const FillState& fill) {
  const nb::gil_scoped_acquire gil;
  const nb::object snapshots = model_.attr("snapshots");
  const nb::dict state;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& spec = tensors[i];
    const nb::object tensor =
        snapshots.attr("allocate")(spec.shape, dtypes_.at(static_cast<size_t>(spec.dtype)));
    fill(i, view_as(tensor, spec));
    state[nb::cast(spec.name)] = tensor;
  }
  snapshots.attr("load")(state);
}

void PythonModel::stop_guarding() {
  const nb::gil_scoped_acquire gil;
  model_.attr("overlap").attr("stop_guarding")();
}

RowGradient PythonModel::sparse_gradient(uint32_t tensor) {
  const nb::gil_scoped_acquire gil;
  const nb::object gradient = model_.attr("parameters")[tensor].attr("grad");
  if (gradient.is_none()) return {};
  if (gradient.attr(names_.layout).is(strided_)) throw dense_gradient(manifest_[tensor].name);
  const nb::object pair = model_.attr("rows_of")(gradient);
  return {plain_view(pair[0]), plain_view(pair[1]),
          nb::cast<int64_t>(gradient.attr(names_.version))};
}

void PythonModel::write_rows(const RowBlock& rows) {
  const nb::gil_scoped_acquire gil;
  const Bytes& payload = rows.payload();
  // PyBUF_WRITE. The stable ABI of 3.10 has this function, but its headers lack the flag's name.
  constexpr int kWritable = 0x200;
  const nb::object memory = nb::steal(PyMemoryView_FromMemory(
      payload.at<char>(), static_cast<Py_ssize_t>(payload.size()), kWritable));
  model_.attr("write_rows")(rows.tensor(), rows.size(), memory);
}

void PythonModel::begin_slot(uint64_t seed) {
  const nb::gil_scoped_acquire gil;
  model_.attr("begin_slot")(seed);
}

void check_python_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace shardstep
