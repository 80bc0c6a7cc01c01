// A constraint's whole term on a plain MLP as one call each way. It runs the same jobs as the
// separate entry points, but keeps what passes between them in one tape, since allocating a tensor
// costs as much as one of these jobs does.
#pragma once

#include "binding/constraint.h"
#include "binding/network.h"

namespace monofast::binding {

// The tensors and settings of a constraint, in the order of `Term` in monofast/ops/term.py.
struct TermArguments {
  py::handle mu, first_mu, t, box, pinned, scale, counter, ledger, features, slots, columns, signs;
  std::vector<int> sources;
  int n_probes;
  double alpha;

  explicit TermArguments(const py::tuple& term) {
    size_t i = 0;
    for (py::handle* tensor : {&mu, &first_mu, &t, &box, &pinned, &scale, &counter, &ledger,
                               &features, &slots, &columns, &signs}) {
      *tensor = term[i++];
    }
    sources = term[i++].cast<std::vector<int>>();
    n_probes = small_size(term[i++].cast<int>(), "n_probes");
    alpha = term[i++].cast<double>();
  }
};

// The hinge on the probes, and where its arrays lie in the tape.
struct TermTape {
  HingeForward hinge;
  void *probes, *extent, *gain, *weights, *grad_hinge;
  int cells;

  TermTape(Call& call, Network network, const TermArguments& term) {
    const int groups = small_size(term.sources.size(), "sources");
    cells = small_size(numel_of(term.mu), "mu");
    hinge.jacobian =
        read_jacobian(call, std::move(network), int64_t{groups} * term.n_probes, term.features);
    hinge.constraints = read_constraints(call, hinge.jacobian, cells, term.slots, term.signs);
    require(hinge.constraints.groups == groups, "mu", "has the wrong size");
    hinge.t = call.input(term.t, "t", real(), cells);
  }

  DType real() const { return real_dtype(hinge.jacobian.network.dtype); }

  // Lays the arrays out from `base`, and returns the bytes that they take.
  int64_t place(void* base) {
    const Network& network = hinge.jacobian.network;
    const int64_t rows = hinge.jacobian.rows;
    int64_t size = 0;
    const auto next = [&](int64_t count, DType dtype) {
      const int64_t offset = std::exchange(size, size + round_up(count * size_of(dtype), 16));
      return base ? static_cast<void*>(static_cast<char*>(base) + offset) : nullptr;
    };
    hinge.x = probes = next(rows * network.inputs(), network.dtype);
    hinge.jacobian.masks = static_cast<uint64_t*>(next(mask_words(hinge.jacobian), DType::kInt64));
    hinge.constraints.active =
        static_cast<uint8_t*>(next(saved_rows(rows) * hinge.constraints.count, DType::kUInt8));
    hinge.constraints.gain = gain = next(hinge.constraints.count, real());
    hinge.y = next(rows * network.outputs(), real());
    hinge.hinge = next(cells, real());
    hinge.rates = next(2 * cells, real());
    weights = next(cells, real());
    grad_hinge = next(cells, real());
    extent = next(2 * int64_t{network.inputs()}, real());
    return size;
  }

  void read(const Call& call, py::handle tape) {
    place(call.array(tape, "tape", DType::kUInt8, place(nullptr)));
  }
};

// Writes `value` and returns the tape.
inline py::object term_forward(const Launch& launch, Items parameters, Items slopes, py::handle x,
                               const py::tuple& arguments, py::handle value) {
  Call call(launch, x);
  const TermArguments term(arguments);
  TermTape at(call, read_network(call, parameters, slopes), term);
  DrawProbes draw = read_draw(call, x, term.box, term.pinned, term.counter, term.features,
                              term.columns, term.signs, term.sources, term.n_probes);
  const Network& network = at.hinge.jacobian.network;
  require(draw.dtype == network.dtype && draw.inputs == network.inputs(), "x", "does not fit");

  const py::object tape = term.pinned.attr("new_empty")(at.place(nullptr));
  at.read(call, tape);
  draw.probes = at.probes, draw.extent = at.extent, draw.gain = at.gain;
  LagrangianTerm sum = read_term(call, term.mu, term.first_mu, term.t, term.alpha, value);
  require(sum.real == at.real(), "mu", "has the wrong dtype");
  sum.hinge = at.hinge.hinge, sum.active = at.hinge.rates, sum.weights = at.weights;
  call.run(draw, at.hinge, sum);
  return tape;
}

inline void term_backward(const Launch& launch, Items parameters, Items slopes, py::handle tape,
                          const py::tuple& arguments, double box_decay, py::handle upstream,
                          Items grads) {
  Call call(launch, upstream);
  const TermArguments term(arguments);
  TermTape at(call, read_network(call, parameters, slopes, grads), term);
  at.read(call, tape);
  const Network& network = at.hinge.jacobian.network;
  RecordPass record = read_record(call, {at.cells, network.outputs(), network.inputs()}, at.real(),
                                  upstream, term.scale, box_decay, term.ledger);
  record.rows = term.n_probes;
  record.hinge = at.hinge.hinge, record.rates = at.hinge.rates, record.y = at.hinge.y;
  record.weights = at.weights, record.extent = at.extent, record.grad_hinge = at.grad_hinge;
  call.run(record,
           HingeBackward{std::move(at.hinge.jacobian), at.hinge.constraints, at.grad_hinge});
}

inline void bind_term(py::module_& module) {
  module.def("term_forward", term_forward);
  module.def("term_backward", term_backward);
}

}  // namespace monofast::binding
