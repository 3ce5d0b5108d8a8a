// Picks the two headers that differ between GPUs.
//
// The first moves codes and scales from global to shared memory:
//   CodeTransfer         `start` begins a copy, and `start_part` one that ends in zeros. With
//   ScaleTransfer        kTransfersInRegisters it gets its place only later, from `finish`
//   kTransfersMaySpread  whether they may start throughout a step
//   commit_transfers     closes a group of copies
//   wait_for_transfers   waits for all but the latest groups
//
// The second is the matrix instruction:
//   kSliceBytes         the part of a stage's rows that one fragment has
//   kUnrollsSlices      whether there are the registers to unroll the loop over them
//   kMayCarrySlice      whether one may wait in registers across a barrier
//   kIsBlockScaled      whether it applies MXFP8's scales itself
//   read_fragment       a lane's share of the fragment that starts at a row and a byte
//   multiply            adds the product of two to a fragment of sums
//   sum_row, sum_col    where in that a lane's sums lie, in runs of kAdjacentSums
#pragma once

#if defined(__AMDGCN__) || FP8RT_WIDEN == 1  // Widening::block
#include "mma/transfer_in_registers.cuh"
#else
#include "sm80/transfer_async.cuh"
#endif

#ifdef __AMDGCN__
#include "amd/fragment.cuh"
#else
#include "sm80/fragment.cuh"
#endif
