// Hopper's instructions, as functions. Addresses of type u32 are in shared memory.

using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

struct alignas(64) TensorMap { u64 opaque[16]; };

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// What is negative becomes zero.
INLINE u32 pack_positive_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Over the four lanes that share a row of a matrix product.
template <typename Number>
INLINE Number row_max(Number x) {
  x = max(x, __shfl_xor_sync(~0u, x, 1));
  return max(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

INLINE u32 load_shared(u32 address) {
  u32 value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}

// Barriers in shared memory

INLINE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra AGAIN; }" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

// At the same barrier in the cluster's block `rank`. Ranks beyond the cluster do nothing.
INLINE void barrier_arrive(u32 barrier, u32 rank) {
  if (CLUSTER == 1)
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 ::"r"(barrier), "r"(rank) : "memory");
  else
    asm volatile(
        "{ .reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, %2;"
        "@p mapa.shared::cluster.u32 there, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        ::"r"(barrier), "r"(rank), "n"(CLUSTER) : "memory");
}

INLINE void sync_cluster() {
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Copies a box of a tensor to `to`, in every block of the cluster. What lies outside is zero.
INLINE void copy_box(u32 to, const TensorMap& map, u32 barrier, int channel, int token) {
#define COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX "r"(to), "l"(&map), "r"(barrier), "r"(channel), "r"(token), "r"(blockIdx.y), "r"(blockIdx.z)
  if (CLUSTER == 1)
    asm volatile(COPY " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::BOX : "memory");
  else
    asm volatile(COPY ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
                 ::BOX, "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
}

// Matrix products of a warpgroup: 64 rows in registers, times a matrix in shared memory.

// Rows of `row_bytes` (64 or 128), swizzled. Further columns are in a panel `panel_bytes` on.
INLINE u64 describe(u32 address, int row_bytes, int panel_bytes) {
  u64 strides = u64(row_bytes == 128 ? 1 : 2) << 62 | u64(8 * row_bytes >> 4) << 32;
  return strides | (u32(panel_bytes >> 4) << 16 | (address & 0x3FFFF) >> 4);
}

INLINE void products_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void products_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler may move neither the writing nor the reading of these past this point.
template <int COUNT>
INLINE void pin(u32 (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(values[i])::"memory");
}

// Until at most PENDING commits are running. The compiler must not read `sums` any earlier.
template <int PENDING, int COUNT>
INLINE void products_wait(u32 (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(sums);
}

#define FOUR(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define FIRST_32                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32                                                                       \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add))
#define PRODUCT_64(kind, rest)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64" kind \
               " {" FIRST_32 "}, {%32, %33, %34, %35}, %36, p" rest "; }"                       \
               : SIXTEEN(0), SIXTEEN(16) : FACTORS)
#define PRODUCT_128(kind, rest)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128" kind \
               " {" FIRST_32 ", " NEXT_32 "}, {%64, %65, %66, %67}, %68, p" rest "; }"           \
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48) : FACTORS)

// 32 bytes of each query, times the same of 128 keys.
INLINE void times_keys(u32 (&d)[64], const u32* a, u64 b, bool add) {
  if (EIGHT_BIT) PRODUCT_128("k32.s32.s8.s8", "");
  else PRODUCT_128("k16.f32.bf16.bf16", ", 1, 1, 0");
}

// The same for a warp's 16 queries and 8 keys, all in registers.
INLINE void times_8_keys(u32* d, const u32* a, u32 low, u32 high) {
#define PRODUCT_8(kind)                                                       \
  asm volatile("mma.sync.aligned.m16n8" kind                                  \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
      : FOUR(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high))
  if (EIGHT_BIT) PRODUCT_8("k32.row.col.s32.s8.s8.s32");
  else PRODUCT_8("k16.row.col.f32.bf16.bf16.f32");
}

// 16 weights of each query, times their values.
INLINE void times_values(u32 (&d)[64], const u32* a, u64 b, bool add = true) {
  PRODUCT_128("k16.f32.bf16.bf16", ", 1, 1, 1");
}

INLINE void times_values(u32 (&d)[32], const u32* a, u64 b, bool add = true) {
  PRODUCT_64("k16.f32.bf16.bf16", ", 1, 1, 1");
}

// 32 weights of each query, times 136 or 72 rows of transposed values.
INLINE void times_fp8_values(u32 (&d)[68], const u32* a, u64 b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %73, 0;"
               "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" FIRST_32 ", " NEXT_32
               ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, p, 1, 1; }"
               : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), FOUR(64) : FACTORS);
}

INLINE void times_fp8_values(u32 (&d)[36], const u32* a, u64 b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %41, 0;"
               "wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 {" FIRST_32
               ", %32, %33, %34, %35}, {%36, %37, %38, %39}, %40, p, 1, 1; }"
               : SIXTEEN(0), SIXTEEN(16), FOUR(32) : FACTORS);
}
