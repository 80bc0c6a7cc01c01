// The input partials and their backward pass.
#include <cmath>

#include "cpu/jacobian.h"

namespace monofast::MONOFAST_ISA {
namespace {

template <class Layout>
void partials_forward(const Context& context, const PartialsForward& job) {
  using T = typename Layout::Real;
  const Orientation chain(job.jacobian);
  const auto emit = [&](int, int64_t first, int source, const typename Layout::Tile& partials,
                        RowSet poisoned) {
    const Array to = chain.partials_array(job.partials, source, first, partials.rows);
    Layout::write(partials, to);
    for_each_row(poisoned, [&](int row) {
      for (int sink = 0; sink < chain.sinks; ++sink) {
        write_element(to.data, to.dtype, to.index(row, sink), T(NAN));
      }
    });
  };
  sweep_rows<Layout>(context, chain, sweep_tasks(context, chain), job.x, nullptr, emit);
}

template <class Layout>
void partials_backward(const Context& context, const PartialsBackward& job) {
  using T = typename Layout::Real;
  const Orientation chain(job.jacobian);
  const auto upstream = [&](int64_t block, int source) {
    const int64_t first = block * kBlock;
    const int rows = static_cast<int>(std::min<int64_t>(kBlock, job.jacobian.rows - first));
    return chain.partials_array(job.upstream, source, first, rows);
  };
  const auto element = [](const Array& from, int row, int sink) {
    return read_element<T>(from.data, from.dtype, from.index(row, sink));
  };
  const auto live = [&](int64_t block, int source) {
    const Array from = upstream(block, source);
    RowSet rows = 0;
    for (int row = 0; row < from.rows; ++row) {
      int sink = 0;
      while (sink < from.cols && element(from, row, sink) == 0) ++sink;
      rows |= RowSet{sink < from.cols} << row;
    }
    return rows;
  };
  const auto write = [&](int64_t block, int source, RowSet rows, const typename Layout::Tile& tile,
                         int at) {
    const Array from = upstream(block, source);
    if (rows == first_rows(kBlock) && chain.sources == 1) {
      Layout::read(from, tile.from_row(at, kBlock), false);
      return;
    }
    for_each_row(rows, [&](int row) {
      for (int sink = 0; sink < from.cols; ++sink) *tile.at(at, sink) = element(from, row, sink);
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
