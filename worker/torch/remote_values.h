#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/ivalue.h>

#include "worker/core/remote/call_message.h"

// What travels to and from a remote module, and how autograd follows it.

namespace shardstep {

using Tensors = std::vector<at::Tensor>;
using TensorFunction = std::function<Tensors(const Tensors&)>;

/// Also appends the value's tensors to `tensors`. An undefined tensor travels as None.
Value flatten_value(const c10::IValue& value, Tensors& tensors);
Value flatten_gradients(const Tensors& gradients);

/// The value that has arrived. `attach` puts the tensors that require a gradient in a graph.
c10::IValue build_value(const Value& value, std::optional<c10::Device> device = {},
                        const TensorFunction& attach = {});
Tensors build_gradients(const Value& value);

Tensors requiring_grad(Tensors tensors);

/// Has autograd take `outputs` as made from `inputs`, and ask `on_backward` for the way back.
Tensors bridge(const Tensors& inputs, const Tensors& outputs, TensorFunction on_backward);

/// A leaf that gets no gradient, and only makes autograd follow what is made from it.
at::Tensor make_anchor();

}  // namespace shardstep
