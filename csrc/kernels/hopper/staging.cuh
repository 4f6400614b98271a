// Moves fragments between registers and global memory, by way of shared memory and TMA. Each warp
// has buffers of its own, so an epilogue never waits for another warp.
#pragma once

#include "kernels/common/pack.cuh"
#include "kernels/hopper/wgmma.cuh"

namespace fused_ops::hopper {

constexpr int kFragmentBytes = kFragmentRows * kBoxRowBytes;

// A Fragment, rounded to 16 bits.
template <class T>
using PackedFragment = cuda::Pack<T, 2 * kFragmentWords>;

// The address that this lane gives for a fragment's words `word` to `word + 3`.
__device__ __forceinline__ SharedAddress lane_address(SharedAddress buffer, int word) {
  return swizzled(buffer, lane() % kFragmentRows, word / 2 + lane() / kFragmentRows);
}

template <class T>
__device__ __forceinline__ void write_fragment(SharedAddress buffer, const PackedFragment<T>& f) {
#pragma unroll
  for (int w = 0; w < kFragmentWords; w += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     lane_address(buffer, w)),
                 "r"(f.words[w]), "r"(f.words[w + 1]), "r"(f.words[w + 2]), "r"(f.words[w + 3])
                 : "memory");
  }
}

template <class T>
__device__ __forceinline__ PackedFragment<T> read_fragment(SharedAddress buffer) {
  PackedFragment<T> f;
#pragma unroll
  for (int w = 0; w < kFragmentWords; w += 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.words[w]), "=r"(f.words[w + 1]), "=r"(f.words[w + 2]),
                   "=r"(f.words[w + 3])
                 : "r"(lane_address(buffer, w))
                 : "memory");
  }
  return f;
}

// A ring of buffers that TMA empties in the background.
template <class T, int kBuffers>
class Outbox {
 public:
  static constexpr int kBytes = kBuffers * kFragmentBytes;

  __device__ explicit Outbox(SharedAddress buffers) : buffers_(buffers) {}

  // Stores the fragment whose element i is make(i). Returns its buffer, which stays readable until
  // the next call.
  template <class Make>
  __device__ __forceinline__ SharedAddress send(const Box& to, Make make) {
    PackedFragment<T> fragment;
    fragment.fill(make);
    return send(to, fragment);
  }

  __device__ __forceinline__ SharedAddress send(const Box& to, const PackedFragment<T>& fragment) {
    return send_written(to, [&](SharedAddress buffer) { write_fragment<T>(buffer, fragment); });
  }

  // The same for what write(buffer) puts there.
  template <class Write>
  __device__ __forceinline__ SharedAddress send_written(const Box& to, Write write) {
    if (is_elected()) await_store_reads<kBuffers - 1>();
    __syncwarp();
    const SharedAddress buffer = buffers_ + next_.slot * kFragmentBytes;
    next_.advance();
    write(buffer);
    fence_before_async_proxy();
    __syncwarp();
    if (is_elected()) to.store(buffer);
    return buffer;
  }

 private:
  SharedAddress buffers_;
  RingPosition<kBuffers> next_;
};

// Buffers that TMA fills in the background, with two fragments, such as a gate and a value.
template <class T>
class Inbox {
 public:
  static constexpr int kBytes = 2 * kFragmentBytes;

  __device__ Inbox(SharedAddress buffers, Barrier landed) : buffers_(buffers), landed_(landed) {
    if (lane() == 0) landed_.initialise(1);
  }

  // Each request must be followed by one of the next two.
  __device__ __forceinline__ void request(const Box& gate, const Box& value) const {
    fence_before_async_proxy();
    __syncwarp();
    if (!is_elected()) return;
    landed_.arrive_expecting(kBytes);
    gate.load(buffers_, landed_);
    value.load(buffers_ + kFragmentBytes, landed_);
  }

  __device__ __forceinline__ cuda::Pair<PackedFragment<T>> receive() {
    const SharedAddress both = await_buffers();
    return {read_fragment<T>(both), read_fragment<T>(both + kFragmentBytes)};
  }

  __device__ __forceinline__ SharedAddress await_buffers() {
    landed_.wait(parity_);
    parity_ ^= 1;
    return buffers_;
  }

 private:
  SharedAddress buffers_;
  Barrier landed_;
  uint32_t parity_ = 0;
};

}  // namespace fused_ops::hopper
