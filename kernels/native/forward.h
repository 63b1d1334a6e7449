// A whole forward pass in one call: a list of ops inside one OpenMP region. The reference is in forward.py.
#pragma once
#include "layers.h"
#include "pool.h"

struct OpList {
  std::vector<Op> ops;
  Extent extent;

  OpList(Arg list, i64 output) : extent{output, output} {
    require(output >= 0 && output < INT32_MAX, "the output must begin at a column");
    i64 attentions = 0;
    for (int at = 0; at < list.size(); at++) {
      const Arg op = list[at], kind = op["__class__"]["__name__"];
      if (kind.equals("Embed"))
        ops.push_back(Embed(op, extent));
      else if (kind.equals("Norm"))
        ops.push_back(Norm(op, extent));
      else if (kind.equals("Rotate"))
        ops.push_back(Rotate(op, extent));
      else if (kind.equals("Attend"))
        ops.push_back(Attend(op, extent, attentions++));
      else if (kind.equals("Activate"))
        ops.push_back(Activate(op, extent));
      else if (kind.equals("Copy"))
        ops.push_back(Copy(op, extent));
      else if (kind.equals("Convolve"))
        ops.push_back(Convolve(op, extent));
      else if (kind.equals("Recur"))
        ops.push_back(Recur(op, extent));
      else
        ops.push_back(Linear(op, extent));
    }
  }
};

inline Arg bind_ops(Arg args) {
  return bound([&] { return OpList(args[0], args[1].integer()); });
}

inline std::vector<i64> values_of(Tensor<i64, 1> column) {
  std::vector<i64> values(column.size());
  for (i64 at = 0; at < column.size(); at++) values[at] = column[at];
  return values;
}

// The output's columns after the last op.
inline Arg run_ops(Arg args) {
  const OpList& list = unbound<OpList>(args[0]);
  const Tensor<i64, 2> table = args[1].named("the rows");
  const Arg pools = args[3].named("pool"), rotations = args[4].named("rotations");
  const i64 rows = table.size();
  require(table.shape[1] >= PATH, "the rows lack columns");
  const auto column = [&](i64 at) { return table.column(at); };
  Tensor<i64, 2> path = table;
  path.data += PATH * table.strides[1], path.shape[1] -= PATH;
  const Context own(column(PREFIX_START), column(PREFIX_LENGTH), path, column(LENGTH));
  const Context source(column(SOURCE_START), column(SOURCE_LENGTH), path, column(ZERO));

  // An odd number of cache lines for each row, so that rows do not compete for the same sets of the cache.
  const i64 stride = (parts_of(list.extent.output, 16) | 1) * 16;
  const Scratch activations(rows * stride);
  const auto output = empty<float>(rows, list.extent.width - list.extent.output);
  Pass pass{{activations.data(), rows, list.extent.output, stride},
            rows_of(output),
            rows_of(args[2].named("vectors")),
            values_of(column(TOKEN)),
            values_of(column(POSITION)),
            {},
            {},
            StateRows(args[6].named("states"))};
  require(!pass.vectors.data || pass.vectors.count == rows, "the vectors and the rows differ in number");
  for (int at = 0; at < rotations.size(); at++) pass.rotations.push_back(rows_of(rotations[at]));
  const Rows bias = rows_of(args[5].named("bias"));
  i64 shared_scratch = 0, own_scratch = 0;
  double work = 0;
  for (const Op& any : list.ops) {
    std::visit(
        [&](const auto& op) {
          using Kind = std::decay_t<decltype(op)>;
          op.check(pass);
          if constexpr (std::is_same_v<Kind, Attend>) {
            const bool cross = !op.key.width;
            pass.attentions.emplace_back(cross ? source : own, pools[op.pool], cross ? Rows{} : bias, op.options,
                                         op.query.width, op.key.width);
            own_scratch = std::max(own_scratch, pass.attentions.back().scratch_size());
          } else if constexpr (std::is_same_v<Kind, Linear>) {
            shared_scratch = std::max(shared_scratch, op.scratch_size(rows));
            work += 1.0 * rows * op.x.width * op.out.width;
          }
        },
        any);
  }
  const int threads = threads_for(work / std::max<size_t>(1, list.ops.size()) * 4);
  const Scratch scratch(std::max(shared_scratch, threads * own_scratch));
  pass.scratch = scratch.data();
  on_threads(threads, [&] {
    for (const Op& any : list.ops) std::visit([&](const auto& op) { op.run(pass); }, any);
  });
  return output.source;
}

template <class Kind>
Arg multiply(Rows x, const Kind& matmul) {
  require(x.width == matmul.inputs, "the inputs do not fit the weights");
  const auto out = empty<float>(x.count, matmul.outputs);
  const Rows to = rows_of(out);
  const Scratch scratch(matmul.scratch_size(x.count));
  on_threads(threads_for(1.0 * x.count * matmul.inputs * matmul.outputs),
             [&] { matmul.run(x, to, false, scratch.data()); });
  return out.source;
}

inline Arg linear(Arg args) {
  const Rows x = rows_of(args[0].named("x"));
  return std::visit([&](const auto& matmul) { return multiply(x, matmul); }, matmul_of(args[1]));
}
