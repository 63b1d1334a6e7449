// The search's named tuples, of search/state.py and search/settings.py. R tasks, K beams and n candidates each.
#pragma once
#include "matcher.h"

constexpr i64 EMPTY = 1 << 20;

// A value for each task, from [R, 1].
template <class T>
Tensor<T, 1> by_task(Arg arg) {
  return Tensor<T, 2>(arg).column(0);
}

struct Text {
  Tensor<i64, 3> tokens;
  Tensor<float, 3> logprobs;

  static Text of(Arg a) { return {a["tokens"], a["token_logprobs"]}; }
  static Text like(const Text& other, i64 rows) {
    const auto [R, _, T] = other.tokens.shape;
    return {empty<i64>(R, rows, T), empty<float>(R, rows, T)};
  }

  void copy(i64 r, i64 to, const Text& other, i64 from) const {
    copy_row(tokens[r][to], other.tokens[r][from]), copy_row(logprobs[r][to], other.logprobs[r][from]);
  }

  void write(i64 r, i64 row, i64 at, i64 token, float logprob) const {
    at = std::min(at, tokens.shape[2] - 1);
    tokens[r][row][at] = token, logprobs[r][row][at] = logprob;
  }
};

struct Candidates {
  Arg a;
  Tensor<bool, 2> valid = a["valid"], ends = a["ends"];
  Tensor<i64, 2> token = a["token"], unmet = a["unmet"];
  Tensor<float, 2> token_logprob = a["token_logprob"], total = a["total"], verdict = a["verdict"],
                   partial = a["match"]["partial"];
};

inline float mixed(float alpha, float logprob, float verdict) { return alpha * logprob + (1 - alpha) * verdict; }
