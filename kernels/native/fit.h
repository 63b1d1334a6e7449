// The search for each group's scale and min, when weights are rounded to blocks. The reference is in rounding.py.
#pragma once
#include "matrix.h"
#include "threads.h"

// LANES groups, one in each lane.
struct Groups {
  static constexpr int MAX_SIZE = 32;
  Floats x[MAX_SIZE], weight[MAX_SIZE];
  i64 size;

  struct Fit {
    Floats scale = {}, min = {}, gain = {};  // the last is how much less the squared error is than that of zeros
  };

  // Each margin says how many steps the extremes lie beyond the two ends of the quants, `low` and `high`.
  template <bool WITH_MIN>
  Fit best(float low, float high, Rows margins) const {
    Floats least = {}, most = x[0], weights = {}, xs = {};
    for (i64 i = 0; i < size; i++) {
      least = -larger(-x[i], -least), most = larger(x[i], most);
      weights += weight[i], xs += weight[i] * x[i];
    }
    const Floats peak = -least > most ? least : most, range = WITH_MIN ? most - least : peak;
    Fit best;
    for (i64 at = 0; at < margins.count; at++) {
      const float below = margins[at][0], above = margins[at][1];
      const Floats factor =
          magnitude(range) > 1e-20f ? (WITH_MIN ? high + below + above : low - below) / range : Floats{};
      const Floats shift = WITH_MIN ? -least * factor - below : Floats{};
      Floats qs = {}, squares = {}, products = {};
      for (i64 i = 0; i < size; i++) {
        const Floats near = larger(x[i] * factor + shift, splat(low)), q = rounded(near < high ? near : splat(high));
        const Floats weighted = weight[i] * q;
        qs += weighted, squares += weighted * q, products += weighted * x[i];
      }
      Fit fit{squares > 0 ? products / squares : Floats{}};
      if constexpr (WITH_MIN) {
        const Floats spread = weights * squares - qs * qs, min = (qs * products - squares * xs) / spread;
        const Ints usable = (spread > 1e-4f * weights * squares) & (min > 0);
        fit.scale = usable ? (weights * products - qs * xs) / spread : fit.scale, fit.min = usable ? min : Floats{};
        const Ints level = (squares == 0) & (xs < 0);  // all alike and below 0
        fit.min = level ? -xs / weights : fit.min;
      }
      fit.gain = fit.scale * products - fit.min * xs;
      const Ints better = fit.gain > best.gain;
      best = {better ? fit.scale : best.scale, better ? fit.min : best.min, better ? fit.gain : best.gain};
    }
    return best;
  }
};

// Takes weights and their importance, [groups, size] each, the ends of the quants, and margins [n, 2].
inline Arg fit_scales(Arg args) {
  const Rows x = rows_of(args[0].named("the weights")), importance = rows_of(args[1].named("the importance"));
  const Rows margins = rows_of(args[4].named("the margins"));
  const float low = args[2].real(), high = args[3].real();
  require(x.width > 0 && x.width <= Groups::MAX_SIZE && margins.width == 2,
          "a group is too large, or a margin no pair");
  require(importance.width == x.width && importance.count > 0, "the importance does not fit the weights");
  const auto scales = empty<float>(x.count), mins = empty<float>(x.count);
  parallel_for(parts_of(x.count, LANES), 8.0 * LANES * x.width * margins.count, [&](i64 turn) {
    const i64 first = turn * LANES;
    Groups groups;
    groups.size = x.width;
    for (i64 lane = 0; lane < LANES; lane++) {
      const i64 group = std::min(first + lane, x.count - 1);
      const float *own = x[group], *weight = importance[group % importance.count];
      for (i64 i = 0; i < x.width; i++) groups.x[i][lane] = own[i], groups.weight[i][lane] = weight[i];
    }
    const auto fit = low < 0 ? groups.best<false>(low, high, margins) : groups.best<true>(low, high, margins);
    store_up_to(scales.data + first, x.count - first, fit.scale),
        store_up_to(mins.data + first, x.count - first, fit.min);
  });
  return tuple(scales, mins);
}
