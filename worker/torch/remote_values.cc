#include "worker/torch/remote_values.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>

#include "worker/core/remote/served_module_adapter.h"
#include "worker/torch/dtypes.h"
#include "worker/torch/torch_model.h"

namespace shardstep {
namespace {

void add_tensor(const at::Tensor& tensor, Value& flat) {
  const auto dtype = to_dtype(tensor.scalar_type());
  if (!dtype) throw cannot_travel(std::string("a tensor of ") + toString(tensor.scalar_type()));
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_meta())
    throw cannot_travel("a sparse, nested or meta tensor");
  flat.nodes.push_back({.kind = ValueKind::Tensor,
                        .dtype = *dtype,
                        .shape = tensor.sizes().vec(),
                        .requires_grad = tensor.requires_grad() && at::GradMode::is_enabled()});
  const at::Tensor plain = tensor._is_zerotensor()  // It has no memory.
                               ? at::zeros(tensor.sizes(), tensor.scalar_type())
                               : tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  flat.tensors.push_back(plain_view(plain));
}

// NOLINTNEXTLINE(misc-no-recursion): it ends at kDeepestValue.
void add_value(const c10::IValue& value, size_t depth, Value& flat, Tensors& tensors) {
  std::vector<c10::IValue> items;
  ValueNode node;
  if (value.isTensor() && value.toTensor().defined()) {
    return add_tensor(tensors.emplace_back(value.toTensor()), flat);
  }
  if (value.isTuple()) {
    node.kind = ValueKind::Tuple;
    items = value.toTupleRef().elements().vec();
  } else if (value.isList()) {
    node.kind = ValueKind::List;
    items = value.toListRef().vec();
  } else if (value.isGenericDict()) {
    node.kind = ValueKind::Dict;
    for (const auto& entry : value.toGenericDict())
      items.insert(items.end(), {entry.key(), entry.value()});
  } else if (value.isBool()) {
    node = {.kind = ValueKind::Bool, .integer = value.toBool() ? 1 : 0};
  } else if (value.isInt()) {
    node = {.kind = ValueKind::Int, .integer = value.toInt()};
  } else if (value.isDouble()) {
    node = {.kind = ValueKind::Float, .real = value.toDouble()};
  } else if (value.isString()) {
    node = {.kind = ValueKind::Text, .text = value.toStringRef()};
  } else if (!value.isNone() && !value.isTensor()) {
    throw cannot_travel("a value of the kind " + value.tagKind());
  }
  if (node.kind >= ValueKind::Tuple) {
    if (depth >= kDeepestValue) throw cannot_travel("a value that is nested so deeply");
    node.integer = std::ssize(items);
  }
  flat.nodes.push_back(std::move(node));
  for (const c10::IValue& item : items) add_value(item, depth + 1, flat, tensors);
}

// NOLINTNEXTLINE(misc-no-recursion): CallMessageReader has bounded the depth.
c10::IValue next_value(const ValueNode*& next, const at::Tensor*& tensor) {
  const ValueNode& node = *next++;
  if (node.kind == ValueKind::Nothing) return {};
  if (node.kind == ValueKind::Bool) return node.integer != 0;
  if (node.kind == ValueKind::Int) return node.integer;
  if (node.kind == ValueKind::Float) return node.real;
  if (node.kind == ValueKind::Tensor) return *tensor++;
  if (node.kind < ValueKind::Tuple) return node.text;
  c10::impl::GenericList items(c10::AnyType::get());
  for (int64_t i = 0; i < node.integer; ++i) items.push_back(next_value(next, tensor));
  if (node.kind == ValueKind::List) return items;
  if (node.kind == ValueKind::Tuple) return c10::ivalue::Tuple::create(items.vec());
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (size_t i = 0; i < items.size(); i += 2) dict.insert(items.get(i), items.get(i + 1));
  return dict;
}

struct Crossing : torch::CustomClassHolder {
  Tensors outputs;
  TensorFunction on_backward;
};

struct Bridge : torch::autograd::Function<Bridge> {
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList /*inputs*/,
                         const c10::intrusive_ptr<Crossing>& crossing) {
    context->set_materialize_grads(false);
    context->saved_data["crossing"] = c10::IValue::make_capsule(crossing);
    return std::exchange(crossing->outputs, {});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const auto crossing = context->saved_data["crossing"].toCapsule();
    Tensors result = dynamic_cast<Crossing&>(*crossing).on_backward(gradients);
    result.emplace_back();  // For `crossing`.
    return result;
  }
};

}  // namespace

Value flatten_value(const c10::IValue& value, Tensors& tensors) {
  Value flat;
  add_value(value, 0, flat, tensors);
  return flat;
}

Value flatten_gradients(const Tensors& gradients) {
  Tensors unused;
  return flatten_value(gradients, unused);
}

c10::IValue build_value(const Value& value, std::optional<c10::Device> device,
                        const TensorFunction& attach) {
  expect(!value.nodes.empty(), "a call message has no value");
  Tensors tensors;
  Tensors loose;
  std::vector<size_t> places;
  for (const ValueNode& node : value.nodes) {
    if (node.kind != ValueKind::Tensor) continue;
    const TensorView& view = value.tensors[tensors.size()];
    const at::TensorOptions options(to_scalar_type(node.dtype));
    const at::Tensor tensor =
        view.elements == 0 ? at::empty(node.shape, options)
                           : at::from_blob(
                                 view.data, node.shape, [owner = view.owner](void*) {}, options);
    tensors.push_back(device ? tensor.to(*device) : tensor);
    if (!node.requires_grad || !attach) continue;
    places.push_back(tensors.size() - 1);
    loose.push_back(tensors.back());
  }
  if (!loose.empty()) loose = attach(loose);
  for (size_t i = 0; i < places.size(); ++i) tensors[places[i]] = loose[i];
  const ValueNode* node = value.nodes.data();
  const at::Tensor* tensor = tensors.data();
  return next_value(node, tensor);
}

Tensors build_gradients(const Value& value) {
  const c10::IValue list = build_value(value);
  Tensors gradients;
  for (const c10::IValue& each : list.toListRef())
    gradients.push_back(each.isNone() ? at::Tensor() : each.toTensor());
  return gradients;
}

Tensors requiring_grad(Tensors tensors) {
  std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  return tensors;
}

Tensors bridge(const Tensors& inputs, const Tensors& outputs, TensorFunction on_backward) {
  const auto crossing = c10::make_intrusive<Crossing>();
  crossing->outputs = outputs;
  crossing->on_backward = std::move(on_backward);
  const at::AutoGradMode with_gradients(true);
  return Bridge::apply(at::TensorList(inputs), crossing);
}

at::Tensor make_anchor() { return at::empty({0}, c10::kFloat).requires_grad_(); }

}  // namespace shardstep
