// Grouped top-k: fill a beam round-robin from groups of candidates. The reference is in select.py.
#pragma once
#include <cmath>
#include <unordered_map>

#include "threads.h"

struct Choice {
  i64 round, column;
  float score;
};

// At most `k` of `n` columns, in the order in which they are taken. A score of NaN or -inf never is.
template <class Score, class Group>
std::vector<Choice> round_robin(i64 n, i64 k, Score score, Group group) {
  std::vector<Choice> choices;
  for (i64 column = 0; column < n; column++)
    if (const float value = score(column); value > -INFINITY) choices.push_back({0, column, value});
  const auto sooner = [](const Choice& a, const Choice& b) {
    return a.round != b.round ? a.round < b.round : a.score != b.score ? a.score > b.score : a.column < b.column;
  };
  std::sort(choices.begin(), choices.end(), sooner);
  std::unordered_map<i64, i64> members;
  for (Choice& choice : choices) choice.round = members[group(choice.column)]++;
  std::sort(choices.begin(), choices.end(), sooner);
  choices.resize(std::min<size_t>(choices.size(), k));
  return choices;
}

// Of the masks `valid` and `ends`, both or neither are None. Only columns that are valid and do not end are taken.
inline Arg grouped_topk(Arg args) {
  const Tensor<float, 2> scores = args[0].named("scores");
  const Tensor<i64, 2> groups = args[1].named("groups");
  const Tensor<bool, 2> valid = args[3].named("valid"), ends = args[4].named("ends");
  const i64 rows = scores.shape[0], n = scores.shape[1], k = args[2].integer();
  const auto columns = full<i64>(-1, rows, k), rounds = full<i64>(-1, rows, k);
  parallel_for(rows, 200.0 * n, [&](i64 row) {
    const auto score = [&](i64 at) {
      return valid.given() && (!valid[row][at] || ends[row][at]) ? -INFINITY : scores[row][at];
    };
    i64 place = 0;
    for (const Choice& choice : round_robin(n, k, score, [&](i64 at) { return groups[row][at]; }))
      columns[row][place] = choice.column, rounds[row][place++] = choice.round;
  });
  return tuple(columns, rounds);
}
