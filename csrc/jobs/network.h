// Jobs on a chain of linear layers with ReLU-like activations between them.
//
// Floating-point arrays have the network's dtype unless marked acc. Kernels overwrite every
// element of their results, and `rows` is at least 1.
#pragma once

#include <vector>

#include "jobs/activation.h"

namespace monofast {

struct Layer {
  int in, out;
  const void* weight;  // [out, in]
  const void* bias;    // [out] or null
  // What follows the layer. These jobs take piecewise linear ones only, and ignore the last.
  Activation<double> activation;
  void* grad_weight;  // backward jobs: the result, or null for a frozen weight
  void* grad_bias;    // likewise; zeros for the partials and the hinge
};

struct Network {
  DType dtype;
  std::vector<Layer> layers;

  int inputs() const { return layers.front().in; }
  int outputs() const { return layers.back().out; }

  // 64-bit words that hold one row's activation masks; each hidden layer starts a new word.
  int mask_words() const {
    int words = 0;
    for (size_t l = 1; l < layers.size(); ++l) words += ceil_div(layers[l].in, 64);
    return words;
  }
};

// What a forward job saves per row has room for this many rows.
constexpr int64_t saved_rows(int64_t rows) { return round_up(rows, 64); }

// The Jacobian of the network in some of its inputs, [rows, outputs, n_features]. A row whose
// input or output is not finite has NaN for every partial.
struct Jacobian {
  Network network;
  int64_t rows;
  int n_features;           // at least 1
  const int32_t* features;  // distinct input columns
  // saved_rows * mask_words() words that the forward job writes, unless null, and the backward job
  // reads. Their order is the kernel's own business.
  uint64_t* masks;
};

// Rows come in `groups` equal runs. Constraint c of a row in group g has the hinge
// [t[g, c] - signed_width[c] * partial]+, and is active where that is positive or NaN. A partial
// that is not finite makes the hinge NaN.
struct Constraints {
  int groups;
  int count;  // at least 1
  const int32_t*
      constraint_of_partial;  // [outputs, n_features]: the constraint on that partial, or -1
  const void* signed_width;   // acc [count]: the sign, times any unit of measure
  // saved_rows * count bytes, 8-aligned, that say which are active; treated like the masks.
  uint8_t* active;
};

struct PartialsForward {
  Jacobian jacobian;
  const void* x;   // [rows, inputs]
  void* partials;  // [rows, outputs, n_features]
};

struct PartialsBackward {
  Jacobian jacobian;
  const void* upstream;  // [rows, outputs, n_features]
};

struct HingeForward {
  Jacobian jacobian;
  Constraints constraints;
  const void* x;  // [rows, inputs]
  const void* t;  // acc [groups, count]
  void* hinge;    // acc [groups, count]: the mean over the group's rows
  // acc [2, groups, count] or null: the fraction of those rows that are active, and then the
  // fraction that are active and violate, which means that signed_width * partial is below zero.
  void* rates;
  void* y;  // acc [rows, outputs] or null: the network's output
};

struct HingeBackward {
  Jacobian jacobian;
  Constraints constraints;
  const void* upstream;  // acc [groups, count]: the gradient of `hinge`
};

struct MlpForward {
  Network network;
  int64_t rows;
  const void* x;  // [rows, inputs]
  void* y;        // [rows, outputs]
};

// Recomputes the activations, so the forward job saves nothing.
struct MlpBackward {
  Network network;
  int64_t rows;
  const void* x;         // [rows, inputs]
  const void* upstream;  // [rows, outputs]
  void* grad_x;          // [rows, inputs] or null
};

}  // namespace monofast
