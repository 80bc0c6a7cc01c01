// The matrix of a SwitchMLP's first layer, and its gradients.
#include "jobs/switch_signs.h"

#include "cpu/matrix.h"
#include "cpu/vector_math.h"

namespace monofast::MONOFAST_ISA {
namespace {

// Rows that are converted together.
constexpr int kRows = 16;

// The factors of at most kPanel adjacent columns, whose weights are processed a few rows at a time.
template <class T>
struct Columns {
  static constexpr int kVectors = kPanel<T> / kLanes<T>;
  const SignedWeight& layer;
  int left, count, vectors = ceil_div(count, kLanes<T>);
  Vec<T> sign[kVectors], factor[kVectors];
  Vec<T> growth[kVectors];  // d log(factor) / d log_scale

  Columns(const SignedWeight& layer, int left, int count) : layer(layer), left(left), count(count) {
    Vec<T> log_scale[1][kVectors];
    read(layer.log_scale, 0, 1, log_scale);
    for (int v = 0; v < vectors; ++v) {
      sign[v] = Vec<T>{};
      for (int i = 0, col = v * kLanes<T>; i < kLanes<T> && col < count; ++i, ++col) {
        sign[v][i] = layer.signs[left + col];
      }
      const Vec<T> logit = log_scale[0][v] * T(layer.rate) + T(layer.offset);
      const auto gate = activate<Family::kSigmoid, VectorMath<T>>(Activation<T>{}, logit);
      factor[v] = gate.value * (sign[v] == 0 ? T(layer.free_scale) : T(layer.constrained_scale));
      growth[v] = gate.mirror_value * T(layer.rate);
    }
  }

  Vec<T> factor_of(Vec<T> weight, int v) const {
    return weight * sign[v] < 0 ? -factor[v] : factor[v];
  }

  void read(const void* data, int top, int rows, Vec<T> (*to)[kVectors]) const {
    read_rows(part(data, top, rows), matrix(to, rows), 0, rows);
  }

  void write(const Vec<T> (*from)[kVectors], void* data, int top, int rows) const {
    if (data) write_rows(matrix(from, rows), part(data, top, rows), 0, rows);
  }

 private:
  Array part(const void* data, int top, int rows) const {
    return {const_cast<void*>(data),       layer.dtype, rows, count, layer.in, 1,
            int64_t{top} * layer.in + left};
  }

  Matrix<T> matrix(const Vec<T> (*data)[kVectors], int rows) const {
    return Matrix<T>::view(reinterpret_cast<const T*>(data), rows, count, kPanel<T>);
  }
};

template <class T>
void forward(const SignedWeightForward& job, const Columns<T>& columns) {
  for_runs(0, job.layer.out, kRows, [&](int top, int rows) {
    Vec<T> weight[kRows][Columns<T>::kVectors];
    columns.read(job.layer.weight, top, rows, weight);
    for (int r = 0; r < rows; ++r) {
      for (int v = 0; v < columns.vectors; ++v) weight[r][v] *= columns.factor_of(weight[r][v], v);
    }
    columns.write(weight, job.matrix, top, rows);
  });
}

template <class T>
void backward(const SignedWeightBackward& job, const Columns<T>& columns) {
  Vec<T> grad_log_scale[1][Columns<T>::kVectors] = {};
  for_runs(0, job.layer.out, kRows, [&](int top, int rows) {
    Vec<T> weight[kRows][Columns<T>::kVectors], gradient[kRows][Columns<T>::kVectors];
    columns.read(job.layer.weight, top, rows, weight);
    columns.read(job.upstream, top, rows, gradient);
    for (int r = 0; r < rows; ++r) {
      for (int v = 0; v < columns.vectors; ++v) {
        gradient[r][v] *= columns.factor_of(weight[r][v], v);
        grad_log_scale[0][v] += gradient[r][v] * weight[r][v] * columns.growth[v];
      }
    }
    columns.write(gradient, job.grad_weight, top, rows);
  });
  columns.write(grad_log_scale, job.grad_log_scale, 0, 1);
}

// Calls body(columns) for every run of columns.
template <class Body>
void for_columns(const Context& context, const SignedWeight& layer, Body&& body) {
  with_acc_type(layer.dtype, [&](auto acc) {
    using T = decltype(acc);
    const int64_t cost = int64_t{kCopyCost} * layer.out;
    Tasks(layer.in, cost, context.threads)
        .in_steps_of(kPanel<T>)
        .run(context, [&](int, int begin, int end) {
          for_runs(begin, end, kPanel<T>, [&](int left, int count) {
            checkpoint(cost * count);
            body(Columns<T>(layer, left, count));
          });
        });
  });
}

}  // namespace

template <>
void run(const Context& context, const SignedWeightForward& job) {
  for_columns(context, job.layer, [&](const auto& columns) { forward(job, columns); });
}

template <>
void run(const Context& context, const SignedWeightBackward& job) {
  for_columns(context, job.layer, [&](const auto& columns) { backward(job, columns); });
}

}  // namespace monofast::MONOFAST_ISA
