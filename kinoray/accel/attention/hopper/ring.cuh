// The kernel's arguments, and the ring of stages in which keys and values arrive.

constexpr int BLOCK = 128, PANEL = BLOCK * 128;
constexpr int KEY_ROW = SIZE * (EIGHT_BIT ? 1 : 2), KEY_PANEL_ROW = KEY_ROW < 128 ? KEY_ROW : 128;
// In FP8 a block of values comes transposed: a row for each channel, and then 8 rows of ones.
constexpr int VALUE_ROWS = SIZE + 8;
constexpr int KEY_BYTES = BLOCK * KEY_ROW, VALUE_BYTES = BLOCK * (FP8 ? VALUE_ROWS : SIZE * 2);
constexpr int STAGE_BYTES = KEY_BYTES + VALUE_BYTES;

struct Arguments {
  TensorMap keys, values;
  const unsigned short* queries;
  u32* out;                   // [batch, tokens, heads, SIZE / 2]
  const float* key_scales;    // [batch, heads, blocks of keys], for EIGHT_BIT
  const float* value_scales;  // the same, for FP8
  const int* kept;            // [batch, heads, blocks of queries, steps], rising; null for all
  const long long* places;    // each query's token, in `queries` and `out`; null for all in order
  long long batch_stride, token_stride, head_stride;  // of the queries
  int token_count, query_count, key_count, steps;

  INLINE long long token_of(int query) const {
    query = min(query, query_count - 1);
    return places ? __ldg(places + query) : query;
  }
};

// Of a block of keys: its scale, how many keys there are from its start on, and its values' scale.
struct Note { float scale; int left; float value_scale; };

// Step i uses block i of the keys and block i - 1 of the values, which arrive in one stage.
struct Ring {
  u32 start;
  int stage = 0;
  u32 lap = 0;
  INLINE u32 keys() const { return start + stage * STAGE_BYTES; }
  INLINE u32 values() const { return keys() + KEY_BYTES; }
  INLINE u32 full() const { return start + STAGES * STAGE_BYTES + stage * 32; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE u32 note() const { return full() + 16; }
  INLINE Note read_note() const {
    return {EIGHT_BIT ? __uint_as_float(load_shared(note())) : 1, int(load_shared(note() + 4)),
            FP8 ? __uint_as_float(load_shared(note() + 8)) : 1};
  }
  INLINE void advance() {
    if (++stage == STAGES) stage = 0, lap ^= 1;
  }
};

INLINE void fetch(const Arguments& given, Ring ring) {
  const long long head = blockIdx.z * gridDim.y + blockIdx.y;
  const int* kept = given.kept + (head * gridDim.x + blockIdx.x) * given.steps;
  const long long first = head * ((given.key_count + BLOCK - 1) / BLOCK);
  const int own = blockIdx.x % CLUSTER * (BLOCK / CLUSTER);
  for (int step = 0, before = 0; step <= given.steps; step++, ring.advance()) {
    const bool has_keys = step < given.steps;
    const int block = !has_keys ? 0 : given.kept ? __ldg(kept + step) : step;
    const float scale = EIGHT_BIT ? __ldg(given.key_scales + first + block) : 1;
    const float value_scale = FP8 ? __ldg(given.value_scales + first + block) : 1;
    barrier_wait(ring.empty(), ring.lap ^ 1);
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(ring.note()),
                 "r"(__float_as_uint(scale)), "r"(given.key_count - block * BLOCK) : "memory");
    if (FP8) asm volatile("st.shared.f32 [%0], %1;" ::"r"(ring.note() + 8), "f"(value_scale) : "memory");
    barrier_expect(ring.full(), has_keys * KEY_BYTES + (step > 0) * VALUE_BYTES);
    UNROLL for (int panel = 0; has_keys && panel < KEY_ROW / KEY_PANEL_ROW; panel++)
      copy_box(ring.keys() + panel * PANEL + own * KEY_PANEL_ROW, given.keys, ring.full(),
               panel * 64, block * BLOCK + own);
    if (FP8 && step > 0 && step % CLUSTER == blockIdx.x % CLUSTER)
      copy_box(ring.values(), given.values, ring.full(), 0, before * VALUE_ROWS);
    UNROLL for (int panel = 0; !FP8 && step > 0 && panel < SIZE / 64; panel++)
      copy_box(ring.values() + panel * PANEL + own * 128, given.values, ring.full(), panel * 64,
               before * BLOCK + own);
    before = block;
  }
}
