// Advance the constraints of many hypotheses by a token each. The reference is BatchMatcher, whose names these are.
// R requests, H hypotheses each.
#pragma once
#include <optional>
#include <utility>

#include "trie.h"

constexpr i64 UNREACHABLE = 1 << 16, OFFERED = 32, FORMULA = 1, STOP = 2;
constexpr int8_t OPENER = 1, ENDING = 2;
constexpr float REPEAT_BIAS = 1;

struct MatchState {
  Tensor<i32, 3> nodes;
  Tensor<i32, 2> carry;
  Tensor<i16, 3> seen;
  Tensor<bool, 3> met;
  Tensor<i16, 3> progress;
  Tensor<bool, 2> opening;
  Tensor<float, 2> earned, credit;

  static MatchState of(Arg a) {
    return {a["nodes"], a["carry"], a["seen"], a["met"], a["progress"], a["opening"], a["earned"], a["credit"]};
  }
};

struct Spellings {
  Arg a;
  Tensor<i64, 3> tokens = a["tokens"];
  Tensor<i64, 2> length = a["length"], clause = a["clause"], flag = a["flag"];
  Tensor<float, 2> weight = a["weight"];
  Tensor<bool, 2> opening = a["opening"], offered = a["offered"];
  Tensor<bool, 3> inside = a["inside"], gap = a["gap"];
};

struct Tables {
  Arg a;
  Spellings spellings{a["spellings"]};
  Tensor<bool, 2> padding = a["padding"], follows = a["follows"];
  Tensor<i64, 2> cost = a["cost"], ending = a["ending"];
  Tensor<bool, 3> negates = a["negates"];
  Tensor<i16, 2> goal = a["goal"];
  Tensor<float, 2> weight = a["weight"];
};

// [R, H x tokens]
struct Match {
  MatchState state;
  Tensor<bool, 2> allowed, can_end, satisfied, stopped;
  Tensor<i64, 2> need;
  Tensor<float, 2> partial;
  Tensor<bool, 2> guided;

  static Match of(Arg a) {
    return {MatchState::of(a["state"]),
            a["allowed"],
            a["can_end"],
            a["satisfied"],
            a["stopped"],
            a["need"],
            a["partial"],
            a["guided"]};
  }
};

struct NextToken {
  i64 start, continues;
};

class Matcher {
  std::vector<std::pair<i64, Automaton>> bans;  // with their columns in MatchState.nodes
  std::optional<Automaton> formula, stop;
  Tensor<i32, 2> token_edges;
  Tensor<int8_t, 1> kinds;
  bool ordered, strict, opens_anywhere;

 public:
  const Tables tables;
  const Spellings spellings = tables.spellings;
  const i64 clauses = tables.padding.shape[1], flags = tables.goal.shape[1], n_spellings = spellings.length.shape[1];

  explicit Matcher(Arg a) : token_edges(a["token_edges"]), kinds(a["kinds"]), tables{a["tables"]} {
    ordered = a["ordered"].truth(), strict = a["strict"].truth(), opens_anywhere = a["opens_anywhere"].truth();
    const Arg automata = a["automata"];
    for (int at = 0; at < automata.size(); at++) {
      const i64 column = automata[at][0].integer();
      const Automaton automaton(automata[at][1]["trie"], automata[at][1]["text"]);
      if (column == FORMULA)
        formula = automaton;
      else if (column == STOP)
        stop = automaton;
      else
        bans.emplace_back(column, automaton);
    }
    require(flags >= clauses && flags >= tables.negates.shape[2], "the tables have too few flags");
  }

  bool banned(const MatchState& state, i64 r, i64 h, i64 token) const {
    for (const auto& [column, automaton] : bans)
      if (automaton.bans(state.nodes[r][h][column], state.carry[r][h], token)) return true;
    return Joined(state.carry[r][h], token_edges[token]).broken;
  }

  std::vector<NextToken> next_tokens(const MatchState& state, i64 r, i64 h) const {
    std::vector<NextToken> next(n_spellings);
    std::vector<char> due(clauses);
    find_due(r, state.met[r][h], due);
    for (i64 s = 0; s < n_spellings; s++) {
      const bool usable = wanted(r, s, due) && (state.opening[r][h] || !spellings.opening[r][s]);
      const i64 progress = state.progress[r][h][s];
      next[s] = {usable ? spellings.tokens[r][s][0] : -1, progress > 0 ? spellings.tokens[r][s][progress] : -1};
    }
    return next;
  }

  // Follows hypothesis h by each of `tokens`, into its columns of `out`.
  void advance(const MatchState& state, i64 r, i64 h, Tensor<i64, 1> tokens, bool track, bool allow_pending,
               const Match& out) const {
    Work work{
        std::vector<i32>(flags), std::vector<i16>(flags), std::vector<i16>(flags), std::vector<char>(clauses), {}};
    if (track) work.next = next_tokens(state, r, h);
    for (i64 at = 0; at < tokens.size(); at++) {
      const i64 token = tokens[at], to = h * tokens.size() + at;
      const auto nodes = out.state.nodes[r][to];
      for (i64 column = 0; column < nodes.size(); column++) nodes[column] = 0;
      Walk last{0, 0, false};
      const auto walk = [&](const Automaton& automaton, i64 column, i64 n) {
        last = automaton.walk(state.nodes[r][h][column], state.carry[r][h], token, n, work.first.data(),
                              work.counts.data());
        nodes[column] = last.node;
        return n ? work.first[0] : NEVER;
      };
      i32 breach = NEVER;  // below AT_END it is for good; at AT_END, one more letter would undo it
      for (const auto& [column, automaton] : bans)
        breach = std::min(breach, walk(automaton, column, std::min<i64>(1, flags)));
      const bool hit_stop = stop && walk(*stop, STOP, std::min<i64>(1, flags)) < AT_END;
      if (formula)
        walk(*formula, FORMULA, flags);
      else
        std::fill(work.counts.begin(), work.counts.end(), 0);
      breach = std::min(breach, count(state.seen[r][h], r, to, work, out));

      const Progress progress = track ? follow(state.progress[r][h], r, to, token, work, out) : Progress{};
      const bool dead = (strict && last.broken) || breach < AT_END, pending = breach == AT_END;
      const bool can_end = !dead && !pending && !(strict && last.carry),
                 satisfied = can_end && !out.state.met[r][to].contains(false);
      out.need[r][to] += (strict && !progress.saved ? last.carry & 3 : 0) - progress.saved;
      out.allowed[r][to] =
          !dead && (!pending || progress.inside || allow_pending) && (!hit_stop || satisfied || progress.guided);
      out.can_end[r][to] = can_end, out.satisfied[r][to] = satisfied, out.stopped[r][to] = hit_stop && satisfied;
      out.partial[r][to] = progress.partial, out.guided[r][to] = progress.guided,
      out.state.credit[r][to] = progress.credit;
      out.state.carry[r][to] = last.carry, out.state.opening[r][to] = opens_anywhere && kinds[token] == OPENER;
    }
  }

 private:
  struct Work {
    std::vector<i32> first;
    std::vector<i16> counts, so_far;  // the second is what would have been seen if the text ended here
    std::vector<char> due;
    std::vector<NextToken> next;
  };

  struct Progress {
    i64 saved = 0;  // tokens, by the spelling that is furthest along
    float partial = 0, credit = 0;
    bool guided = false, inside = false;
  };

  void find_due(i64 r, Tensor<bool, 1> met, std::vector<char>& due) const {
    for (i64 c = 0, offered = 0; c < clauses; c++)
      due[c] =
          !met[c] && (!ordered || !tables.follows[r][c] || met[(c + clauses - 1) % clauses]) && ++offered <= OFFERED;
  }

  bool wanted(i64 r, i64 s, const std::vector<char>& due) const {
    return (due.at(spellings.clause[r][s]) || spellings.weight[r][s] > 0) && spellings.length[r][s] > 0;
  }

  template <class Counts>
  bool holds(i64 r, i64 c, const Counts& counts) const {
    const auto goal = tables.goal[r];
    for (i64 flag = 0; flag < tables.negates.shape[2]; flag++)
      if (tables.negates[r][c][flag] && counts[flag] < goal[flag]) return true;
    return counts[c] >= goal[c] || tables.padding[r][c];
  }

  // Writes seen, met, earned and need from the walk of the formula, and returns its breach.
  i32 count(Tensor<i16, 1> before, i64 r, i64 to, Work& work, const Match& out) const {
    const auto seen = out.state.seen[r][to], goal = tables.goal[r];
    float earned = 0;
    for (i64 flag = 0; flag < flags; flag++) {
      seen[flag] = std::min<i32>(before[flag] + (work.counts[flag] >> 1), goal[flag]);
      const i32 times = work.so_far[flag] = seen[flag] + (work.counts[flag] & 1);
      if (times) earned += tables.weight[r][flag] + std::min(tables.weight[r][flag], REPEAT_BIAS) * (times - 1);
    }
    const auto met_at = [&](i64 c) {  // where in the token
      return before[c] >= goal[c]        ? -1
             : seen[c] >= goal[c]        ? work.first[c]
             : work.so_far[c] >= goal[c] ? AT_END
                                         : NEVER;
    };
    i32 breach = NEVER;
    i64 need = 0;
    for (i64 c = 0; c < clauses; c++) {
      const bool met = out.state.met[r][to][c] = holds(r, c, work.so_far);
      need += met ? seen[c] < goal[c] && tables.ending[r][c] > 0 : tables.cost[r][c] + tables.ending[r][c];
      if (tables.cost[r][c] == UNREACHABLE && tables.negates[r][c].contains(true))  // only its negations can meet it
        breach = std::min(breach, !holds(r, c, seen) ? 0 : met ? NEVER : AT_END);
      if (ordered && tables.follows[r][c] && met_at(c) >= 0 && met_at(c) <= met_at((c + clauses - 1) % clauses))
        breach = std::min(breach, met_at(c));
    }
    out.state.earned[r][to] = earned, out.need[r][to] = need;
    return breach;
  }

  // Writes the progress into each spelling.
  Progress follow(Tensor<i16, 1> before, i64 r, i64 to, i64 token, Work& work, const Match& out) const {
    Progress result;
    const auto after = out.state.progress[r][to];
    for (i64 s = 0; s < n_spellings; s++) {
      i64 progress = token == work.next[s].continues ? before[s] + 1 : token == work.next[s].start;
      if (before[s] && spellings.gap[r][s][before[s]] && kinds[token] == ENDING)
        progress = std::max<i64>(progress, before[s]);
      after[s] = 0;
      if (!progress) continue;
      if (!std::exchange(result.guided, true)) find_due(r, out.state.met[r][to], work.due);
      const i64 length = spellings.length[r][s];
      if (progress >= length || !wanted(r, s, work.due)) continue;
      after[s] = progress, result.inside |= spellings.inside[r][s][progress];
      const float share = float(progress) / length, weight = spellings.weight[r][s];
      if (weight != 0) {
        const bool again = out.state.seen[r][to][spellings.flag[r][s]] > 0;
        result.credit = std::max(result.credit, share * (again ? std::min(weight, REPEAT_BIAS) : weight));
      } else {
        result.partial = std::max(result.partial, share);
        result.saved = std::max(result.saved, tables.cost[r][spellings.clause[r][s]] - length + progress);
      }
    }
    return result;
  }
};

// Reads a matcher's tensors once, for all later calls.
inline Arg bind_matcher(Arg args) {
  return bound([&] { return Matcher(args[0]); });
}

inline Arg advance(Arg args) {
  const Matcher& matcher = unbound<Matcher>(args[0]);
  const MatchState state = MatchState::of(args[1]);
  const Tensor<i64, 3> tokens = args[2].named("tokens");
  const bool track = args[3].truth(), allow_pending = args[4].truth();
  const i64 R = tokens.shape[0], H = tokens.shape[1], n = H * tokens.shape[2];
  const auto flag = [&] { return empty<bool>(R, n); };
  const MatchState after{empty<i32>(R, n, state.nodes.shape[2]),
                         empty<i32>(R, n),
                         empty<i16>(R, n, matcher.flags),
                         empty<bool>(R, n, matcher.clauses),
                         empty<i16>(R, n, track ? matcher.n_spellings : 0),
                         flag(),
                         empty<float>(R, n),
                         empty<float>(R, n)};
  const Match out{after, flag(), flag(), flag(), flag(), empty<i64>(R, n), empty<float>(R, n), flag()};
  parallel_for(R * H, 3 * WALK_WORK * tokens.shape[2], [&](i64 at) {
    matcher.advance(state, at / H, at % H, tokens[at / H][at % H], track, allow_pending, out);
  });
  return tuple(
      tuple(after.nodes, after.carry, after.seen, after.met, after.progress, after.opening, after.earned, after.credit),
      out.allowed, out.can_end, out.satisfied, out.stopped, out.need, out.partial, out.guided);
}
