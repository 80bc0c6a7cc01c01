// The hinge on the input partials, its mean over rows, and its backward pass.
#include "cpu/jacobian.h"

namespace monofast::MONOFAST_ISA {
namespace {

struct Totals {
  double hinge = 0;
  int64_t active = 0;
};

template <class T>
void hinge_forward(const Context& context, const HingeForward& job) {
  const Orientation chain(job.jacobian);
  const Constraints& constraints = job.constraints;
  const int64_t count = constraints.count, cells = constraints.groups * count;
  const int64_t group_rows = job.jacobian.rows / constraints.groups;
  const auto tasks = Tasks::balanced(context, job.jacobian.rows, chain.row_cost());
  // The spare cells keep tasks off each other's cache lines.
  const int64_t task_stride = cells + 4;
  std::vector<Totals> totals(tasks.count * task_stride);

  const auto emit = [&](int task, int64_t first, int source, const Matrix<T>& partials,
                        const T* poison) {
    for (int top = 0, bottom; top < partials.rows; top = bottom) {
      const int64_t group = (first + top) / group_rows;
      bottom = static_cast<int>(std::min<int64_t>(partials.rows, (group + 1) * group_rows - first));
      for (int sink = 0; sink < chain.sinks; ++sink) {
        const int c = constraints.slots[chain.position(source, sink)];
        if (c < 0) continue;
        const T gain = static_cast<const T*>(constraints.gain)[c];
        const T t = static_cast<const T*>(job.t)[group * count + c];
        const T* column = partials.at(0, sink);
        const int64_t stride = partials.row_stride;
        uint8_t* flags = constraints.active ? constraints.active + first * count + c : nullptr;
        Totals run;
        for (int r = top; r < bottom; ++r) {
          const T slope = gain * column[r * stride];
          const T gap = (t - slope) + (slope * 0 + poison[r]);
          // Arithmetic, not a branch: which rows are active is unpredictable.
          const bool active = !(gap <= 0);
          run.hinge += bit_cast<T>(bit_cast<LaneInt<T>>(gap) & -LaneInt<T>{active});
          run.active += active;
          if (flags) flags[r * count] = active;
        }
        Totals& total = totals[task * task_stride + group * count + c];
        total.hinge += run.hinge;
        total.active += run.active;
      }
    }
  };
  sweep_rows<T>(context, chain, tasks, job.x, job.y, emit);

  for (int64_t cell = 0; cell < cells; ++cell) {
    double hinge = 0, active = 0;
    for (int task = 0; task < tasks.count; ++task) {
      hinge += totals[task * task_stride + cell].hinge;
      active += totals[task * task_stride + cell].active;
    }
    static_cast<T*>(job.hinge)[cell] = static_cast<T>(hinge / group_rows);
    static_cast<T*>(job.share)[cell] = static_cast<T>(active / group_rows);
  }
}

template <class T>
void hinge_backward(const Context& context, const HingeBackward& job) {
  const Orientation chain(job.jacobian);
  const Constraints& constraints = job.constraints;
  const int64_t count = constraints.count;
  const int64_t group_rows = job.jacobian.rows / constraints.groups;

  // The gradient of an active partial.
  std::vector<T> seeds(constraints.groups * count);
  for (size_t cell = 0; cell < seeds.size(); ++cell) {
    const T gain = static_cast<const T*>(constraints.gain)[cell % count];
    seeds[cell] = -static_cast<const T*>(job.upstream)[cell] * gain / group_rows;
  }

  std::vector<int64_t> rows;
  const uint8_t *flags = constraints.active, *end = flags + job.jacobian.rows * count;
  while (const void* next = std::memchr(flags, 1, end - flags)) {
    rows.push_back((static_cast<const uint8_t*>(next) - constraints.active) / count);
    flags = constraints.active + (rows.back() + 1) * count;
  }

  const auto seed = [&](int64_t row, int source, const Matrix<T>& tile, int tile_row) {
    const T* group_seeds = seeds.data() + row / group_rows * count;
    const uint8_t* active = constraints.active + row * count;
    bool any = false;
    for (int sink = 0; sink < chain.sinks; ++sink) {
      const int c = constraints.slots[chain.position(source, sink)];
      const T value = c < 0 ? 0 : group_seeds[c] * active[c];
      *tile.at(tile_row, sink) = value;
      any |= value != 0;
    }
    return any;
  };
  backpropagate<T>(context, chain, rows, seed);
}

}  // namespace

template <>
void run(const Context& context, const HingeForward& job) {
  with_real(job.jacobian.network.dtype,
            [&](auto real) { hinge_forward<decltype(real)>(context, job); });
}

template <>
void run(const Context& context, const HingeBackward& job) {
  with_real(job.jacobian.network.dtype,
            [&](auto real) { hinge_backward<decltype(real)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
