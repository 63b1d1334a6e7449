// The slots of the KV pool. The references are KVPool.retain and KVPool.extend.
#pragma once
#include "binding.h"

// The columns of a pass's table, as in forward.py.
enum : i64 { PREFIX_START, PREFIX_LENGTH, SOURCE_START, SOURCE_LENGTH, LENGTH, POSITION, TOKEN, ZERO, PATH };

// A tensor with all but its last N - 1 dimensions taken as one.
template <class T, int N>
Tensor<T, N> flat(Arg arg) {
  if (!arg.given() || arg.borrow().ndim == N) return arg;
  Tensor<T, N + 1> whole = arg;
  if (whole.shape[0] > 1 && whole.strides[0] != whole.shape[1] * whole.strides[1]) whole = arg.contiguous();
  Tensor<T, N> rows;
  rows.data = whole.data, rows.source = arg;
  for (int d = 0; d < N; d++) rows.shape[d] = whole.shape[d + 1], rows.strides[d] = whole.strides[d + 1];
  rows.shape[0] *= whole.shape[0];
  if (whole.shape[1] == 1) rows.strides[0] = whole.strides[0];
  return rows;
}

inline Arg empty_like(Arg arg) {
  const dlpack::Tensor like = arg.borrow();
  return allocate(like.type, like.ndim, like.shape);
}

// Takes (path, length or None, alive) for each kind of row that keeps its slots. Returns the number of slots in use,
// and a list that has the free ones from that place on.
inline Arg free_slots(Arg args) {
  const Arg kept = args[0];
  const i64 slots = args[1].integer();
  const auto free = empty<i64>(slots);
  std::vector<char> taken(slots);
  for (int at = 0; at < kept.size(); at++) {
    const auto path = flat<i64, 2>(kept[at]["path"]);
    const auto length = flat<i64, 1>(kept[at]["length"]);
    const auto alive = flat<bool, 1>(kept[at]["alive"]);
    for (i64 row = 0; row < path.size(); row++) {
      const auto steps = path[row];
      const i64 n = !alive[row] ? 0 : length.given() ? std::min(length[row], steps.size()) : steps.size();
      for (i64 step = 0; step < n; step++)
        if (steps[step] >= 0) taken.at(steps[step]) = true;
    }
  }
  const i64 used = std::count(taken.begin(), taken.end(), true);
  for (i64 slot = 0, place = used; slot < slots; slot++)
    if (!taken[slot]) free[place++] = slot;
  return tuple(full<i64>(used, 1), free);
}

// Gives each active row a slot. Returns the paths, their lengths, the places and table of the pass, and the slots in
// use.
inline Arg append_slots(Arg args) {
  const auto prompt = flat<i64, 1>(args[0]["prompt"]), length = flat<i64, 1>(args[0]["length"]);
  const auto known = flat<i64, 1>(args[2].named("known")), tokens = flat<i64, 1>(args[3].named("tokens"));
  const auto path = flat<i64, 2>(args[0]["path"]), paths = flat<i64, 2>(empty_like(args[0]["path"]));
  const auto active = flat<bool, 1>(args[1].named("active"));
  const Tensor<i64, 2> spans = args[5].named("spans");
  const Tensor<i64, 1> free = args[6].named("the free slots"), before = args[7].named("used");
  const i64 rows = path.size(), depth = path.shape[1], count = std::min(args[4].integer(), rows);
  const auto table = full<i64>(0, count, PATH + depth);
  const auto lengths = flat<i64, 1>(empty_like(args[0]["length"])), places = empty<i64>(count);
  const auto fresh = [&](i64 row) { return active[row] && !(known.given() && known[row] >= 0); };
  i64 used = before[0], listed = 0;
  for (i64 row = 0; row < rows; row++) {
    copy_row(paths[row], path[row]);
    if (active[row]) paths[row][std::min(length[row], depth - 1)] = fresh(row) ? free[used++] : known[row];
    lengths[row] = length[row] + active[row];
  }
  for (const bool runs : {true, false}) {  // idle rows fill the pass up
    for (i64 row = 0; row < rows && listed < count; row++) {
      if (fresh(row) != runs) continue;
      const auto entry = table[listed];
      places[listed++] = row;
      std::copy_n(paths[row].data, depth, entry.data + PATH);
      if (!runs) continue;
      for (i64 at = PREFIX_START; at <= SOURCE_LENGTH; at++) entry[at] = spans[prompt[row]][at];
      entry[LENGTH] = lengths[row], entry[POSITION] = entry[PREFIX_LENGTH] + length[row];
      entry[TOKEN] = tokens.given() ? tokens[row] : 0;
    }
  }
  return tuple(paths, lengths, places, table, full<i64>(used, 1));
}
