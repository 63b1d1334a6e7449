// Walk a token through an automaton. trie.py has the reference, and explains symbols and the carry.
#pragma once
#include "threads.h"

constexpr i32 PAD = 0xFD, BEFORE = 0xFE, AT_END = 1 << 29, NEVER = 1 << 30;
constexpr i32 REPLACEMENT = 0xFFFD, REPLACEMENT_SYMBOLS = 5, CHAR_SYMBOLS = 6;

// A token's opening bytes, joined to the carry.
struct Joined {
  i32 character = -1, carry;
  bool stray, broken;

  Joined(i32 before, Tensor<i32, 1> edges) {
    const i32 count = edges[0], tail = edges[2], missing = before & 3, size = before >> 2 & 3;
    const i32 taken = std::clamp(count, 0, missing), left = missing - taken;
    const i32 value = uint32_t(before >> 4) << 6 * taken | edges[1] >> 6 * (3 - taken);
    const bool whole = missing && !left;
    const bool valid = whole &&
                       value >= (size == 1   ? 0x80
                                 : size == 2 ? 0x800
                                             : 0x10000) &&
                       value <= 0x10FFFF && value >> 11 != 0x1B;
    const bool invalid = (whole && !valid) || (left && tail >= 0);
    if (valid || invalid) character = valid ? value : REPLACEMENT;
    carry = tail >= 0 ? tail : left ? uint32_t(value) << 4 | size << 2 | left : 0;
    stray = count > missing, broken = invalid || stray || edges[3];
  }
};

struct Walk {
  i32 node, carry;
  bool broken;
};

struct Automaton {
  Tensor<i32, 1> classes, offsets;
  Tensor<i32, 2> edges, token_edges;
  Tensor<bool, 2> flags;
  Tensor<bool, 1> accepts;
  Tensor<uint8_t, 1> symbols;
  Tensor<i64, 1> chars;

  Automaton(Arg trie, Arg text)
      : classes(trie["classes"]),
        offsets(text["offsets"]),
        edges(trie["edges"]),
        token_edges(text["edges"]),
        flags(trie["flags"]),
        accepts(trie["accepts"]),
        symbols(text["symbols"]),
        chars(text["chars"]) {}

  // `first` and `counts` get a value for each of the first `n` flags, as trie_count gives them.
  Walk walk(i32 node, i32 carry, i64 token, i64 n, i32* first, i16* counts) const {
    std::fill_n(first, n, NEVER), std::fill_n(counts, n, 0);
    n = std::min(n, flags.shape[1]);
    const auto feed = [&](i32 symbol, i32 place) {
      node = edges[node][classes[symbol]];
      if (!accepts[node] || symbol == PAD) return;
      for (i64 flag = 0; flag < n; flag++)
        if (flags[node][flag]) first[flag] = std::min(first[flag], place), counts[flag] += 2;
    };
    const Joined joined(carry, token_edges[token]);
    i32 size = 0;
    if (joined.character >= 0) {
      const i64 packed = chars[joined.character];
      size = packed < 0 ? ~packed & 0xFF : CHAR_SYMBOLS;
      for (i32 at = 0; at < size; at++)
        feed(packed < 0 ? symbols[std::min((~packed >> 8) + at, symbols.size() - 1)] : packed >> 8 * at & 0xFF, at);
    }
    const i64 start = offsets[token] + (token_edges[token][0] > 0 && !joined.stray ? REPLACEMENT_SYMBOLS : 0),
              end = offsets[token + 1];
    for (i64 at = start; at < end; at++) feed(symbols[at], std::max(size, CHAR_SYMBOLS) + at - start);
    const auto closes = flags[edges[node][classes[BEFORE]]];
    for (i64 flag = 0; flag < n; flag++)
      if (closes[flag]) first[flag] = std::min(first[flag], AT_END), counts[flag] += 1;
    return {node, joined.carry, joined.broken};
  }

  // Whether the token fires the first flag, now or at a boundary, or breaks the UTF-8.
  bool bans(i32 node, i32 carry, i64 token) const {
    i32 first;
    i16 count;
    return walk(node, carry, token, 1, &first, &count).broken || first != NEVER;
  }
};

constexpr double WALK_WORK = 200;

inline Arg trie_count(Arg args) {
  const Automaton automaton(args[0], args[1]);
  const Tensor<i32, 1> node = args[2].named("node"), carry = args[3].named("carry");
  const Tensor<i64, 2> tokens = args[4].named("tokens");
  const i64 rows = tokens.shape[0], n = tokens.shape[1], flags = automaton.flags.shape[1];
  const auto nodes = empty<i32>(rows, n), carries = empty<i32>(rows, n);
  const auto first = empty<i32>(rows, n, flags);
  const auto broken = empty<bool>(rows, n);
  const auto counts = empty<i16>(rows, n, flags);
  parallel_for(rows, WALK_WORK * n, [&](i64 row) {
    for (i64 at = 0; at < n; at++) {
      const Walk walk =
          automaton.walk(node[row], carry[row], tokens[row][at], flags, first[row][at].data, counts[row][at].data);
      nodes[row][at] = walk.node, carries[row][at] = walk.carry, broken[row][at] = walk.broken;
    }
  });
  return tuple(nodes, carries, first, broken, counts);
}

inline Arg ban_mask(Arg args) {
  const Automaton automaton(args[0], args[1]);
  const Tensor<i32, 1> node = args[2].named("node"), carry = args[3].named("carry");
  const i64 vocab = automaton.token_edges.size(), piece = 4096, pieces = (vocab + piece - 1) / piece;
  const auto mask = empty<bool>(node.size(), vocab);
  parallel_for(node.size() * pieces, WALK_WORK * piece, [&](i64 item) {
    const i64 row = item / pieces, start = item % pieces * piece;
    for (i64 token = start; token < std::min(vocab, start + piece); token++)
      mask[row][token] = automaton.bans(node[row], carry[row], token);
  });
  return mask.source;
}
