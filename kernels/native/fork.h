// Make the selected candidates the beams, and end those that can no longer win. The reference is search/fork.py.
#pragma once
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>

#include "state.h"

constexpr i64 FREE_TOKENS = 6;

// From each tensor [R, any, ...] of a tuple, the rows `columns` [R, K] / `divisor`. Column -1 is read as 0.
inline Arg take(Arg parts, const Tensor<i64, 2>& columns, i64 divisor = 1) {
  const Arg taken{hold(PyTuple_New(parts.size()))};
  for (int at = 0; at < parts.size(); at++) {
    const dlpack::Tensor lent = parts[at].borrow();
    require(lent.ndim >= 2 && lent.shape[0] == columns.shape[0], "a part of the state has the wrong shape");
    const bool dense = lent.ndim == 2 || (lent.ndim == 3 && lent.strides[2] == 1);
    const dlpack::Tensor from = dense ? lent : parts[at].contiguous().borrow();
    std::vector<i64> shape(from.shape, from.shape + from.ndim);
    const i64 item = from.type.bits / 8, rows = std::exchange(shape[1], columns.shape[1]);
    const i64 bytes = std::accumulate(shape.begin() + 2, shape.end(), item, std::multiplies{});
    const i64 strides[] = {from.strides[0], from.strides[1]};
    const Arg part = allocate(from.type, from.ndim, shape.data());
    char* to = static_cast<char*>(part.borrow().data);
    for (i64 r = 0; r < shape[0] && bytes; r++) {
      for (i64 k = 0; k < shape[1]; k++, to += bytes) {
        const i64 row = std::max<i64>(0, columns[r][k]) / divisor;
        if (row >= rows) bad_index(parts.name, row, rows);
        std::memcpy(to, static_cast<char*>(from.data) + (r * strides[0] + row * strides[1]) * item, bytes);
      }
    }
    PyTuple_SetItem(taken.object, at, Py_NewRef(part.object));
  }
  return taken;
}

// When a task's search is over, and which of its beams trail.
struct Stopping {
  Arg settings, finished;
  Tensor<float, 1> penalty = by_task<float>(settings["length_penalty"]),
                   margin = by_task<float>(settings["scorer_margin"]);
  Tensor<i64, 1> maximum = by_task<i64>(settings["max_new_tokens"]), counted = by_task<i64>(settings["counted"]),
                 needed = by_task<i64>(settings["outputs_needed"]);
  Tensor<bool, 1> never_early = by_task<bool>(settings["never_stop_early"]),
                  only_fall = by_task<bool>(settings["scores_only_fall"]);
  Tensor<bool, 1> when_full = by_task<bool>(settings["stop_when_full"]),
                  drop_trailing = by_task<bool>(settings["drop_trailing"]);
  Tensor<i64, 2> unmet = finished["unmet"];
  Tensor<float, 2> score = finished["score"];

  float over_length(i64 r, float logprob, i64 length) const {
    return logprob / std::pow(float(length + counted[r]), penalty[r]);
  }

  bool settled(i64 r, float best, i64 length) const {
    const i64 last = score.shape[1] - 1;
    const bool full = unmet[r][last] < EMPTY;
    if (when_full[r]) return full;
    if (full && over_length(r, best, never_early[r] && penalty[r] > 0 ? maximum[r] : length) <= score[r][last])
      return true;
    return only_fall[r] &&
           over_length(r, best, penalty[r] > 0 ? maximum[r] : length + 1) < score[r][needed[r] - 1] - margin[r];
  }

  bool trails(i64 r, float hope, i64 length) const {
    return drop_trailing[r] && over_length(r, hope, length + FREE_TOKENS * (penalty[r] > 0)) < score[r][needed[r] - 1];
  }
};

// `rollout` may be None. Returns the first six parts of Beams, its other three as tuples, length and
// faulty.
inline Arg fork_beams(Arg args) {
  const Arg settings = args[0], state = args[1], expansion = args[2], rollout = args[5];
  const Candidates candidates{args[3]};
  const Tensor<float, 2> rank = args[4].named("rank");
  const Stopping stopping{settings, args[6]};
  const Tensor<i64, 2> columns = args[7].named("columns");
  const auto written = by_task<i64>(state["length"]);
  const auto was_faulty = by_task<bool>(state["faulty"]), unsound = by_task<bool>(expansion["faulty"]);
  const auto alpha = by_task<float>(settings["alpha"]), reward = by_task<float>(settings["clause_reward"]);
  const i64 R = columns.shape[0], K = columns.shape[1], n = rank.shape[1];
  require(K > 0 && n >= K, "a search needs beams, and a candidate for each");
  const Text before = Text::of(state["beams"]), text = Text::like(before, K);
  const auto alive = empty<bool>(R, K), faulty = empty<bool>(R, 1);
  const auto token = empty<i64>(R, K), length = empty<i64>(R, 1);
  const auto total = empty<float>(R, K), verdict = empty<float>(R, K);

  parallel_for(R, 4.0 * K * before.tokens.shape[2], [&](i64 r) {
    const bool moved = columns[r][0] >= 0;  // a search with nowhere to go keeps its last tokens, for the repair
    length[r][0] = written[r] + moved, faulty[r][0] = was_faulty[r] || unsound[r];
    for (i64 i = 0; i < n; i++) faulty[r][0] |= candidates.valid[r][i] && std::isnan(rank[r][i]);
    float best = -INFINITY;
    for (i64 k = 0; k < K; k++) {
      const i64 i = std::max<i64>(0, columns[r][k]);
      token[r][k] = candidates.token[r][i], verdict[r][k] = candidates.verdict[r][i];
      total[r][k] = candidates.total[r][i];
      text.copy(r, k, before, moved ? i / (n / K) : k);
      if (moved) text.write(r, k, written[r], token[r][k], candidates.token_logprob[r][i]);
      const float score = mixed(alpha[r], total[r][k], verdict[r][k]);
      if (columns[r][k] >= 0) best = std::max(best, score);
      const float hope = score - reward[r] * (candidates.unmet[r][i] - (candidates.partial[r][i] > 0));
      alive[r][k] = columns[r][k] >= 0 && !stopping.trails(r, hope, length[r][0]);
    }
    if (faulty[r][0] || stopping.settled(r, best, length[r][0])) std::fill_n(alive[r].data, K, false);
  });
  return tuple(tuple(alive, token, text.tokens, text.logprobs, total, verdict),
               take(args[3]["match"]["state"], columns), take(expansion["branches"], columns, n / K),
               rollout.given() ? take(rollout, columns) : rollout, length, faulty);
}
