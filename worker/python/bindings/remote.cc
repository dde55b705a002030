#include "worker/python/bindings/remote.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "worker/core/remote/remote_module_client.h"
#include "worker/core/remote/served_module_adapter.h"

namespace shardstep {
namespace {

// In Python a Value is a list of nodes, which shardstep/_values.py describes.

void add_tensor(nb::handle description, Value& value) {
  ValueNode& node = value.nodes.back();
  const auto dtype_text = nb::cast<std::string>(description[0]);
  const auto dtype = dtype_named(dtype_text);
  if (!dtype) throw cannot_travel("a tensor of " + dtype_text);
  node.dtype = *dtype;
  node.shape = nb::cast<std::vector<int64_t>>(description[1]);
  node.requires_grad = nb::cast<bool>(description[2]);
  const nb::object tensor = description[3];
  value.tensors.push_back({.owner = share(tensor),
                           .data = PyLong_AsVoidPtr(tensor.attr("data_ptr")().ptr()),
                           .dtype = node.dtype,
                           .elements = element_count(node.shape)});
  if (value.tensors.back().data == nullptr && value.tensors.back().elements > 0)
    throw cannot_travel("a tensor without memory");
}

Value from_python(nb::handle nodes) {
  Value value;
  for (const nb::handle item : nodes) {
    ValueNode& node = value.nodes.emplace_back();
    node.kind = static_cast<ValueKind>(nb::cast<uint8_t>(item[0]));
    const nb::object content = item[1];
    if (node.kind == ValueKind::Tensor) {
      add_tensor(content, value);
    } else if (node.kind == ValueKind::Float) {
      node.real = nb::cast<double>(content);
    } else if (node.kind == ValueKind::Text || node.kind == ValueKind::Bytes) {
      const auto bytes = nb::cast<nb::bytes>(content);
      node.text.assign(bytes.c_str(), bytes.size());
    } else if (!nb::try_cast(content, node.integer)) {
      throw cannot_travel("an integer of more than 64 bits");
    }
  }
  return value;
}

nb::object memory_of(const TensorView& tensor) {
  if (tensor.elements == 0) return nb::none();
  const nb::capsule owner(new std::shared_ptr<void>(tensor.owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  using Memory = nb::ndarray<nb::memview, uint8_t>;
  return nb::cast(Memory(tensor.data, {tensor.elements * dtype_size(tensor.dtype)}, owner));
}

nb::list to_python(const Value& value) {
  nb::list nodes;
  auto tensor = value.tensors.begin();
  for (const ValueNode& node : value.nodes) {
    const auto add = [&](const auto& content) {
      nodes.append(nb::make_tuple(static_cast<int>(node.kind), content));
    };
    if (node.kind == ValueKind::Tensor) {
      add(nb::make_tuple(std::string(dtype_name(node.dtype)), node.shape, node.requires_grad,
                         memory_of(*tensor++)));
    } else if (node.kind == ValueKind::Float) {
      add(node.real);
    } else if (node.kind == ValueKind::Text || node.kind == ValueKind::Bytes) {
      add(nb::bytes(node.text.data(), node.text.size()));
    } else {
      add(node.integer);
    }
  }
  return nodes;
}

void check_signals() {
  const nb::gil_scoped_acquire gil;
  free_released_tensors();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Shows the core a shardstep._serve.ServedModuleAdapter.
class PythonServedModule final : public ServedModuleAdapter {
 public:
  explicit PythonServedModule(nb::object hosted) : hosted_(std::move(hosted)) {
    if (const nb::object model = hosted_.attr("model"); !model.is_none()) {
      model_.emplace(model);
      optimizer_ = optimizer_named(nb::cast<std::string>(hosted_.attr("optimizer_name")));
    }
  }

  std::optional<Training> training() override {
    if (!model_) return std::nullopt;
    return Training{*model_, model_->manifest(), optimizer_};
  }
  void advance_schedule() override { tell("advance_schedule"); }
  void switch_caller(std::optional<uint64_t> from, uint64_t to) override {
    tell("switch_caller", from, to);
  }
  void forget_caller(uint64_t caller) override { tell("forget_caller", caller); }
  void share_buffers() override { tell("share_buffers"); }
  void zero_gradients(bool set_to_none) override { tell("zero_gradients", set_to_none); }
  void check_interrupt() override {
    const nb::gil_scoped_acquire gil;
    check_signals();
    hosted_.attr("check_interrupt")();
  }

  std::pair<Value, Graph> forward(Value arguments, bool training, bool with_graph) override {
    const nb::gil_scoped_acquire gil;
    const nb::object pair = ask("forward", to_python(arguments), training, with_graph);
    return {from_python(pair[0]), share(pair[1])};
  }
  Value backward(const Graph& graph, Value gradients, bool keep_graph, bool accumulate) override {
    const nb::gil_scoped_acquire gil;
    const nb::handle kept(static_cast<PyObject*>(graph.get()));
    return from_python(ask("backward", kept, to_python(gradients), keep_graph, accumulate));
  }
  Value gradients() override {
    const nb::gil_scoped_acquire gil;
    return from_python(ask("gradients"));
  }

 private:
  template <typename... Arguments>
  nb::object ask(const char* method, const Arguments&... arguments) {
    free_released_tensors();
    try {
      return hosted_.attr(method)(arguments...);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw RemoteError(nb::cast<std::string>(hosted_.attr("describe")(error.value())));
    }
  }

  template <typename... Arguments>
  void tell(const char* method, const Arguments&... arguments) {
    const nb::gil_scoped_acquire gil;
    ask(method, arguments...);
  }

  nb::object hosted_;
  std::optional<PythonModel> model_;
  OptimizerKind optimizer_ = OptimizerKind::SGD;
};

template <typename Result, typename... Arguments>
auto of_caller(Result (RemoteModuleClient::*method)(Arguments...)) {
  return [method](const PythonCaller& self, Arguments... arguments) {
    const WithoutGil released;
    return (self.core.get()->*method)(arguments...);
  };
}

}  // namespace

void define_remote(nb::module_& module) {
  module.attr("deepest_value") = kDeepestValue;
  module.def("cannot_travel", words_of(cannot_travel));
  module.def("graph_spans_calls", words_of(graph_spans_calls));
  module.def("no_second_derivative", words_of(no_second_derivative));
  module.def("optimizer_has_state", words_of(optimizer_has_state));

  module.def("serve", [](const std::string& name, nb::object hosted, const Options& options,
                         int64_t callers, int64_t max_graphs) {
    PythonServedModule adapter(std::move(hosted));
    const WithoutGil released;
    serve(name, adapter, options, callers, max_graphs);
  });
  module.def("close_callers", [] {
    const WithoutGil released;
    RemoteModuleClient::close_all();
  });
  module.def("find_caller", [](const std::string& name, const Options& options) {
    const WithoutGil released;
    return PythonCaller{RemoteModuleClient::find(name, options, check_signals)};
  });

  nb::class_<PythonCaller>(module, "RemoteModuleClient")
      .def("forward",
           [](const PythonCaller& self, nb::handle nodes, bool training, bool with_graph) {
             Value arguments = from_python(nodes);
             const WithoutGil released;
             return self.core->forward(std::move(arguments), training, with_graph);
           })
      .def("backward",
           [](const PythonCaller& self, uint64_t graph, nb::handle nodes, bool keep_graph,
              bool accumulate) {
             Value gradients = from_python(nodes);
             const WithoutGil released;
             return self.core->backward(graph, std::move(gradients), keep_graph, accumulate);
           })
      .def("wait",
           [](const PythonCaller& self, uint64_t call) {
             return to_python(of_caller(&RemoteModuleClient::wait)(self, call).value);
           })
      .def("gradients", of_caller(&RemoteModuleClient::gradients))
      .def("is_answered", of_caller(&RemoteModuleClient::is_answered))
      .def("release", [](const PythonCaller& self, uint64_t call) { self.core->release(call); })
      .def("zero_gradients", of_caller(&RemoteModuleClient::zero_gradients))
      .def("close", of_caller(&RemoteModuleClient::close));
}

}  // namespace shardstep
