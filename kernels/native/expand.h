// Offer each beam its likeliest legal tokens, and those of the phrases that it wants. The reference is
// search/expand.py.
#pragma once
#include "scan.h"
#include "state.h"

// Returns the two parts of NextTokens, an Offer [R, K, width] with nothing in it yet, and `faulty`.
inline Arg empty_offer(Arg args) {
  const Matcher& matcher = unbound<Matcher>(args[0]);
  const MatchState state = MatchState::of(args[1]);
  const i64 R = state.carry.shape[0], K = state.carry.shape[1], width = args[2].integer();
  const auto starts = empty<i64>(R, K, matcher.n_spellings), continues = empty<i64>(R, K, matcher.n_spellings);
  for (i64 row = 0; row < R * K; row++) {
    i64 s = 0;
    for (const NextToken& next : matcher.next_tokens(state, row / K, row % K))
      starts[row / K][row % K][s] = next.start, continues[row / K][row % K][s++] = next.continues;
  }
  return tuple(tuple(starts, continues),
               tuple(full<i64>(0, R, K, width), full<float>(-INFINITY, R, K, width), full<float>(0, R, K, width)),
               full(false, R, 1));
}

// An offer's columns are the likeliest tokens, the required, a forced end id if there is one, and near a baseline the
// model's first choice.
struct Shortlist {
  const Matcher& matcher;
  Arg layout, settings, special, state, wanted, offer;
  i64 n_required;

  i64 k = layout["tokens_per_beam"].integer(), ngram = layout["no_repeat_ngram_size"].integer();
  i64 forced_end = layout["forced_end"].given() ? layout["forced_end"].integer() : -1;
  bool sampled = layout["do_sample"].truth(), constrained = !layout["unconstrained"].truth(),
       has_first_choice = layout["objective"]["changes_scores"].truth();
  Tensor<i64, 1> length = by_task<i64>(state["length"]), least = by_task<i64>(settings["min_new_tokens"]),
                 maximum = by_task<i64>(settings["max_new_tokens"]);
  Tensor<float, 1> temperature = by_task<float>(settings["temperature"]), top_p = by_task<float>(settings["top_p"]);
  Tensor<i64, 2> prompts = settings["history"];
  Tensor<i64, 1> eos_ids = special["eos_ids"];
  Tensor<bool, 1> blocked = special["blocked"];
  MatchState match = MatchState::of(state["beams"]["match"]);
  Tensor<i64, 3> written = state["beams"]["tokens"], starts = wanted["starts"], continues = wanted["continues"],
                 tokens = offer["tokens"];
  Tensor<float, 3> scores = offer["scores"], logprobs = offer["logprobs"];

  // End ids while it is too early, and tokens that would repeat an n-gram.
  std::vector<i64> forbidden(i64 r, i64 h) const {
    std::vector<i64> found, text;
    if (match.met[r][h].contains(false) || length[r] < least[r])
      for (i64 at = 0; at < eos_ids.size(); at++) found.push_back(eos_ids[at]);
    if (ngram <= 0) return found;
    for (i64 at = prompts.shape[1] - 1; at >= 0; at--)
      if (prompts[r][at] >= 0) text.push_back(prompts[r][at]);
    for (i64 at = 0; at < length[r]; at++) text.push_back(written[r][h][at]);
    for (i64 at = 0; at + ngram <= i64(text.size()); at++)
      if (std::equal(text.end() - (ngram - 1), text.end(), text.begin() + at)) found.push_back(text[at + ngram - 1]);
    return found;
  }

  // Each once, the highest id first.
  std::vector<i64> required(i64 r, i64 h) const {
    std::vector<i64> found;
    for (i64 s = 0; s < matcher.n_spellings; s++) {
      if (starts[r][h][s] >= 0 && matcher.spellings.offered[r][s]) found.push_back(starts[r][h][s]);
      if (continues[r][h][s] >= 0) found.push_back(continues[r][h][s]);
    }
    std::sort(found.rbegin(), found.rend());
    found.resize(std::min<i64>(std::unique(found.begin(), found.end()) - found.begin(), n_required));
    return found;
  }

  void keep_nucleus(i64 r, Tensor<float, 1> top) const {
    std::vector<float> shares(k);
    float total = 0, before = 0;
    for (i64 at = 0; at < k; at++) total += shares[at] = std::exp((top[at] - top[0]) / temperature[r]);
    for (i64 at = 0; at < k; before += shares[at++] / total)
      if (before >= top_p[r]) top[at] = -INFINITY;
  }

  // `changed` is the logits, or else scores that count as they are. Returns whether the model's row was sound.
  bool fill(i64 r, i64 h, Tensor<float, 1> logits, Tensor<float, 1> changed) const {
    const bool raw = changed.data != logits.data, last = forced_end >= 0 && length[r] + 1 == maximum[r];
    Ranked ranked(changed.data, changed.size());
    const float own_lse = ranked.logsumexp(), lse = raw ? Ranked(logits.data, logits.size()).logsumexp() : own_lse;
    const auto own_scores = scores[r][h];
    const auto put = [&](i64 column, i64 token) {
      tokens[r][h][column] = token, logprobs[r][h][column] = normalized(logits[token], lse);
      own_scores[column] = raw ? changed[token] : logprobs[r][h][column];
    };
    const std::vector<i64> closed = forbidden(r, h);
    const auto is_closed = [&](i64 token) { return std::find(closed.begin(), closed.end(), token) != closed.end(); };

    bool first = has_first_choice;
    for (i64 found = 0, token; found < k && (token = ranked.next()) >= 0;) {
      if (blocked[token]) continue;
      if (std::exchange(first, false)) put(own_scores.size() - 1, token);
      if (!is_closed(token) && !(constrained && matcher.banned(match, r, h, token))) put(found++, token);
    }
    if (sampled) keep_nucleus(r, own_scores);
    if (last) {
      for (i64 at = 0; at < k; at++) own_scores[at] = -INFINITY;
      put(k + n_required, forced_end), own_scores[k + n_required] = 0;
    }
    i64 column = k;
    for (const i64 token : last ? std::vector<i64>() : required(r, h)) {
      // A required phrase outranks no_repeat_ngram_size once begun, or a phrase of the prompt could never recur.
      bool barred = blocked[token] || (is_closed(token) && !continues[r][h].contains(token));
      for (i64 at = 0; at < k; at++) barred |= tokens[r][h][at] == token && own_scores[at] != -INFINITY;
      put(column, token);
      if (barred) own_scores[column] = -INFINITY;
      column++;
    }
    return std::isfinite(lse) && !std::isnan(own_lse);
  }
};

// Fills the offer of the beams at `places`, from a chunk of logits.
inline Arg fill_offer(Arg args) {
  const Shortlist shortlist{unbound<Matcher>(args[0]), args[1], args[2], args[3], args[4], args[5], args[6],
                            args[7].integer()};
  const Tensor<bool, 2> faulty = args[8].named("faulty"), active = args[9].named("active");
  const Tensor<i64, 1> places = args[10].named("places");
  const auto logits = Tensor<float, 2>(args[11].named("logits")).dense();
  const auto changed = args[12].object == args[11].object ? logits : Tensor<float, 2>(args[12].named("scores")).dense();
  const i64 K = active.shape[1];
  require(K > 0 && shortlist.k > 0 && shortlist.n_required >= 0, "a search needs beams, and tokens to offer them");
  parallel_for(places.size(), 8.0 * logits.shape[1], [&](i64 row) {
    const i64 r = places[row] / K, h = places[row] % K;
    if (active[r][h] && !shortlist.fill(r, h, logits[row], changed[row]))
      __atomic_store_n(&faulty[r][0], true, __ATOMIC_RELAXED);
  });
  return {Py_None};
}
