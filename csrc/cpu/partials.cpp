// The input partials and their backward pass.
#include <cmath>

#include "cpu/jacobian.h"

namespace monofast::MONOFAST_ISA {
namespace {

template <class Layout>
void partials_forward(const Context& context, const PartialsForward& job) {
  using T = typename Layout::Acc;
  const Orientation chain(job.jacobian);
  const auto emit = [&](int, int64_t first, int start, const typename Layout::Tile& partials,
                        RowSet poisoned) {
    const Array to = chain.partials_array(job.partials, start, first, partials.rows);
    Layout::write(partials, to);
    for_each_row(poisoned, [&](int row) {
      for (int end = 0; end < chain.n_ends; ++end) {
        write_element(to.data, to.dtype, to.index(row, end), T(NAN));
      }
    });
  };
  sweep_rows<Layout>(context, chain, sweep_tasks(context, chain), job.x, nullptr, emit);
}

template <class Layout>
void partials_backward(const Context& context, const PartialsBackward& job) {
  using T = typename Layout::Acc;
  const Orientation chain(job.jacobian);
  const auto upstream = [&](int64_t block, int start) {
    const int64_t first = block * kBlock;
    const int rows = static_cast<int>(std::min<int64_t>(kBlock, job.jacobian.rows - first));
    return chain.partials_array(job.upstream, start, first, rows);
  };
  const auto element = [](const Array& from, int row, int end) {
    return read_element<T>(from.data, from.dtype, from.index(row, end));
  };
  const auto live = [&](int64_t block, int start) {
    const Array from = upstream(block, start);
    RowSet rows = 0;
    for (int row = 0; row < from.rows; ++row) {
      int end = 0;
      while (end < from.cols && element(from, row, end) == 0) ++end;
      rows |= RowSet{end < from.cols} << row;
    }
    return rows;
  };
  const auto write = [&](int64_t block, int start, RowSet rows, const typename Layout::Tile& tile,
                         int at) {
    const Array from = upstream(block, start);
    if (rows == first_rows(kBlock) && chain.n_starts == 1) {
      Layout::read(from, tile.from_row(at, kBlock), false);
      return;
    }
    for_each_row(rows, [&](int row) {
      for (int end = 0; end < from.cols; ++end) *tile.at(at, end) = element(from, row, end);
      ++at;
    });
  };
  backpropagate<Layout>(context, chain, {live, write});
}

}  // namespace

template <>
void run(const Context& context, const PartialsForward& job) {
  with_layout(job.jacobian.network,
              [&](auto layout) { partials_forward<decltype(layout)>(context, job); });
}

template <>
void run(const Context& context, const PartialsBackward& job) {
  with_layout(job.jacobian.network,
              [&](auto layout) { partials_backward<decltype(layout)>(context, job); });
}

}  // namespace monofast::MONOFAST_ISA
