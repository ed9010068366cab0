// table[ids[i], :] += rows[i, :] in a fixed order, without atomics on floats.
//
// A stable radix sort, a byte of the id per pass, brings equal ids together. The sorted list is cut into runs, so that
// a frequent id is summed by many threads: its rows in order within each run, then its runs in order.
#include "common.cuh"

constexpr u32 DIGITS = 256, RUN = 64;

// An id, and the row that has it.
using Entry = uint2;

// A pass sorts `entries`, or in the first pass `ids`. Ids out of range become `tokens`, which later kernels skip.
struct Pass {
    const u32* ids;
    const Entry* entries;
    u32 len, per_block, tokens, shift;

    INLINE u32 start() const { return blockIdx.x * per_block; }
    INLINE u32 end() const { return min(len, start() + per_block); }
    INLINE Entry entry(u32 i) const { return entries ? entries[i] : Entry{min(ids[i], tokens), i}; }
    INLINE u32 digit(Entry entry) const { return (entry.x >> shift) % DIGITS; }
};

// `fault` is null where ids out of range are padding.
KERNEL void __launch_bounds__(DIGITS) sort_count(const Pass pass, u32* counts, u32* fault) {
    __shared__ u32 histogram[DIGITS];
    histogram[threadIdx.x] = 0;
    __syncthreads();
    for (u32 i = pass.start() + threadIdx.x; i < pass.end(); i += DIGITS) {
        const Entry entry = pass.entry(i);
        if (fault && entry.x == pass.tokens) *fault = BAD_ID;
        atomicAdd(histogram + pass.digit(entry), 1);
    }
    __syncthreads();
    counts[blockIdx.x * DIGITS + threadIdx.x] = histogram[threadIdx.x];
}

KERNEL void __launch_bounds__(DIGITS) sort_place(const Pass pass, const u32* counts, Entry* sorted) {
    __shared__ u32 totals[DIGITS], next[DIGITS];
    u32 total = 0, before = 0;
#pragma unroll 8
    for (u32 block = 0; block < gridDim.x; block++) {
        const u32 count = counts[block * DIGITS + threadIdx.x];
        total += count;
        before += block < blockIdx.x ? count : 0;
    }
    totals[threadIdx.x] = total;
    __syncthreads();
    for (u32 digit = 0; digit < threadIdx.x; digit++) before += totals[digit];
    next[threadIdx.x] = before;
    __syncthreads();
    if (threadIdx.x >= 32) return;

    // One warp places the entries in order, which keeps the sort stable.
    for (u32 first = pass.start(); first < pass.end(); first += 32) {
        const bool inside = first + threadIdx.x < pass.end();
        const Entry entry = inside ? pass.entry(first + threadIdx.x) : Entry{};
        const u32 digit = pass.digit(entry);
        u32 alike = __ballot_sync(ALL_LANES, inside);
        UNROLL for (u32 bit = 1; bit < DIGITS; bit *= 2) {
            const u32 set = __ballot_sync(ALL_LANES, digit & bit);
            alike &= digit & bit ? set : ~set;
        }
        const u32 rank = __popc(alike & ((1u << threadIdx.x) - 1)), place = next[digit];
        __syncwarp();
        if (inside) sorted[place + rank] = entry;
        if (inside && rank == 0) next[digit] = place + __popc(alike);
        __syncwarp();
    }
}

// A row is `width` values, in segments of `segment` that lie `segment_stride` apart. With `weights`, `bag_size` ids in a
// row share one, and each takes its own multiple of it.
struct Rows {
    const Value* values;
    const float* weights;
    u64 stride;
    u32 width, segment, segment_stride, bag_size;
};

// A thread owns one column of run blockIdx.x. An id that began in an earlier run leaves its sum in `carries`.
KERNEL void scatter_runs(u32 len, u32 tokens, const Entry* sorted, const Rows rows, float* table, float* carries) {
    constexpr u32 BATCH = 8;
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x, start = blockIdx.x * RUN, end = min(len, start + RUN);
    if (column >= rows.width) return;
    const Value* source = rows.values + u64(column / rows.segment) * rows.segment_stride + column % rows.segment;
    u32 id = sorted[start].x;
    bool continues = start > 0 && sorted[start - 1].x == id;
    float sum = 0.0f;
    const auto flush = [&] {
        if (continues) carries[u64(blockIdx.x) * rows.width + column] = sum;
        else if (id < tokens) table[u64(id) * rows.width + column] += sum;
    };
    for (u32 first = start; first < end; first += BATCH) {
        u32 ids[BATCH];
        float values[BATCH];
        UNROLL for (u32 j = 0; j < BATCH; j++) {
            const Entry entry = sorted[min(first + j, end - 1)];
            ids[j] = entry.x;
            const float weight = first + j >= end ? 0.0f : rows.weights ? rows.weights[entry.y] : 1.0f;
            const u32 row = rows.weights ? entry.y / rows.bag_size : entry.y;
            values[j] = weight != 0.0f ? weight * widen(source[row * rows.stride]) : 0.0f;
        }
        UNROLL for (u32 j = 0; j < BATCH; j++) {
            if (ids[j] != id) {
                flush();
                id = ids[j], sum = 0.0f, continues = false;
            }
            sum += values[j];
        }
    }
    flush();
}

// The first run that an id continues into adds up all its carries.
KERNEL void scatter_carries(u32 runs, u32 tokens, u32 width, const Entry* sorted, const float* carries, float* table) {
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x, run = blockIdx.x + 1, id = sorted[run * RUN].x;
    const auto continues = [&](u32 at) { return at > 0 && sorted[at * RUN - 1].x == id && sorted[at * RUN].x == id; };
    if (column >= width || id >= tokens || !continues(run) || continues(run - 1)) return;
    u32 last = run;
    for (u32 beyond = runs; beyond - last > 1;) {
        const u32 middle = (last + beyond) / 2;
        if (sorted[middle * RUN].x == id) last = middle;
        else beyond = middle;
    }
    float sum = 0.0f;
#pragma unroll 8
    for (u32 at = run; at <= last; at++) sum += carries[u64(at) * width + column];
    table[u64(id) * width + column] += sum;
}
