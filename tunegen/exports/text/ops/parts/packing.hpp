{# The packing of weights whose codes have `bits` bits, for an op's namespace. #}
// A quantized [n, k] matrix in host memory, row-major. `groups` is ceil(k / group_size), or 1 for a group_size of -1.
struct Quantized {
  const uint8_t* codes = nullptr;        // [n, k], one a byte: {{ "0 to 15" if bits == 4 else "0 to 255, or e4m3's bits" }}
  const void* scales = nullptr;          // [n, groups], of the problem's scale_type
  const uint8_t* zeros = nullptr;        // [n, groups], only with zero_point; without it, int{{ bits }}'s zero is {{ 2 ** (bits - 1) }}
  const float* global_scales = nullptr;  // [n], only for nvfp4; without them, 1
};

// Copy each to the GPU, and let the copies finish before the first `run`. It serves every m.
struct Packed {
  std::vector<uint8_t> codes, groups;
  std::vector<float> row_scales;
};

namespace packing {

inline constexpr int bits = {{ bits }}, tile_bytes = 16 * 64 * bits / 8;

// 0 if the op has no such format, or the format no such scales.
inline size_t scale_bytes(std::string_view format, std::string_view type) {
  if (bits == 4 ? format == "int4" : format == "int8" || format == "fp8")
    return type == "float32" ? 4 : type == "bfloat16" || type == "float16" ? 2 : 0;
  return bits == 4 && ((format == "nvfp4" && type == "e4m3") || (format == "mxfp4" && type == "e8m0"));
}

// Put a code into its tile. 4-bit codes of rows g and g + 8 share a byte; 8-bit ones fill two planes of 512 bytes.
inline void place(uint8_t* tile, size_t row, size_t column, uint8_t code) {
  const size_t g = row % 8, half = row / 8, s = column / 16, upper = column / 8 % 2;
  uint8_t* pair = tile + 16 * (4 * g + (s ^ (g / 2))) + 2 * (column % 8);
  if (bits == 4) pair[upper] |= uint8_t(code << 4 * half);
  else pair[512 * upper + half] = code;
}

// The binary exponent of a scale.
inline int exponent(std::string_view type, const uint8_t* bytes) {
  if (type == "e8m0") return bytes[0] - 127;
  const uint8_t* top = type == "float32" ? bytes + 2 : bytes;
  const int magnitude = (top[1] << 8 | top[0]) & 0x7fff;
  if (type != "float16") return (magnitude >> 7) - 127;
  return magnitude >> 10 ? (magnitude >> 10) - 15 : magnitude ? std::ilogb(magnitude) - 24 : -127;
}

}  // namespace packing

// Lay a weight out as the kernels read it. This needs no GPU, and ignores the problem's m.
inline CUresult pack(const Problem& problem, const Quantized& weight, Packed* packed) {
  const std::string_view format = problem.format.value_or("int{{ bits }}");
  const bool nvfp4 = format == "nvfp4", mxfp4 = format == "mxfp4", fp8 = format == "fp8";
  const bool zero_point = problem.zero_point.value_or(false);
  const std::string_view type =
      problem.scale_type.value_or(nvfp4 ? "e4m3" : mxfp4 ? "e8m0" : problem.dtype.value_or("bfloat16"));
  const long long group_size = problem.group_size.value_or(nvfp4 ? 16 : mxfp4 ? 32 : 128);
  const size_t item = packing::scale_bytes(format, type);
  if (problem.n < 1 || problem.k < 1 || !item || (group_size < 1 && group_size != -1)) return CUDA_ERROR_INVALID_VALUE;
  if (!weight.codes || !weight.scales || zero_point != (weight.zeros != nullptr) || (weight.global_scales && !nvfp4))
    return CUDA_ERROR_INVALID_VALUE;
  if (zero_point && (nvfp4 || mxfp4 || fp8)) return CUDA_ERROR_INVALID_VALUE;

  // A tile is 16 rows by 64 columns. Each group of a tile of rows has a record: 16 scales, then any 16 zero points.
  const size_t n = size_t(problem.n), k = size_t(problem.k), row_tiles = (n + 15) / 16, column_tiles = (k + 63) / 64;
  const size_t width = group_size == -1 ? 64 * column_tiles : size_t(group_size);
  const size_t groups = (k + width - 1) / width, records = (64 * column_tiles + width - 1) / width;
  const size_t record_bytes = 16 * (item + zero_point);
  Packed result = {std::vector<uint8_t>(row_tiles * column_tiles * packing::tile_bytes),
                   std::vector<uint8_t>(row_tiles * records * record_bytes), std::vector<float>(row_tiles * 16, 1.0f)};

  for (size_t row = 0; row < n; ++row) {
    const size_t tile = row / 16, g = row % 8, half = row / 8 % 2;
    for (size_t column = 0; column < k; ++column) {
      const uint8_t code = weight.codes[row * k + column];
      if (code >> packing::bits || (fp8 && code % 128 == 127)) return CUDA_ERROR_INVALID_VALUE;  // too wide, or NaN
      uint8_t* codes = &result.codes[(tile * column_tiles + column / 64) * packing::tile_bytes];
      packing::place(codes, row % 16, column % 64, code);
    }
    int largest = -100;
    for (size_t group = 0; group < groups; ++group) {
      const uint8_t* scale = static_cast<const uint8_t*>(weight.scales) + (row * groups + group) * item;
      uint8_t* record = &result.groups[(tile * records + group) * record_bytes];
      std::memcpy(record + (2 * g + half) * item, scale, item);
      if (zero_point) record[16 * item + 2 * g + half] = weight.zeros[row * groups + group];
      if (!nvfp4) largest = std::max(largest, packing::exponent(type, scale));
    }
    // Kernels divide a row's scales by this power of two, so that they fit 16 bits, and multiply its sums by it.
    if (!nvfp4) result.row_scales[row] = std::ldexp(1.0f, std::min(largest, 126));
    if (weight.global_scales) result.row_scales[row] = weight.global_scales[row];
  }
  *packed = std::move(result);
  return CUDA_SUCCESS;
}

