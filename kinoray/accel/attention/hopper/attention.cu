// Attention of bf16 tensors, dense or block-sparse, with scores from 16 or 8 bits.
//
// A thread block has GROUPS warpgroups, each with 64 queries of one head in its registers, and one
// thread that fetches blocks of keys and values for all of them. The CLUSTER thread blocks of a
// cluster share each fetch.
//
// The build defines SIZE (64 or 128), EIGHT_BIT, FP8, GROUPS, CLUSTER and STAGES.

#include "instructions.cuh"
#include "ring.cuh"
#include "queries.cuh"
#if FP8
#include "softmax_fp8.cuh"
#else
#include "softmax.cuh"
#endif

INLINE void compute(const Arguments& given, Ring ring, int group) {
  const int lane = threadIdx.x % 32;
  const int first = (blockIdx.x * GROUPS + group) * 64 + threadIdx.x % 128 / 32 * 16 + lane / 4;
  Rows rows;
  UNROLL for (int row = 0; row < 2; row++) {
    const long long token = given.token_of(first + 8 * row);
    rows.load(given.queries + blockIdx.z * given.batch_stride + token * given.token_stride +
                  blockIdx.y * given.head_stride, row, lane % 4);
  }
  rows.attend(ring, given.steps, group);
  UNROLL for (int row = 0; row < 2; row++) {
    const float share = 1 / rows.total[row];
    const long long token = (long long)blockIdx.z * given.token_count + given.token_of(first + 8 * row);
    u32* to = given.out + (token * gridDim.y + blockIdx.y) * (SIZE / 2) + lane % 4;
    UNROLL for (int i = 0; first + 8 * row < given.query_count && i < SIZE / 8; i++)
      to[4 * i] = pack_bf16(__uint_as_float(rows.mixed[4 * i + 2 * row]) * share,
                            __uint_as_float(rows.mixed[4 * i + 2 * row + 1]) * share);
  }
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * 128, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
kinoray_attention(const __grid_constant__ Arguments given) {
  extern __shared__ char shared[];
  const Ring ring{(u32(__cvta_generic_to_shared(shared)) + 1023) & ~1023u};
  if (threadIdx.x == 0) {
    for (Ring each = ring; !each.lap; each.advance()) {
      barrier_init(each.full(), 1);
      barrier_init(each.empty(), CLUSTER * GROUPS * 4);
    }
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  }
  sync_cluster();
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (group == GROUPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x % 128 == 0) fetch(given, ring);
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 232 : 160));
    compute(given, ring, group);
  }
  if (CLUSTER > 1) sync_cluster();  // The others may still be arriving at this block's barriers.
}
