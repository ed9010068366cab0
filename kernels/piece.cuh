// The thread mapping of kernels that treat each element of [lines, width] alone.
#pragma once
#include "common.cuh"

// The blockDim.x threads that share a threadIdx.y take one piece of a line, PER_THREAD columns each.
struct Piece {
    static constexpr int PER_THREAD = 8;
    u64 line, first, width;

    INLINE Piece(u64 lines, u64 line_width) {
        const u64 span = blockDim.x * PER_THREAD, per_line = (line_width + span - 1) / span;
        const u64 piece = u64(blockIdx.x) * blockDim.y + threadIdx.y;
        line = piece / per_line;
        first = (piece - line * per_line) * span + threadIdx.x;
        width = line < lines ? line_width : 0;
    }

    INLINE bool is_empty() const { return first >= width; }

    // All loads come before the first store, so that they are in flight together.
    template <class Load, class Store> INLINE void map(Load load, Store store) const {
        decltype(load(first)) values[PER_THREAD];
        UNROLL for (int i = 0; i < PER_THREAD; i++) {
            if (const u64 column = first + i * blockDim.x; column < width) values[i] = load(column);
        }
        UNROLL for (int i = 0; i < PER_THREAD; i++) {
            if (const u64 column = first + i * blockDim.x; column < width) store(column, values[i]);
        }
    }
};
