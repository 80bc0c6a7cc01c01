// The input partials and their backward pass.
#include <cmath>

#include "cpu/jacobian.h"

namespace monofast::MONOFAST_ISA {

template <>
void run(const Context& context, const PartialsForward& job) {
  const Orientation chain(job.jacobian);
  with_real(chain.network.dtype, [&](auto real) {
    using T = decltype(real);
    const auto tasks = Tasks::balanced(context, job.jacobian.rows, chain.row_cost());
    const auto emit = [&](int, int64_t first, int source, const Matrix<T>& partials,
                          const T* poison) {
      const Array to = chain.partials_array(job.partials, source, first, partials.rows);
      write_rows(partials, to, 0, partials.rows);
      for (int r = 0; r < partials.rows; ++r) {
        for (int sink = 0; std::isnan(poison[r]) && sink < chain.sinks; ++sink) {
          write_element(to.data, to.dtype, to.offset + r * to.row_stride + sink * to.col_stride,
                        poison[r]);
        }
      }
    };
    sweep_rows<T>(context, chain, tasks, job.x, nullptr, emit);
  });
}

template <>
void run(const Context& context, const PartialsBackward& job) {
  const Orientation chain(job.jacobian);
  const DType dtype = chain.network.dtype;
  const int64_t size = int64_t{chain.sources} * chain.sinks;
  with_real(dtype, [&](auto real) {
    using T = decltype(real);
    const auto upstream = [&](int64_t row, int64_t position) {
      return read_element<T>(job.upstream, dtype, row * size + position);
    };
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < job.jacobian.rows; ++row) {
      int64_t i = 0;
      while (i < size && upstream(row, i) == 0) ++i;
      if (i < size) rows.push_back(row);
    }
    const auto seed = [&](int64_t row, int source, const Matrix<T>& seeds, int tile_row) {
      bool any = false;
      for (int sink = 0; sink < chain.sinks; ++sink) {
        any |= (*seeds.at(tile_row, sink) = upstream(row, chain.position(source, sink))) != 0;
      }
      return any;
    };
    backpropagate<T>(context, chain, rows, seed);
  });
}

}  // namespace monofast::MONOFAST_ISA
