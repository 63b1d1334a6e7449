// Forked attention, with an online softmax over chunks of keys. Each chunk of a prompt is read once for a block of rows
// and for all the heads that share it. The reference is in attention.py.
#pragma once
#include "matrix.h"
#include "threads.h"

constexpr int KEYS = 64;         // in a chunk
constexpr int SPAN = 4 * LANES;  // floats of a head that a tile holds; other sizes are padded to a multiple
constexpr int QUERIES = 3;       // in a tile

// For each of Q rows of `out` [Q, dim]: out = out * keep + weights @ values, with `weights` [Q, KEYS].
template <int Q, class T>
void add_weighted(float* out, i64 dim, const float* keep, const float* weights, const T* const* values, i64 n) {
  for (i64 d = 0; d < dim; d += SPAN) {
    Floats total[Q][4];
    UNROLLED for (int i = 0; i < 4 * Q; i++) total[i / 4][i % 4] =
        load(out + i / 4 * dim + d + i % 4 * LANES) * keep[i / 4];
    for (i64 t = 0; t < n; t++) {
      UNROLLED for (int i = 0; i < 4; i++) {
        const Floats value = in_register(widen(values[t] + d + i * LANES));
        UNROLLED for (int q = 0; q < Q; q++) total[q][i] += value * weights[q * KEYS + t];
      }
    }
    UNROLLED for (int i = 0; i < 4 * Q; i++) store(out + i / 4 * dim + d + i % 4 * LANES, total[i / 4][i % 4]);
  }
}

// What each row sees. It is copied as it is checked, so that no other thread can change an index afterwards.
struct Context {
  struct Row {
    i64 prefix_start, prefix_length, first_step, path_length;
    i64 length() const { return prefix_length + path_length; }
  };
  static constexpr i64 BLOCK_ROWS = 16;

  std::vector<Row> rows;
  std::vector<i64> steps;   // the slots of all paths, end to end
  std::vector<i64> blocks;  // where each run of rows with one prompt begins, and then the end
  i64 slots = 0, longest = 0;

  Context(Tensor<i64, 1> prefix_start, Tensor<i64, 1> prefix_length, Tensor<i64, 2> path, Tensor<i64, 1> path_length) {
    constexpr i64 far = i64(1) << 40;
    for (i64 at = 0; at < path.size(); at++) {
      const Row row{prefix_start[at], prefix_length[at], i64(steps.size()), path_length[at]};
      require(row.prefix_length >= 0 && row.prefix_length < far && row.path_length >= 0,
              "a row's length is negative or too large");
      require(!row.prefix_length || (row.prefix_start >= 0 && row.prefix_start < far),
              "a prefix lies outside the pool");
      for (i64 step = 0; step < row.path_length; step++) {
        require(steps.emplace_back(path[at][step]) >= 0 && steps.back() < far, "a path leaves the pool");
        slots = std::max(slots, steps.back() + 1);
      }
      if (row.prefix_length) slots = std::max(slots, row.prefix_start + row.prefix_length);
      longest = std::max(longest, row.length());
      const bool shares =
          at && row.prefix_length && rows.back().prefix_length && rows.back().prefix_start == row.prefix_start;
      if (!shares || at - blocks.back() == BLOCK_ROWS) blocks.push_back(at);
      rows.push_back(row);
    }
    blocks.push_back(path.size());
  }
};

class Attention {
  struct Query {
    float peak, total;  // of its softmax so far
    i64 position, prefix_length;
    const float* bias;  // by distance
  };

  // One thread's queries of one kv head, with their vectors and outputs as [queries, padded].
  struct Block {
    Query* queries;
    float *vectors, *outputs, *copies;
  };

  const Context& context;
  float* pool = nullptr;         // [slots, 2, kv heads, dim]
  float16* half_pool = nullptr;  // in its place
  Rows bias;
  i64 heads, kv_heads, dim, padded, group, window;
  float scale, softcap;
  const float* sinks;

 public:
  struct Options {
    float scale, softcap;   // the second is 0 for none
    i64 window, heads = 0;  // the second is the number of sinks
    const float* sinks;

    explicit Options(Arg arg) {
      if (arg["sinks"].given()) heads = Tensor<float, 1>(arg["sinks"]).size();
      sinks = vector_of(arg["sinks"], heads);
      scale = arg["scale"].real(), softcap = arg["softcap"].given() ? arg["softcap"].real() : 0;
      window = arg["window"].given() ? arg["window"].integer() : INT32_MAX;
      require(window > 0, "window must be above 0");
    }
  };

  // `query_width` and `key_width` are of all heads together. The second is 0 if nothing is to be stored.
  Attention(const Context& context, Arg slots, Rows bias, Options options, i64 query_width, i64 key_width)
      : context(context),
        bias(bias),
        window(options.window),
        scale(options.scale),
        softcap(options.softcap),
        sinks(options.sinks) {
    std::array<i64, 4> shape;
    const auto checked = [&](auto tensor) { return shape = tensor.shape, tensor.contiguous().data; };
    if (slots.borrow().type == type_of<float16>())
      half_pool = checked(Tensor<float16, 4>(slots));
    else
      pool = checked(Tensor<float, 4>(slots));
    kv_heads = shape[2], dim = shape[3], padded = round_up(dim, SPAN);
    require(shape[1] == 2 && kv_heads > 0 && dim > 0, "the pool must be [slots, 2, kv heads, dim]");
    heads = query_width / dim, group = heads / kv_heads;
    require(group > 0 && query_width == group * kv_heads * dim, "the queries do not fit the pool's heads");
    require(!key_width || key_width == kv_heads * dim, "the keys do not fit the pool's heads");
    require(!sinks || options.heads == heads, "there must be a sink for each head");
    require(context.slots <= shape[0], "a row's slots lie outside the pool");
    require(!bias.data || (bias.count == heads && bias.width >= context.longest), "the bias is too small");
  }

  // Floats for each thread.
  i64 scratch_size() const {
    return round_up(Context::BLOCK_ROWS * group * (2 * padded + sizeof(Query) / sizeof(float)) + 2 * KEYS * padded, 16);
  }

  // Every thread of the team calls it.
  void run(Rows query, Rows key, Rows value, Rows out, float* scratch) const {
    if (key.width) {
#pragma omp for
      for (i64 at = 0; at < query.count; at++) {
        const Context::Row& row = context.rows[at];
        if (!row.path_length) continue;
        const i64 slot = context.steps[row.first_step + row.path_length - 1] * 2 * key.width;
        write(key[at], key.width, slot), write(value[at], key.width, slot + key.width);
      }
    }
    const i64 maximum = Context::BLOCK_ROWS * group, blocks = context.blocks.size() - 1;
    float* own = scratch + omp_get_thread_num() * scratch_size();
    const Block block{reinterpret_cast<Query*>(own + (2 * maximum + 2 * KEYS) * padded), own, own + maximum * padded,
                      own + 2 * maximum * padded};
#pragma omp for schedule(dynamic)
    for (i64 at = 0; at < blocks * kv_heads; at++)
      attend(block, context.blocks[at % blocks], context.blocks[at % blocks + 1], at / blocks, query, out);
  }

 private:
  void write(const float* from, i64 count, i64 to) const {
    if (pool) return void(std::copy_n(from, count, pool + to));
    for (i64 at = 0; at < count; at += LANES) {
      const Halves part = narrowed(load_up_to(from + at, count - at));
      if (count - at >= LANES)
        store(half_pool + to + at, part);
      else
        std::memcpy(half_pool + to + at, &part, (count - at) * sizeof(float16));
    }
  }

  void attend(const Block& block, i64 first, i64 last, i64 kv_head, Rows query, Rows out) const {
    const i64 count = (last - first) * group;
    i64 shared = 0, oldest = INT64_MAX;
    std::fill_n(block.vectors, count * padded, 0), std::fill_n(block.outputs, count * padded, 0);
    for (i64 q = 0; q < count; q++) {
      const Context::Row& row = context.rows[first + q / group];
      const i64 head = kv_head * group + q % group;
      block.queries[q] = {-INFINITY, 0, row.length() - 1, row.prefix_length, bias.data ? bias[head] : nullptr};
      if (sinks) block.queries[q].peak = sinks[head], block.queries[q].total = 1;
      std::copy_n(query[first + q / group] + head * dim, dim, block.vectors + q * padded);
      shared = std::max(shared, row.prefix_length), oldest = std::min(oldest, std::max<i64>(0, row.length() - window));
    }
    const i64 start = context.rows[first].prefix_start;
    absorb(block, 0, count, kv_head, oldest / KEYS * KEYS, shared, true, [&](i64 at) { return start + at; });
    for (i64 at = first; at < last; at++) {
      const Context::Row& row = context.rows[at];
      absorb(block, (at - first) * group, group, kv_head, std::max(row.prefix_length, row.length() - window),
             row.length(), false,
             [&](i64 position) { return context.steps[row.first_step + position - row.prefix_length]; });
    }
    for (i64 q = 0; q < count; q++) {
      const float total = block.queries[q].total, factor = block.queries[q].position < 0 ? 0 : 1 / total;
      float* to = out[first + q / group] + (kv_head * group + q % group) * dim;
      for (i64 d = 0; d < dim; d++) to[d] = block.outputs[q * padded + d] * factor;
    }
  }

  // `count` queries from `first` on take in the positions from `begin` to `end`.
  template <class Slot>
  void absorb(const Block& block, i64 first, i64 count, i64 kv_head, i64 begin, i64 end, bool prefix, Slot slot) const {
    for (i64 start = begin; start < end; start += KEYS) {
      const i64 n = std::min<i64>(KEYS, end - start);
      const auto chunk = [&](const auto* slots) {
        decltype(slots) keys[KEYS], values[KEYS];
        for (i64 t = 0; t < n; t++) {
          keys[t] = slots + (slot(start + t) * 2 * kv_heads + kv_head) * dim, values[t] = keys[t] + kv_heads * dim;
          for (i64 d = 0; d < dim; d += 64 / sizeof *slots)
            prefetch(uintptr_t(keys[t] + d)), prefetch(uintptr_t(values[t] + d));
        }
        // Many queries repay a copy in float32, which also lies together in the cache.
        if (dim == padded && (count <= QUERIES * 2 || !half_pool))
          return tiles(block, first, count, keys, values, start, n, prefix);
        const float *wide_keys[KEYS], *wide_values[KEYS];
        for (i64 t = 0; t < n; t++) {
          wide_keys[t] = copied(keys[t], block.copies + t * padded);
          wide_values[t] = copied(values[t], block.copies + (KEYS + t) * padded);
        }
        tiles(block, first, count, wide_keys, wide_values, start, n, prefix);
      };
      half_pool ? chunk(half_pool) : chunk(pool);
    }
  }

  template <class T>
  const float* copied(const T* from, float* to) const {
    for (i64 d = 0; d < padded; d += LANES) store(to + d, widen_up_to(from + std::min(d, dim), dim - d));
    return to;
  }

  template <class T>
  void tiles(const Block& block, i64 first, i64 count, const T** keys, const T** values, i64 start, i64 n,
             bool prefix) const {
    std::fill(keys + n, keys + round_up(n, 4), keys[0]);
    for (i64 q = first; q < first + count; q += QUERIES)
      with_constant<QUERIES>(first + count - q,
                             [&](auto size) { tile<size>(block, q, keys, values, start, n, prefix); });
  }

  template <int Q, class T>
  [[gnu::noinline]] void tile(const Block& block, i64 first, const T** keys, const T** values, i64 start, i64 n,
                              bool prefix) const {
    alignas(64) float scores[Q * KEYS], keep[Q];
    for (i64 t = 0; t < n; t += 4) {
      Floats dot[Q][4] = {};
      for (i64 d = 0; d < padded; d += LANES) {
        UNROLLED for (int i = 0; i < 4; i++) {
          const Floats key = in_register(widen(keys[t + i] + d));
          UNROLLED for (int q = 0; q < Q; q++) dot[q][i] += key * load(block.vectors + (first + q) * padded + d);
        }
      }
      UNROLLED for (int q = 0; q < Q; q++)
          store(scores + q * KEYS + t, sums(dot[q][0], dot[q][1], dot[q][2], dot[q][3]) * scale);
    }
    for (int q = 0; q < Q; q++) keep[q] = weigh(block.queries[first + q], scores + q * KEYS, start, n, prefix);
    add_weighted<Q>(block.outputs + first * padded, padded, keep, scores, values, n);
  }

  // Turns scores into weights. Returns the factor for what the query has summed before.
  float weigh(Query& query, float* scores, i64 start, i64 n, bool prefix) const {
    const i64 whole = round_up(n, LANES), from = std::clamp<i64>(query.position + 1 - window - start, 0, n);
    const i64 to = prefix ? std::clamp(query.prefix_length - start, from, n) : n;
    std::fill(scores + n, scores + whole, 0);
    for (i64 t = 0; softcap && t < n; t += LANES) store(scores + t, tanh(load(scores + t) / softcap) * softcap);
    for (i64 t = from; query.bias && t < to; t++) scores[t] += query.bias[query.position - start - t];
    std::fill(scores, scores + from, -INFINITY), std::fill(scores + to, scores + whole, -INFINITY);
    Floats peaks = splat(query.peak), total = {};
    for (i64 t = 0; t < n; t += LANES) peaks = larger(load(scores + t), peaks);
    const float peak = largest(peaks), shift = peak == -INFINITY ? 0 : peak, keep = exp(splat(query.peak - shift))[0];
    for (i64 t = 0; t < n; t += LANES) {
      const Floats weights = exp(load(scores + t) - shift);
      store(scores + t, weights), total += weights;
    }
    query.peak = peak, query.total = query.total * keep + sum(total);
    return keep;
  }
};

// query, key, value and the result are [rows, heads x dim].
inline Arg forked_attention(Arg args) {
  const Rows query = rows_of(args[0].named("query")), key = rows_of(args[1].named("key")),
             value = rows_of(args[2].named("value"));
  const Arg spans = args[4];
  const Context context(spans["prefix_start"], spans["prefix_length"], spans["path"], spans["path_length"]);
  require(i64(context.rows.size()) == query.count, "the context and the queries differ in rows");
  require(key.width == value.width && (!key.width || (key.count == query.count && value.count == query.count)),
          "keys, values and queries differ in shape");
  const Attention attention(context, args[3].named("pool"), rows_of(args[5].named("bias")), Attention::Options(args[6]),
                            query.width, key.width);
  const auto out = empty<float>(query.count, query.width);
  const Rows to = rows_of(out);
  const int threads = threads_for(2.0 * query.count * query.width * context.longest);
  const Scratch scratch(threads * attention.scratch_size());
  on_threads(threads, [&] { attention.run(query, key, value, to, scratch.data()); });
  return out.source;
}
