// Jobs on one sign-switch layer. With W- the weights below zero and W+ all others (-0.0 too):
//
//   switch on the input:   y = W+ f(x) + W- f(-x) + b
//   switch on the output:  y = f(W+ x + b) - f(W- x + b)
//
// Floating-point arrays have the layer's dtype. Kernels overwrite every element of their results,
// and every size is at least 1.
#pragma once

#include "jobs/activation.h"
#include "jobs/half.h"

namespace monofast {

struct Switch {
  DType dtype;
  Activation<double> activation;
  bool on_output;
  int64_t rows;
  int in, out;
  const void* x;       // [rows, in]
  const void* weight;  // [out, in]
  const void* bias;    // [out] or null; a backward job gets it only for a switch on the output
  // A switch on the output: saved_bytes() that the forward job writes, unless null, and the
  // backward job reads. Their meaning and order are the kernel's own business.
  void* saved;

  // Room for two bits per output if they can stand for the derivatives, and else for two acc
  // values.
  int64_t saved_bytes() const {
    const int64_t pairs = round_up(rows, 16) * out;
    if (is_piecewise_linear(activation.family)) return round_up(rows, 128) * round_up(out, 32) / 4;
    return pairs * (dtype == DType::kFloat64 ? 16 : 8);
  }
};

struct SwitchForward {
  Switch layer;
  void* y;  // [rows, out]
};

struct SwitchBackward {
  Switch layer;
  const void* upstream;  // [rows, out]
  void* grad_x;          // [rows, in] or null
  void* grad_weight;     // [out, in] or null
  void* grad_bias;       // [out] or null
};

// The element-wise work around the vendor's matrix product, for layers that the fused jobs do not
// take. monofast/ops/switch/gemm.py asks for the stages by name and strings them together.
//
//   split_weight      gives a pair: W+ and W-, of single = W
//   activate_input    gives a pair: f(x) and f(-x), of single = x
//   output_gradient   gives a pair: the gradient of pair = z, given single = that of y
//   weight_gradient   gives the gradient of single = W, given pair = that of W+ and W-
//   input_gradient    gives the gradient of single = x, given pair = that of f(x) and f(-x)
//   activate_output   gives y, of pair = z
enum class Stage {
  kSplitWeight,
  kActivateInput,
  kOutputGradient,
  kWeightGradient,
  kInputGradient,
  kActivateOutput,
};
inline constexpr const char* kStageNames[] = {"split_weight",    "activate_input",
                                              "output_gradient", "weight_gradient",
                                              "input_gradient",  "activate_output"};

struct SwitchStage {
  Stage stage;
  DType dtype;
  Activation<double> activation;
  int64_t rows, cols;
  const void* single;  // [rows, cols], or null where the stage does not read it
  const void* pair;    // [rows, 2, cols], likewise
  void* result;        // a single or a pair

  MONOFAST_HOST_DEVICE bool gives_pair() const { return stage <= Stage::kOutputGradient; }

  // The whole job for one row and column. T is the dtype's acc type.
  template <class T>
  MONOFAST_HOST_DEVICE void run_element(int64_t row, int64_t col) const {
    const int64_t at = row * cols + col, first = at + row * cols, second = first + cols;
    const Activation<T> f = activation.as<T>();
    const T s = single ? read_element<T>(single, dtype, at) : 0;
    const T p = pair ? read_element<T>(pair, dtype, first) : 0;
    const T q = pair ? read_element<T>(pair, dtype, second) : 0;
    T a = 0, b = 0;
    if (stage == Stage::kSplitWeight) {
      a = s < 0 ? 0 : s, b = s < 0 ? s : 0;
    } else if (stage == Stage::kWeightGradient) {
      a = s < 0 ? q : p;
    } else if (stage == Stage::kActivateInput) {
      const Activated<T> x = activate(f, s);
      a = x.value, b = x.mirror_value;
    } else if (stage == Stage::kInputGradient) {
      const Activated<T> x = activate(f, s);
      a = p * x.derivative - q * x.mirror_derivative;
    } else if (stage == Stage::kActivateOutput) {
      a = activate(f, p).value - activate(f, q).value;
    } else {
      a = s * activate(f, p).derivative, b = -s * activate(f, q).derivative;
    }
    write_element(result, dtype, gives_pair() ? first : at, a);
    if (gives_pair()) write_element(result, dtype, second, b);
  }
};

}  // namespace monofast
