// Add the candidates that end here to the finished outputs. The reference is in search/selection.py.
#pragma once
#include "select.h"
#include "state.h"

// Returns the parts of Finished, or None if no candidate ends.
inline Arg finish(Arg args) {
  const Arg settings = args[0], state = args[1], old = state["finished"];
  const Tensor<bool, 2> valid = args[2]["valid"], ends = args[2]["ends"];
  const i64 R = valid.shape[0], n = valid.shape[1];
  bool any = false;
  for (i64 i = 0; i < R * n; i++) any |= valid[i / n][i % n] && ends[i / n][i % n];
  if (!any) return {Py_None};

  const Candidates candidates{args[2]};
  const Tensor<float, 2> rank = args[3].named("rank"), old_score = old["score"];
  const Tensor<i64, 2> old_unmet = old["unmet"], old_length = old["length"];
  const Tensor<bool, 3> old_met = old["met"], their_met = args[2]["match"]["state"]["met"];
  const auto written = by_task<i64>(state["length"]), maximum = by_task<i64>(settings["max_new_tokens"]),
             counted = by_task<i64>(settings["counted"]);
  const auto alpha = by_task<float>(settings["alpha"]), penalty = by_task<float>(settings["length_penalty"]);
  const i64 places = old_score.shape[1];
  const Text old_text = Text::of(old), beams = Text::of(state["beams"]), text = Text::like(old_text, places);
  const auto unmet = empty<i64>(R, places), length = empty<i64>(R, places);
  const auto score = empty<float>(R, places);
  const auto met = empty<bool>(R, places, old_met.shape[2]);

  struct Output {
    i64 unmet, origin;  // the second is an old place, or ~column
    float score;
  };
  parallel_for(R, 200.0 * n, [&](i64 r) {
    std::vector<Output> outputs;
    for (i64 place = 0; place < places; place++) outputs.push_back({old_unmet[r][place], place, old_score[r][place]});
    const auto contender = [&](i64 i) {
      return valid[r][i] && (!candidates.unmet[r][i] || written[r] + 1 == maximum[r]) ? rank[r][i] : -INFINITY;
    };
    const float divisor = std::pow(float(written[r] + 1 + counted[r]), penalty[r]);
    for (const auto& [round, i, value] : round_robin(n, places, contender, [](i64) { return 0; }))
      if (ends[r][i])
        outputs.push_back(
            {candidates.unmet[r][i], ~i, mixed(alpha[r], candidates.total[r][i], candidates.verdict[r][i]) / divisor});
    std::stable_sort(outputs.begin(), outputs.end(), [](const Output& a, const Output& b) {
      return a.unmet != b.unmet ? a.unmet < b.unmet : a.score > b.score;
    });
    for (i64 place = 0; place < places; place++) {
      const i64 origin = outputs[place].origin, i = ~origin;
      unmet[r][place] = outputs[place].unmet, score[r][place] = outputs[place].score;
      length[r][place] = origin >= 0 ? old_length[r][origin] : written[r] + 1;
      copy_row(met[r][place], origin >= 0 ? old_met[r][origin] : their_met[r][i]);
      text.copy(r, place, origin >= 0 ? old_text : beams, origin >= 0 ? origin : i * beams.tokens.shape[1] / n);
      if (origin < 0) text.write(r, place, written[r], candidates.token[r][i], candidates.token_logprob[r][i]);
    }
  });
  return tuple(unmet, score, length, text.tokens, text.logprobs, met);
}
