// A thread's share of two rows of queries, 8 apart. Of sums, place i is in row i / 2 % 2, at column
// i / 4 * 8 + lane % 4 * 2 + i % 2. Sums are kept as bits, since scores may come as integers.
struct Queries {
  u32 query[KEY_ROW / 8];
  float scale[2];

  INLINE void load(const unsigned short* from, int row, int column) {
    scale[row] = 1.44269504f * (SIZE == 64 ? 0.125f : 0.0883883476f);  // log2(e) / sqrt(SIZE)
    if (!EIGHT_BIT) {
      UNROLL for (int i = 0; i < KEY_ROW / 16; i++)
        query[2 * i + row] = __ldg((const u32*)from + 4 * i + column);
      return;
    }
    float own[SIZE / 4], largest = 1e-12f;
    UNROLL for (int i = 0; i < SIZE / 8; i++) {
      const u32 pair = __ldg((const u32*)from + i / 2 * 8 + 2 * column + i % 2);
      own[2 * i] = __uint_as_float(pair << 16), own[2 * i + 1] = __uint_as_float(pair & 0xFFFF0000);
      largest = fmaxf(largest, fmaxf(fabsf(own[2 * i]), fabsf(own[2 * i + 1])));
    }
    const float unit = row_max(largest) / 127, inverse = 1 / unit;
    scale[row] *= unit;
    UNROLL for (int i = 0; i < SIZE / 16; i++) {
      u32 bytes = 0;
      UNROLL for (int j = 0; j < 4; j++)
        bytes |= (__float2int_rn(own[4 * i + j] * inverse) & 0xFF) << 8 * j;
      query[2 * i + row] = bytes;
    }
  }

  INLINE void begin_scores(u32 (&scores)[BLOCK / 2], u32 keys) {
    const u64 matrix = describe(keys, KEY_PANEL_ROW, 16);
    products_begin();
    UNROLL for (int i = 0; i < KEY_ROW / 32; i++)
      times_keys(scores, query + 4 * i, matrix + (i / 4 * PANEL + i % 4 * 32) / 16, i > 0);
    products_commit();
  }
};
