// Consecutive sign-switch layers as one sequence of jobs each way. A SwitchMLP's stack starts with
// a linear layer whose weights are signed; a lone SwitchLinear is a stack of one switch.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "jobs/network.h"
#include "jobs/switch.h"
#include "jobs/switch_signs.h"
#include "programs/workspace.h"

namespace monofast {

class SwitchStack {
 public:
  // Each layer's activation is that of its switch. With `signs`, the first layer is the signed one.
  SwitchStack(Network network, int64_t rows, const std::vector<bool>& on_output,
              std::optional<SignedWeight> signs, const void* x)
      : network_(std::move(network)), rows_(rows), signs_(signs), x_(x) {
    inputs_.resize(network_.layers.size());
    for (size_t l = 0; l < network_.layers.size(); ++l) {
      const Layer& own = network_.layers[l];
      switches_.push_back({network_.dtype, own.activation, on_output[l], rows, own.in, own.out,
                           l == 0 ? x : nullptr, own.weight, own.bias});
    }
  }

  // What the forward pass keeps for the backward pass.
  void place(Workspace& tape) {
    if (signs_) matrix_ = take_matrix(tape);
    for (size_t l = 0; l < switches_.size(); ++l) {
      Switch& layer = switches_[l];
      if (l > 0) layer.x = inputs_[l] = tape.take(rows_ * layer.in, layer.dtype);
      if (layer.on_output) layer.saved = tape.take(layer.saved_bytes(), DType::kUInt8);
    }
  }

  // With `taped`, `place` has given every value a home. Otherwise they go through scratch memory.
  void forward(const Context& context, bool taped, void* y) {
    if (!taped) inputs_ = place_scratch(context, matrix_);
    inputs_.push_back(y);
    for (size_t l = 0; l < switches_.size(); ++l) {
      if (l > 0) switches_[l].x = inputs_[l];
      if (l == 0 && signs_) {
        run(context, SignedWeightForward{*signs_, matrix_});
        run(context, MlpForward{signed_layer(nullptr), rows_, x_, inputs_[1]});
      } else {
        run(context, SwitchForward{switches_[l], inputs_[l + 1]});
      }
    }
  }

  void backward(const Context& context, const void* upstream, void* grad_x, void* grad_log_scale) {
    void* grad_matrix = nullptr;
    std::vector<void*> grad_inputs = place_scratch(context, grad_matrix);
    grad_inputs[0] = grad_x;
    for (size_t l = switches_.size(); l-- > 0; upstream = grad_inputs[l]) {
      const Layer& own = network_.layers[l];
      if (l == 0 && signs_) {
        run(context, MlpBackward{signed_layer(grad_matrix), rows_, x_, upstream, grad_x});
        run(context, SignedWeightBackward{*signs_, grad_matrix, own.grad_weight, grad_log_scale});
      } else {
        run(context,
            SwitchBackward{switches_[l], upstream, grad_inputs[l], own.grad_weight, own.grad_bias});
      }
    }
  }

 private:
  void* take_matrix(Workspace& workspace) const {
    return workspace.take(int64_t{signs_->in} * signs_->out, network_.dtype);
  }

  // Room for the signed layer's matrix, and for the input of each layer but the first. Only
  // neighbours are alive together, so the inputs take turns in two arrays.
  std::vector<void*> place_scratch(const Context& context, void*& matrix) const {
    int widest[2] = {};
    for (size_t l = 1; l < switches_.size(); ++l) {
      widest[l % 2] = std::max(widest[l % 2], switches_[l].in);
    }
    void* turns[2] = {};
    lay_out_scratch(context, [&](Workspace& scratch) {
      if (signs_) matrix = take_matrix(scratch);
      for (int i = 0; i < 2; ++i) turns[i] = scratch.take(rows_ * widest[i], network_.dtype);
    });
    std::vector<void*> inputs(switches_.size());
    for (size_t l = 1; l < inputs.size(); ++l) inputs[l] = turns[l % 2];
    return inputs;
  }

  Network signed_layer(void* grad_matrix) const {
    Layer layer = network_.layers[0];
    layer.weight = matrix_, layer.grad_weight = grad_matrix;
    return {network_.dtype, {layer}};
  }

  Network network_;
  int64_t rows_;
  std::optional<SignedWeight> signs_;
  const void* x_;
  void* matrix_ = nullptr;        // the signed layer's weights as they multiply the input
  std::vector<void*> inputs_;     // of each layer but the first
  std::vector<Switch> switches_;  // one per layer; that of a signed layer is unused
};

struct SwitchStackForward {
  SwitchStack* stack;
  bool taped;
  void* y;  // [rows, outputs]
};

inline void run(const Context& context, const SwitchStackForward& program) {
  program.stack->forward(context, program.taped, program.y);
}

struct SwitchStackBackward {
  SwitchStack* stack;
  const void* upstream;  // [rows, outputs]
  void* grad_x;          // [rows, inputs] or null
  void* grad_log_scale;  // [inputs] or null
};

inline void run(const Context& context, const SwitchStackBackward& program) {
  program.stack->backward(context, program.upstream, program.grad_x, program.grad_log_scale);
}

}  // namespace monofast
