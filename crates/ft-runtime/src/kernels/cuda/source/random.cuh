// Counter-based random numbers. They must match ft_graph::random.
#pragma once
#include "machine.cuh"

FN unsigned fold(unsigned key, unsigned coordinate) {
    unsigned x = key + (coordinate + 1) * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

FN float uniform(unsigned row_key, unsigned column) { return (fold(row_key, column) >> 8) * 0x1p-24f; }
