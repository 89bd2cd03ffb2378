// Weights and values in 8-bit floats (E4M3), with scores from 8-bit integers.
//
// The bits of such a float, read as an integer, are nearly 8 times its base-2 logarithm. So a score
// becomes its weight's bits by one multiplication, and no exponential is taken. The rows of ones
// that follow the values sum the weights as they really are.
//
// E4M3 has little range, and the tensor cores sum it in few bits. A block's weights are therefore
// relative to its own highest score, and its product is added to the others in float32.
//
// A short last block needs no mask: it is filled with copies of its last key, whose values and
// ones are zero.

constexpr float HEADROOM = 30;  // in powers of two above the reference
constexpr int LARGEST_BITS = 126;

struct Rows : Queries {
  u32 weights[BLOCK / 4], mixed[SIZE / 2] = {};
  float reference[2] = {-1e30f, -1e30f}, total[2] = {}, gain[2], value_gain[2];

  INLINE void weigh(u32 (&scores)[BLOCK / 2], Note note) {
    float level[2];
    UNROLL for (int row = 0; row < 2; row++) {
      const u32* own = scores + 2 * row;
      int even = own[0], odd = own[1];
      UNROLL for (int i = 4; i < BLOCK / 2; i += 4)
        even = max(even, int(own[i])), odd = max(odd, int(own[i + 1]));
      const int top = row_max(max(even, odd));
      const float by = scale[row] * note.scale;
      level[row] = top * by;
      // A small integer's bits are a float of it times 2^-149, and a float16 has that integer as
      // its bits if it is that times 2^-24. Both conversions are folded into the slope.
      const float slope = -fminf(by, 0.99f) * 0x1p127f * 2;
      const auto bits = [&](int i) {
        return fmaf(__uint_as_float(top - own[i]), slope, LARGEST_BITS * 0x1p-24f);
      };
      UNROLL for (int i = 0; i < BLOCK / 2; i += 8)
        weights[i / 4 + row] = __byte_perm(pack_positive_f16(bits(i), bits(i + 1)),
                                           pack_positive_f16(bits(i + 4), bits(i + 5)), 0x6420);
    }
    pin(weights);
    if (__any_sync(~0u, fmaxf(level[0] - reference[0], level[1] - reference[1]) > HEADROOM)) {
      float fade[2];
      UNROLL for (int row = 0; row < 2; row++) {
        fade[row] = exp2_fast(fminf(reference[row] - level[row], 0));
        reference[row] = fmaxf(reference[row], level[row]), total[row] *= fade[row];
      }
      UNROLL for (int i = 0; i < SIZE / 2; i++)
        mixed[i] = __float_as_uint(__uint_as_float(mixed[i]) * fade[i / 2 % 2]);
    }
    UNROLL for (int row = 0; row < 2; row++) {
      gain[row] = exp2_fast(level[row] - reference[row]);
      value_gain[row] = gain[row] * note.value_scale;
    }
  }

  INLINE void begin_mixing(u32 (&part)[VALUE_ROWS / 2], u32 values) {
    const u64 matrix = describe(values, 128, 16);
    products_begin();
    UNROLL for (int i = 0; i < BLOCK / 32; i++)
      times_fp8_values(part, weights + 4 * i, matrix + 2 * i, i > 0);
    products_commit();
  }

  INLINE void add(const u32 (&part)[VALUE_ROWS / 2]) {
    UNROLL for (int i = 0; i < SIZE / 2; i++)
      mixed[i] = __float_as_uint(
          fmaf(__uint_as_float(part[i]), value_gain[i / 2 % 2], __uint_as_float(mixed[i])));
    UNROLL for (int row = 0; row < 2; row++)
      total[row] = fmaf(__uint_as_float(part[SIZE / 2 + 2 * row]), gain[row], total[row]);
    pin(mixed);
  }

  // Begins and ends with the ring's stage arrived. The first has no values to mix.
  template <bool IS_FIRST>
  INLINE void step(Ring& ring) {
    const Ring used = ring;
    u32 part[VALUE_ROWS / 2], scores[BLOCK / 2];
    if (!IS_FIRST) begin_mixing(part, used.values());
    const Note note = used.read_note();
    ring.advance();
    barrier_wait(ring.full(), ring.lap);
    if (!IS_FIRST) products_wait<0>(part);
    begin_scores(scores, used.keys());
    if (!IS_FIRST) add(part);
    products_wait<0>(scores);
    barrier_arrive(used.empty(), threadIdx.x % 32);
    weigh(scores, note);
  }

  INLINE void attend(Ring ring, int steps, int) {
    barrier_wait(ring.full(), ring.lap);
    step<true>(ring);
    for (int each = 1; each < steps; each++) step<false>(ring);
    u32 part[VALUE_ROWS / 2];
    begin_mixing(part, ring.values());
    products_wait<0>(part);
    add(part);
  }
};
