// Weights and values in 16 bits.
//
// The usual softmax finds each row's highest score in every block, and scales its sums to match.
// Weights have float32's range, so here the first block's highest stays the reference, which loses
// nothing. Only where weights pass HEADROOM does a warp score that block again and raise it.

constexpr float HEADROOM = 0x1p40f;
// Two groups have the registers to weigh one block while the one before is mixed. Three do not, and
// fill each other's gaps instead. Where the tensor cores are the limit, taking turns at them helps.
constexpr bool OVERLAP = GROUPS == 2, TURNS = SIZE == 128 && !EIGHT_BIT;

struct Rows : Queries {
  u32 scores[BLOCK / 2], weights[BLOCK / 4], mixed[SIZE / 2] = {};
  float reference[2] = {}, total[2] = {}, added[2];

  INLINE void begin_mixing(u32 values) {
    const u64 matrix = describe(values, 128, PANEL);
    products_begin();
    UNROLL for (int i = 0; i < BLOCK / 16; i++)
      times_values(mixed, weights + 4 * i, matrix + i * 128);
    products_commit();
  }

  // The same scores by one warp alone, which reads the swizzled keys itself.
  INLINE void score_again(u32 keys) {
    const u32 key = threadIdx.x % 32 / 4, swizzle = key * KEY_PANEL_ROW / 128 * 16;
    UNROLL for (int i = 0; i < BLOCK / 2; i++) scores[i] = 0;
    UNROLL for (int i = 0; i < KEY_ROW / 32; i++) {
      const u32 row = keys + i / 4 * PANEL + key * KEY_PANEL_ROW + threadIdx.x % 4 * 4;
      const u32 low = row + (i % 4 * 32 ^ swizzle);
      UNROLL for (int j = 0; j < BLOCK / 8; j++)
        times_8_keys(scores + 4 * j, query + 4 * i, load_shared(low + j * 8 * KEY_PANEL_ROW),
                     load_shared((low ^ 16) + j * 8 * KEY_PANEL_ROW));
    }
  }

  // In powers of two above the reference.
  template <bool MAY_BE_SHORT>
  INLINE float level(int i, Note note) const {
    const float score = EIGHT_BIT ? float(int(scores[i])) : __uint_as_float(scores[i]);
    const float by = EIGHT_BIT ? scale[i / 2 % 2] * note.scale : scale[i / 2 % 2];
    if (MAY_BE_SHORT && i / 4 * 8 + i % 2 >= note.left - int(threadIdx.x % 4 * 2)) return -1e30f;
    return fmaf(score, by, -reference[i / 2 % 2]);
  }

  // Moves each reference to its row's highest score, and returns by how much, but at least `least`.
  template <bool MAY_BE_SHORT>
  INLINE float2 raise(Note note, float least) {
    float rise[2] = {least, least};
    UNROLL for (int i = 0; i < BLOCK / 2; i++)
      rise[i / 2 % 2] = fmaxf(rise[i / 2 % 2], level<MAY_BE_SHORT>(i, note));
    const float2 before = {reference[0], reference[1]};
    UNROLL for (int row = 0; row < 2; row++) reference[row] += row_max(rise[row]);
    return {reference[0] - before.x, reference[1] - before.y};
  }

  // Turns the scores into weights, in place.
  template <bool MAY_BE_SHORT>
  INLINE void weigh(Note note) {
    UNROLL for (int i = 0; i < BLOCK / 2; i++) {
      const float weight = exp2_fast(level<MAY_BE_SHORT>(i, note));
      added[i / 2 % 2] = i == 0 || i == 2 ? weight : added[i / 2 % 2] + weight;
      scores[i] = __float_as_uint(weight);
    }
  }

  INLINE void accept_weights() {
    total[0] += added[0], total[1] += added[1];
    UNROLL for (int i = 0; i < BLOCK / 4; i++)
      weights[i] = pack_bf16(__uint_as_float(scores[2 * i]), __uint_as_float(scores[2 * i + 1]));
  }

  // Begins and ends with the ring's stage arrived.
  template <bool MAY_BE_SHORT>
  INLINE void step(Ring& ring, int group) {
    const Ring used = ring;
    const Note note = used.read_note();
    if (TURNS) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
    if (OVERLAP) {
      begin_scores(scores, used.keys());
      begin_mixing(used.values());
    } else {
      begin_mixing(used.values());
      products_wait<0>(mixed);
      begin_scores(scores, used.keys());
    }
    if (TURNS) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
    products_wait<OVERLAP>(scores);
    weigh<MAY_BE_SHORT>(note);
    pin(scores);
    ring.advance();
    // This wait is a loop, which keeps the assembler from moving the next one above the weighing.
    barrier_wait(ring.full(), ring.lap);
    if (OVERLAP) products_wait<0>(mixed);
    if (__any_sync(~0u, added[0] + added[1] > HEADROOM)) {
      score_again(used.keys());
      const float2 rise = raise<MAY_BE_SHORT>(note, 0);
      const float fade[2] = {exp2_fast(-rise.x), exp2_fast(-rise.y)};
      total[0] *= fade[0], total[1] *= fade[1];
      UNROLL for (int i = 0; i < SIZE / 2; i++)
        mixed[i] = __float_as_uint(__uint_as_float(mixed[i]) * fade[i / 2 % 2]);
      weigh<MAY_BE_SHORT>(note);
    }
    barrier_arrive(used.empty(), threadIdx.x % 32);
    accept_weights();
  }

  INLINE void attend(Ring ring, int steps, int group) {
    barrier_wait(ring.full(), ring.lap);
    begin_scores(scores, ring.keys());
    products_wait<0>(scores);
    const Note note = ring.read_note();
    raise<true>(note, -1e30f);
    weigh<true>(note);
    barrier_arrive(ring.empty(), threadIdx.x % 32);
    ring.advance();
    accept_weights();
    barrier_wait(ring.full(), ring.lap);

    if (TURNS && group == 1) asm volatile("bar.arrive 1, 256;" ::: "memory");
    for (int each = 2; each < steps; each++) step<false>(ring, group);
    if (steps > 1) step<true>(ring, group);
    if (TURNS && group == 0) asm volatile("bar.sync 1, 256;" ::: "memory");

    begin_mixing(ring.values());
    products_wait<0>(mixed);
    UNROLL for (int row = 0; row < 2; row++) total[row] = row_sum(total[row]);
  }
};
