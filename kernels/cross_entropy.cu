// Softmax cross-entropy of logits [rows, classes]. The forward pass reads them once and stores no probabilities.
#include "piece.cuh"

constexpr int THREADS = 256, BATCH = 4;

// The first largest logit so far, and the sum of exp(logit - largest).
struct Softmax {
    float largest, sum;
    u32 winner;

    // What to subtract before exp: never infinite, so that logits of minus infinity add 0 and not NaN.
    INLINE float base() const { return largest == negative_infinity() ? 0.0f : largest; }

    INLINE void challenge(float logit, u32 index) {
        if (logit > largest || (logit == largest && index < winner)) largest = logit, winner = index;
    }

    INLINE void merge(Softmax other) {
        const float before = largest;
        challenge(other.largest, other.winner);
        sum = sum * expf(before - base()) + other.sum * expf(other.largest - base());
    }
};

// blockDim.x threads share a row: one warp, or the whole block.
KERNEL void __launch_bounds__(THREADS) cross_entropy(u64 rows, u32 classes, const float* logits, const u32* targets,
                                                     float* losses, float* hits, float* log_sum_exp, u32* fault) {
    __shared__ Softmax of_warp[THREADS / 32];
    const u64 row = u64(blockIdx.x) * blockDim.y + threadIdx.y;
    if (row >= rows) return;
    logits += row * classes;
    Softmax softmax = {negative_infinity(), 0.0f, classes};
    for (u32 first = threadIdx.x; first < classes; first += BATCH * blockDim.x) {
        float batch[BATCH];
        const float before = softmax.largest;
        UNROLL for (int j = 0; j < BATCH; j++) {
            const u32 i = first + j * blockDim.x;
            batch[j] = i < classes ? logits[i] : negative_infinity();
        }
        UNROLL for (int j = 0; j < BATCH; j++) softmax.challenge(batch[j], first + j * blockDim.x);
        softmax.sum *= expf(before - softmax.base());
        UNROLL for (int j = 0; j < BATCH; j++) softmax.sum += expf(batch[j] - softmax.base());
    }
    UNROLL for (int distance = 16; distance > 0; distance /= 2) {
        const auto other = [&](auto value) { return __shfl_xor_sync(ALL_LANES, value, distance); };
        softmax.merge({other(softmax.largest), other(softmax.sum), other(softmax.winner)});
    }
    if (blockDim.x > 32) {
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = softmax;
        __syncthreads();
    }
    if (threadIdx.x != 0) return;
    for (u32 warp = 1; warp < blockDim.x / 32; warp++) softmax.merge(of_warp[warp]);

    const u32 target = targets[row];
    const bool scored = target < classes;
    if (!scored && target != IGNORED_TARGET) *fault = BAD_TARGET;
    const float log_sum = logf(softmax.sum);
    log_sum_exp[row] = softmax.base() + log_sum;
    losses[row] = scored ? (softmax.base() - logits[target]) + log_sum : 0.0f;
    hits[row] = scored && softmax.winner == target;
}

KERNEL void cross_entropy_backward(u64 rows, u64 classes, const float* logits, const u32* targets,
                                   const float* log_sum_exp, const float* d_losses, float* d_logits) {
    const Piece piece(rows, classes);
    if (piece.is_empty()) return;
    const u64 start = piece.line * classes, target = targets[piece.line];
    const float shift = log_sum_exp[piece.line], gradient = d_losses[piece.line];
    piece.map([&](u64 i) { return logits[start + i]; },
              [&](u64 i, float logit) {
                  d_logits[start + i] = target < classes ? (expf(logit - shift) - (i == target)) * gradient : 0.0f;
              });
}
