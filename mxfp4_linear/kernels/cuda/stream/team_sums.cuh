// stream.cu's split-K reduction, among the teams of a block and the blocks of a cluster.
//
// Each team finishes some octets of the tile's tokens. Every thread sends its sums, as they lie in
// its registers, to the same thread of that team, which adds them in a fixed order. Sending takes
// one trip between SMs, where fetching would take a barrier and two.
#pragma once
#include "barriers.cuh"
#include "tiling.cuh"

class TeamSums {
 public:
  static constexpr int TEAMS = K_WARPS * SPLITS, OWN_OCTETS = ceil_div(OCTETS, TEAMS);
  static constexpr int BARRIER_NAME = 5;  // clear of those of the four warpgroups
  using Own = float[TILES][OWN_OCTETS * 4];

  // `area` is the queues', which are idle by then.
  __device__ TeamSums(u32 area, u32 barrier, int warp)
      : own_place(area + threadIdx.x % (32 * ROW_WARPS) * 16),
        barrier(barrier),
        team(warp / ROW_WARPS * SPLITS + rank()) {}

  // One thread calls this, at the start.
  __device__ static void initialize(u32 barrier) {
    if (SPLITS == 1) return;
    int octets = 0;
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) octets += octet / OWN_OCTETS % SPLITS == rank();
    initialize_barrier(barrier, 1);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(barrier),
        "r"(octets * (TEAMS - K_WARPS) * TILES * FRAGMENT_BYTES)
        : "memory");
  }

  __device__ int first_token() const { return team * OWN_OCTETS * 8; }

  __device__ void exchange(const float (&sums)[TILES][OCTETS * 4]) const {
    sync_threads(BARRIER_NAME, THREADS);
    if (SPLITS > 1) meet_cluster();
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const int owner = octet / OWN_OCTETS;
        send(four_from(&sums[tile][octet * 4]), owner % SPLITS,
             at(owner, team, octet % OWN_OCTETS, tile));
      }
    }
    sync_threads(BARRIER_NAME, THREADS);
    if (SPLITS > 1) await_phase(barrier, 0);
  }

  // Only for a team with tokens of its own.
  __device__ void add_up(Own& own) const {
#pragma unroll
    for (int index = 0; index < TILES * OWN_OCTETS; ++index) {
      const int octet = index / TILES, tile = index % TILES;
#pragma unroll
      for (int source = 0; source < TEAMS; ++source) {
        add_four(&own[tile][octet * 4], shared_at<float4>(at(team, source, octet, tile)));
      }
    }
  }

 private:
  static constexpr int FRAGMENT_BYTES = 32 * ROW_WARPS * 16;

  __device__ static int rank() { return blockIdx.x % SPLITS; }

  __device__ u32 at(int owner, int source, int octet, int tile) const {
    const int sender = owner / SPLITS * TEAMS + source;
    return own_place + ((sender * OWN_OCTETS + octet) * TILES + tile) * FRAGMENT_BYTES;
  }

  __device__ void send(float4 four, int block, u32 address) const {
    if (SPLITS == 1 || block == rank()) {
      shared_at<float4>(address) = four;
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
          "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in_block(address, block)),
          "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(address_in_block(barrier, block))
          : "memory");
    }
  }

  const u32 own_place, barrier;
  const int team;  // in the cluster
};
