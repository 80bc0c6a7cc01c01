// The hinge on the input partials, its mean over rows, and its backward pass.
#include <cmath>

#include "cpu/jacobian.h"
#include "cpu/shuffle.h"

namespace monofast::MONOFAST_ISA {
namespace {

struct Totals {
  double hinge = 0;
  int64_t active = 0, violating = 0;
};

// The rows of a block in which constraint `c` is active.
RowSet& active_rows(const Constraints& constraints, int64_t block, int c) {
  return reinterpret_cast<RowSet*>(constraints.active)[block * constraints.count + c];
}

// Calls body(group, rows) for each group that has some of these rows of the block at `first`.
template <class Body>
MONOFAST_INLINE void for_groups(int64_t group_rows, int64_t first, RowSet rows, Body&& body) {
  for (int64_t group = first / group_rows; rows; ++group) {
    const RowSet own =
        rows & first_rows(std::min<int64_t>(kBlock, (group + 1) * group_rows - first));
    if (own) body(group, own);
    rows ^= own;
  }
}

// Adds the hinges of some rows of a block to `total`, and returns the rows in which they are
// active.
template <class T>
MONOFAST_INLINE RowSet add_hinges(const T* partials, T signed_width, T t, RowSet rows,
                                  Totals& total) {
  RowSet active = 0, negative = 0;
  Vec<T> sum{};
  unrolled<kBlock / kLanes<T>>([&](auto v) __attribute__((always_inline)) {
    constexpr int first = v * kLanes<T>;
    const Vec<T> slope = signed_width * load(partials + first);
    const Vec<T> gap = where_set<T>(rows, first, (t - slope) + slope * 0, Vec<T>{});
    active |= positive_or_nan<T>(gap) << first;
    negative |= positive_or_nan<T>(-slope) << first;
    sum += where_positive_or_nan<T>(gap, Vec<T>{});
  });
  total.hinge += sum_of_lanes<T>(sum);
  total.violating += __builtin_popcountll(active & negative);
  return active;
}

template <class Layout>
void hinge_forward(const Context& context, const HingeForward& job) {
  using T = typename Layout::Acc;
  const Orientation chain(job.jacobian);
  const Constraints& constraints = job.constraints;
  const int64_t count = constraints.count, n_multipliers = constraints.groups * count;
  const int64_t group_rows = job.jacobian.rows / constraints.groups;
  const Tasks tasks = sweep_tasks(context, chain);
  // The padding keeps each task's totals on cache lines of their own.
  const int64_t task_stride = n_multipliers + 4;
  std::vector<Totals> totals(tasks.count * task_stride);

  const auto emit = [&](int task, int64_t first, int start, const typename Layout::Tile& partials,
                        RowSet poisoned) {
    T scratch[kBlock];
    for (int end = 0; end < chain.n_ends; ++end) {
      const int c = constraints.constraint_of_partial[chain.position(start, end)];
      if (c < 0) continue;
      const T *column = Layout::column(partials, end, scratch),
              signed_width = static_cast<const T*>(constraints.signed_width)[c];
      RowSet active = poisoned;
      for_groups(group_rows, first, first_rows(partials.rows), [&](int64_t group, RowSet rows) {
        Totals& total = totals[task * task_stride + group * count + c];
        active |= add_hinges(column, signed_width, static_cast<const T*>(job.t)[group * count + c],
                             rows, total);
        total.active += __builtin_popcountll(active & rows);
        if (poisoned & rows) total.hinge = NAN;
      });
      if (constraints.active) active_rows(constraints, first / kBlock, c) = active;
    }
  };
  sweep_rows<Layout>(context, chain, tasks, job.x, job.y, std::ref(emit));

  for (int64_t m = 0; m < n_multipliers; ++m) {
    double hinge = 0, active = 0, violating = 0;
    for (int task = 0; task < tasks.count; ++task) {
      hinge += totals[task * task_stride + m].hinge;
      active += totals[task * task_stride + m].active;
      violating += totals[task * task_stride + m].violating;
    }
    static_cast<T*>(job.hinge)[m] = static_cast<T>(hinge / group_rows);
    if (T* rates = static_cast<T*>(job.rates)) {
      rates[m] = static_cast<T>(active / group_rows);
      rates[n_multipliers + m] = static_cast<T>(violating / group_rows);
    }
  }
}

template <class Layout>
void hinge_backward(const Context& context, const HingeBackward& job) {
  using T = typename Layout::Acc;
  const Orientation chain(job.jacobian);
  const Constraints& constraints = job.constraints;
  const int64_t count = constraints.count;
  const int64_t group_rows = job.jacobian.rows / constraints.groups;

  // For each group and constraint, the gradient of a partial whose hinge is active.
  std::vector<T> seeds(constraints.groups * count);
  for (size_t m = 0; m < seeds.size(); ++m) {
    const T signed_width = static_cast<const T*>(constraints.signed_width)[m % count];
    seeds[m] = -static_cast<const T*>(job.upstream)[m] * signed_width / group_rows;
  }

  const auto live = [&](int64_t block, int start) {
    const int64_t first = block * kBlock;
    const RowSet all = first_rows(std::min<int64_t>(kBlock, job.jacobian.rows - first));
    RowSet found = 0;
    for_groups(group_rows, first, all, [&](int64_t group, RowSet rows) {
      for (int end = 0; end < chain.n_ends; ++end) {
        const int c = constraints.constraint_of_partial[chain.position(start, end)];
        if (c >= 0 && seeds[group * count + c] != 0)
          found |= rows & active_rows(constraints, block, c);
      }
    });
    return found;
  };
  const auto write = [&](int64_t block, int start, RowSet all, const typename Layout::Tile& tile,
                         int at) {
    for_groups(group_rows, block * kBlock, all, [&](int64_t group, RowSet rows) {
      for (int end = 0; end < chain.n_ends; ++end) {
        const int c = constraints.constraint_of_partial[chain.position(start, end)];
        const RowSet active = c < 0 ? 0 : active_rows(constraints, block, c);
        const T values[] = {0, c < 0 ? 0 : seeds[group * count + c]};
        T* to = tile.at(at, end);
        for_each_row(rows, [&](int row) {
          *std::exchange(to, to + tile.row_stride) = values[active >> row & 1];
        });
      }
      at += __builtin_popcountll(rows);
    });
  };
  backpropagate<Layout>(context, chain, {std::ref(live), std::ref(write)});
}

}  // namespace

template <>
void run(const Context& context, const HingeForward& job) {
  with_layout(job.jacobian.network,
              [&](auto layout) { hinge_forward<decltype(layout)>(context, job); });
}

template <>
void run(const Context& context, const HingeBackward& job) {
  with_layout(job.jacobian.network,
              [&](auto layout) { hinge_backward<decltype(layout)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
