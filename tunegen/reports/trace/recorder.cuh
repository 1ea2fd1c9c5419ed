// Each warp has a record in the log: eight words of header, then a word for each mark. Its first thread writes it.
// Stores are opaque to the compiler, so that the kernel's own loads and stores stay as free to move as they were.
__device__ __align__(16) unsigned tunegen_trace_log[$words];

class TunegenTrace {
 public:
  __device__ __forceinline__ TunegenTrace(unsigned earlier_warps, unsigned warps_in_block) {
    const unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    const unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    record = (earlier_warps + block * warps_in_block + thread / 32) * $record_words;
    marks = thread % 32 ? -2147483647 : 0;  // the other threads count from far below zero
    unsigned sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    stamp(record, sm);
  }

  __device__ __forceinline__ ~TunegenTrace() { stamp(record + 4, marks); }

  // A mark that does not fit is still counted.
  __device__ __forceinline__ void mark(unsigned phase) {
    asm volatile("{ .reg .pred fits; setp.lt.u32 fits, %2, $capacity; @fits st.global.u32 [%0], %1; }"
                 ::"l"(address(record + 8 + marks)), "r"(cycles() << $phase_bits | phase), "r"(marks));
    ++marks;
  }

 private:
  unsigned record;
  int marks;

  static __device__ __forceinline__ unsigned long long address(unsigned word) {
    return __cvta_generic_to_global(tunegen_trace_log) + 4ull * word;
  }

  static __device__ __forceinline__ unsigned cycles() {
    unsigned long long count;
    asm volatile("mov.u64 %0, %%clock64;" : "=l"(count));
    return unsigned(count);
  }

  // Both clocks. The timer is read first, so that it is never ahead of the cycle count.
  __device__ __forceinline__ void stamp(unsigned word, unsigned value) {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    asm volatile("{ .reg .pred first; setp.ge.s32 first, %5, 0; @first st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                 ::"l"(address(word)), "r"(1), "r"(value), "r"(unsigned(nanoseconds)), "r"(cycles()), "r"(marks));
  }
};

