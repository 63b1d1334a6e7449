// Matrices for the vector code, which checks their sizes once and then goes by pointer.
#pragma once
#include "simd.h"

// Activations, [rows, width] float32.
struct Rows {
  float* data = nullptr;
  i64 count = 0, width = 0, stride = 0;

  float* operator[](i64 row) const { return data + row * stride; }
  Rows columns(i64 start, i64 size) const { return {data + start, count, size, stride}; }
};

inline Rows rows_of(const Tensor<float, 2>& any) {
  const auto x = any.dense();
  return {x.data, x.shape[0], x.shape[1], x.strides[0]};
}

// None, or `size` floats.
inline const float* vector_of(Arg arg, i64 size) {
  return arg.given() ? Tensor<float, 1>(arg).dense().shaped({size}).data : nullptr;
}

// Weights or embeddings, [rows, width] in float32, bfloat16 or float16.
struct Weights {
  dlpack::Type type = type_of<float>();
  const void* data = nullptr;
  i64 count = 0, width = 0, stride = 0;

  // Calls `use` with the data as a pointer of its type.
  template <class Use>
  void visit(Use use) const {
    if (type == type_of<bfloat16>()) return use(static_cast<const bfloat16*>(data));
    if (type == type_of<float16>()) return use(static_cast<const float16*>(data));
    use(static_cast<const float*>(data));
  }

  explicit Weights(Arg arg) {
    if (!arg.given()) return;
    type = arg.borrow().type;
    visit([&](auto* like) {
      const auto w = Tensor<std::decay_t<decltype(*like)>, 2>(arg).dense();
      data = w.data, count = w.shape[0], width = w.shape[1], stride = w.strides[0];
    });
  }

  // The floats of a row from `column` on, filled up with zeros.
  Floats read(i64 row, i64 column) const {
    Floats x;
    visit([&](auto* first) { x = widen_up_to(first + row * stride + column, width - column); });
    return x;
  }
};

// Calls `use` with `count`, from 1 to MAX, as a constant.
template <int MAX, class Use>
[[gnu::always_inline]] inline void with_constant(i64 count, Use use) {
  if constexpr (MAX > 1)
    if (count < MAX) return with_constant<MAX - 1>(count, use);
  use(std::integral_constant<int, MAX>{});
}
