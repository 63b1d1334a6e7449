// From the match of each offered token to a ranked candidate. The references are search/match.py and search/ranking.py.
#pragma once
#include <cmath>

#include "state.h"

// `stops` is None, or the candidates that a caller's criteria end. `reserved` tokens are kept free at the end.
// Returns valid, token, token_logprob, total, verdict, ends, group, unmet, and the rank without a sample's noise.
inline Arg rank_candidates(Arg args) {
  const Matcher& matcher = unbound<Matcher>(args[0]);
  const Arg settings = args[1], beams = args[2]["beams"], offer = args[3];
  const Match match = Match::of(args[4]);
  const Tensor<i64, 1> eos_ids = args[5].named("eos_ids"), labels = args[6].named("labels");
  const Tensor<bool, 2> stops = args[7].named("stops");
  const i64 reserved = args[8].integer();
  const bool constrained = args[9].truth();

  const auto written = by_task<i64>(args[2]["length"]), maximum = by_task<i64>(settings["max_new_tokens"]);
  const auto least = by_task<i64>(settings["min_new_tokens"]), behind = by_task<i64>(settings["max_clauses_behind"]);
  const auto alpha = by_task<float>(settings["alpha"]), reward = by_task<float>(settings["clause_reward"]),
             partial_weight = by_task<float>(settings["partial_weight"]);
  const auto groups_started = by_task<bool>(settings["groups_started"]);
  const Tensor<float, 2> totals = beams["total"], verdicts = beams["verdict"], earned = beams["match"]["earned"],
                         credit = beams["match"]["credit"];
  const Tensor<i64, 3> tokens = offer["tokens"];
  const Tensor<float, 3> scores = offer["scores"], logprobs = offer["logprobs"];
  const i64 R = tokens.shape[0], width = tokens.shape[2], n = tokens.shape[1] * width;
  const auto valid = empty<bool>(R, n), ends = empty<bool>(R, n);
  const auto token = empty<i64>(R, n), group = empty<i64>(R, n), unmet = empty<i64>(R, n);
  const auto logprob = empty<float>(R, n), total = empty<float>(R, n), verdict = empty<float>(R, n),
             rank = empty<float>(R, n);
  const Spellings& spellings = matcher.spellings;

  parallel_for(R, 200.0 * n, [&](i64 r) {
    const i64 length = written[r] + 1, remaining = maximum[r] - length;
    std::vector<i64> shortfall(n);
    i64 least_shortfall = INT64_MAX, fewest_unmet = matcher.clauses;
    for (i64 i = 0; i < n; i++) {
      const i64 h = i / width;
      token[r][i] = tokens[r][h][i % width], logprob[r][i] = logprobs[r][h][i % width], verdict[r][i] = verdicts[r][h];
      const bool closes = eos_ids.contains(token[r][i]) || (stops.given() && stops[r][i]),
                 satisfied = match.satisfied[r][i];
      ends[r][i] = closes || match.stopped[r][i] || !remaining;
      const float bias =
          match.state.earned[r][i] + match.state.credit[r][i] * !ends[r][i] - (earned[r][h] + credit[r][h]);
      total[r][i] = totals[r][h] + scores[r][h][i % width] + bias;
      valid[r][i] = total[r][i] > -INFINITY && match.allowed[r][i] && (satisfied || !closes) &&
                    (match.can_end[r][i] || remaining) && !(match.stopped[r][i] && length < least[r]);

      uint64_t label = 0;
      i64 met = 0;
      for (i64 c = 0; c < matcher.clauses; c++)
        if (match.state.met[r][i][c]) label += labels[c], met++;
      bool under_way = false;
      for (i64 s = 0; match.guided[r][i] && s < matcher.n_spellings; s++)
        under_way |=
            match.state.progress[r][i][s] > 0 &&
            ((matcher.tables.cost[r][spellings.clause[r][s]] > 1 && groups_started[r]) || spellings.weight[r][s] > 0);
      group[r][i] = label + (uint64_t(under_way) << 62), unmet[r][i] = matcher.clauses - met;

      const float partial = match.partial[r][i], score = mixed(alpha[r], total[r][i], verdict[r][i]);
      rank[r][i] = (score - reward[r] * (unmet[r][i] - (partial > 0))) / length + partial_weight[r] * partial;
      shortfall[i] = remaining ? std::max<i64>(0, match.need[r][i] - (remaining - reserved))
                               : (satisfied && match.need[r][i] > 0) - 2 * met;
      if (valid[r][i]) least_shortfall = std::min(least_shortfall, shortfall[i]);
    }
    if (!constrained) return;
    // Keep those that can still finish in time; if none can, those that come closest.
    for (i64 i = 0; i < n; i++)
      if (valid[r][i] &= shortfall[i] == least_shortfall) fewest_unmet = std::min(fewest_unmet, unmet[r][i]);
    for (i64 i = 0; i < n; i++) valid[r][i] &= unmet[r][i] <= fewest_unmet + behind[r];
  });
  return tuple(valid, token, logprob, total, verdict, ends, group, unmet, rank);
}
